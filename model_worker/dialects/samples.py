"""Renders sample replies with a chat template, to see how its model was taught to write."""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

from loopl_actors.protocol.schema import Schema
from model_worker.dialects.dialect import FIELD, MARKER
from model_worker.output.schema import type_of
from model_worker.prompt.template import Template, Turn
from model_worker.prompt.template_caps import (
    REASONING_KEYS,
    call_entry,
    probe,
    result_entry,
    tool_entry,
    turn,
)

# Words that no template has, so that they can be found again in what it writes.
QUESTION, THOUGHT, ANSWER = "Zquestion", "Zthought", "Zanswer"
CALL_IDS = ("Zcallid0a", "Zcallid0b")

Call = tuple[str, dict[str, Any]]

_ATOM = re.compile(rf"{MARKER.pattern}|{FIELD}|\w+|.", re.DOTALL)


def shared_start(*texts: str) -> str:
    """The longest start that the texts share, in whole words and markers."""
    return "".join(_shared(_ATOM.findall(text) for text in texts))


def shared_end(*texts: str) -> str:
    return "".join(_shared(_ATOM.findall(text)[::-1] for text in texts)[::-1])


def _shared(texts: Iterable[list[str]]) -> list[str]:
    places = takewhile(lambda atoms: len(set(atoms)) == 1, zip(*texts, strict=False))
    return [atoms[0] for atoms in places]


def schema_of(arguments: dict[str, Any]) -> Schema:
    members = {key: {"type": type_of(value)} for key, value in arguments.items()}
    return {"type": "object", "properties": members, "required": list(arguments)}


class Samples:
    """Each sample runs from where the model's turn begins to the first of `ends` in it.

    `ends` spell the tokens that end a generation. What the template refuses is empty.
    """

    def __init__(self, template: Template, ends: Iterable[str]) -> None:
        self.template = template
        self.caps = probe(template, own_prompt=False)
        self._end = re.compile("|".join([*map(re.escape, filter(None, ends)), r"\Z"]))
        thinking = dict.fromkeys(REASONING_KEYS, THOUGHT)
        answer = turn("assistant", ANSWER)
        prompt = self._after_question([], prompting=True)
        # Most templates leave an empty think block out once the user has spoken again.
        earlier = self._after_question([answer, turn("user", "u")], prompting=True)
        reasoned = self._after_question([answer | thinking], prompting=False)
        self.start = shared_start(*filter(None, (prompt, earlier, reasoned)))
        """From the end of the user's text to the model's turn."""
        self.opening = prompt.removeprefix(self.start)
        """What the prompt has of the model's turn."""
        self.before_answer = earlier.removeprefix(self.start).rpartition(ANSWER)[0]
        self.reasoned_answer = self._reply(reasoned)
        self.reasoned_call = self.calls([("f", {})], text="", **thinking)

    def calls(self, calls: Sequence[Call], text: str = "", **fields: str) -> str:
        entries = [call_entry(*call, CALL_IDS[index]) for index, call in enumerate(calls)]
        tools = [tool_entry(name, "d", schema_of(arguments)) for name, arguments in calls]
        reply = turn("assistant", text or self.caps.no_text, tool_calls=entries, **fields)
        results = [result_entry(entry, "r") for entry in entries]
        answered = self._after_question([reply, *results], tools, prompting=True)
        if self._end.search(answered, len(self.start)).group():  # type: ignore[union-attr]
            return self._reply(answered)
        last = self._after_question([reply], tools, prompting=False)
        return self._reply(shared_start(answered, last))

    def _after_question(
        self, turns: list[Turn], tools: list[Turn] | None = None, *, prompting: bool
    ) -> str:
        text = self.template.attempt(
            [turn("user", QUESTION), *turns],
            tools,
            add_generation_prompt=prompting,
            enable_thinking=True,
        )
        return text.partition(QUESTION)[2]

    def _reply(self, text: str) -> str:
        return self._end.split(text.removeprefix(self.start), maxsplit=1)[0]
