"""What a source of draft tokens must provide: texts in which to look up a reply's last tokens."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from loopl_actors.protocol.content import Message
from loopl_actors.protocol.model import ModelRequest
from model_worker.engine.generation import Generation
from model_worker.kv.prefix_cache import Owner
from model_worker.llama import Vocabulary
from model_worker.speculative.acceptance import Features

# Characters past any vocabulary, which mark the end of a text and the start of a reply.
END, REPLY_START = "\U0010ffff", "\U0010fffe" * 4
_RECENT_MESSAGES = 16


def pack(tokens: Iterable[int]) -> str:
    """One character for each token, so that `str.rfind` can do the searching."""
    return "".join(map(chr, tokens))


class Corpus(NamedTuple):
    """Packed tokens that a reply may repeat."""

    text: str
    features: Callable[[int, str], Features] = lambda at, tail: {}
    """More evidence that the token `at` this place follows the reply's `tail`."""
    is_context: bool = False
    """The reply continues it. Its match counts only where it is longer than the others'."""


@dataclass
class Proposer:
    """One source of drafts, which lives as long as the worker."""

    vocabulary: Vocabulary
    weights: ClassVar[Features] = {}
    """The starting weight of each feature that its corpora add."""

    def corpora(self, request: ModelRequest, generation: Generation) -> Iterator[Corpus]:
        """The texts to search for one reply. They are not asked for until they are needed."""
        raise NotImplementedError

    def finish(self, request: ModelRequest, generation: Generation) -> None:
        """A reply has ended, and may be drafted from in later ones."""

    def forget(self, owner: Owner) -> None:
        """Drop whatever is kept of a conversation's text."""


def inputs(request: ModelRequest) -> tuple[list[str], list[str]]:
    """Recent prompts and tool results: those before the latest prompt, and those from it on."""
    recent = request.messages[-_RECENT_MESSAGES:]
    turn = max((n for n, m in enumerate(recent) if m.role == "user" and m.text), default=0)
    return _texts(recent[:turn]), _texts(recent[turn:])


def _texts(messages: Iterable[Message]) -> list[str]:
    users = (message for message in messages if message.role == "user")
    return [text for m in users for text in (m.text, *(r.content for r in m.tool_results)) if text]
