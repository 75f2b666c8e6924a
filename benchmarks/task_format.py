"""Tools and tasks in a form that belongs to neither side, so both see the same schemas."""

import zlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import msgspec

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}

Call = tuple[str, dict[str, Any]]

CONVERSATION: ContextVar[str] = ContextVar("conversation")
"""The conversation that a tool is called for. Both sides carry it to their tools' threads."""


@dataclass(frozen=True)
class Offer:
    """A tool: its function, and the schema that the model is shown."""

    function: Callable[..., str]
    schema: dict[str, Any]

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def description(self) -> str:
        return self.function.__doc__


def offer(**parameters: str) -> Callable[[Callable[..., str]], Offer]:
    """Make a function a tool. The keywords describe its parameters, which are all required."""

    def wrap(function):
        properties = {
            name: {"type": JSON_TYPES[function.__annotations__[name]], "description": text}
            for name, text in parameters.items()
        }
        schema = {"type": "object", "properties": properties, "required": list(parameters)}
        return Offer(function, schema)

    return wrap


class Exchange(msgspec.Struct, frozen=True):
    """A recorded turn: the prompt, each call with its result, and the closing answer."""

    prompt: str
    calls: list[tuple[Call, str]]
    answer: str = "That is done."


class Step(msgspec.Struct, frozen=True, array_like=True):
    """A prompt to send. A `history` first takes the place of the conversation's own.

    `turn` is a row of the leaderboard and the number of a turn in it. The tools then start in the
    state that the right calls of the earlier turns would have left.
    """

    conversation: str
    prompt: str
    history: list[Exchange] | None = None
    turn: tuple[str, int] | None = None


@dataclass(frozen=True)
class Task:
    """A prompt, the calls that it needs, and what the answer must say.

    A call lists only the arguments that matter. With `calls=[]`, any call is wrong. Each of
    `says` must be in the answer, and may give alternatives between bars.
    """

    prompt: str
    calls: Sequence[Call] | None = None
    says: Sequence[str] = ()

    @property
    def step(self) -> Step:
        """In a conversation of its own."""
        return Step(f"task-{zlib.crc32(self.prompt.encode())}", self.prompt)

    @property
    def chained(self) -> bool:
        """Whether it needs a second tool, with an argument that only the first one gives."""
        return len({name for name, _ in self.calls or ()}) > 1

    def passed(self, answer: str, made: Sequence[Call]) -> bool:
        if not answer.strip() or (self.calls == [] and made):
            return False
        said = all(any(plain(a) in plain(answer) for a in fact.split("|")) for fact in self.says)
        return said and all(any(fits(call, m) for m in made) for call in self.calls or ())


def fits(wanted: Call, made: Call) -> bool:
    return wanted[0] == made[0] and all(
        plain(made[1].get(name)) == plain(value) for name, value in wanted[1].items()
    )


def plain(value: Any) -> Any:
    """Letter case, commas and the space around a text do not make it wrong."""
    return value.casefold().replace(",", "").strip() if isinstance(value, str) else value
