"""Drafts from the worker's latest replies, in any conversation: a daemon repeats itself."""

from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from loopl_actors.protocol.model import ModelRequest
from model_worker.engine.generation import Generation
from model_worker.kv.prefix_cache import Owner
from model_worker.speculative.proposer import END, REPLY_START, Corpus, Proposer, pack

_KEPT_REPLIES, _KEPT_TOKENS = 128, 256


class _Reply(NamedTuple):
    owner: Owner
    after_result: bool
    text: str
    forced: frozenset[int]  # The tokens that the grammar decided.


class RecentReplyProposer(Proposer):
    """A reply to a prompt is drafted from those to prompts, and one to a result likewise."""

    weights = {"recent": -0.3, "forced": 1.7}

    @cached_property
    def _kept(self) -> deque[_Reply]:
        return deque(maxlen=_KEPT_REPLIES)

    def corpora(self, request: ModelRequest, generation: Generation) -> Iterator[Corpus]:
        alike = [reply for reply in self._kept if reply.after_result == _after_result(request)]
        text = "".join(reply.text for reply in alike)
        forced = frozenset[int]().union(*(reply.forced for reply in alike))
        yield Corpus(text, lambda at, tail: {"recent": 1, "forced": ord(text[at]) in forced})

    def finish(self, request: ModelRequest, generation: Generation) -> None:
        if generation.reply:
            owner = request.conversation, request.store
            text = REPLY_START + pack(generation.reply[:_KEPT_TOKENS]) + END
            forced = frozenset(generation.forced)
            self._kept.append(_Reply(owner, _after_result(request), text, forced))

    def forget(self, owner: Owner) -> None:
        self._kept = deque([reply for reply in self._kept if reply.owner != owner], _KEPT_REPLIES)


def _after_result(request: ModelRequest) -> bool:
    return any(message.tool_results for message in request.messages[-1:])
