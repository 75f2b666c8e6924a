"""A dialect: how a model family writes tool calls and reasoning, as data."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from model_worker.dialects.notation import JSON, Notation

NAME, ARGS, ID, INDEX = "$NAME", "$ARGS", "$ID", "$INDEX"
RESULT = "<tool_response>\n{}\n</tool_response>"  # For a template that has no place for one.
FIELD = r"\$NAME|\$ARGS|\$ID|\$INDEX"
FIELDS = re.compile(f"({FIELD})")
MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z][A-Z_ ]+\]")
_TAG_START = re.compile(r"<[^<>\s=]+(?: \w+)?=")


class Dialect(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    signs: tuple[str, ...] = ()
    """A template that holds all of these strings uses this dialect."""

    forms: tuple[str, ...]
    """The formats of one call, with fields such as `$NAME`. We write the first and accept all."""
    notation: Notation = JSON
    before: str = ""
    between: str | None = ""
    """`None` when a reply holds one call at most."""
    after: str = ""
    first_index: int = 0
    """The number of a reply's first call."""
    lead: str = ""
    """What may come first when a reply has calls and no text, such as an empty answer."""
    trail: str = ""
    """White space that may come between the calls and the end of the turn."""

    openers: tuple[str, ...] = ()
    """Text that commits the model to a call. Each is how `before` and some form begin."""
    first_openers: tuple[str, ...] = ()
    """Openers that count only where the answer would begin."""
    bare: bool = False
    """Whether an answer that reads as a form, up to its arguments, is a call."""

    think: tuple[str, str] = ("<think>", "</think>")
    after_think: str = "\n\n"
    before_answer: str = ""
    no_call: str = ""
    """Words with which our own template shows a model choosing not to call. They are hidden."""
    silent: tuple[str, ...] = ()
    """Markup that ends or begins a part of the reply, and is left out of it."""
    header: tuple[str, str] | None = None
    """What encloses the words that say whom the next part of the reply is for."""

    template: str | None = None
    """A file beside this one, used instead of the model's own template."""
    own_prompt: bool = False
    """Keep tools, calls and results from the template, and write them as text."""
    plain_schemas: bool = False
    """The template rewrites schemas, and understands little beyond one `type` for each value."""
    hidden_names: tuple[str, ...] = ()
    """Parameter names that the template mistakes for keywords and would leave out."""
    preamble_is_reasoning: bool = False
    """The template has no place for text before a call, except as reasoning."""
    bridge: str | None = None
    """The reply that the template needs between results and a user's text."""

    def write(self, calls: Iterable[tuple[str, dict[str, Any], str]]) -> str:
        """Calls, each a name, arguments and an id, as the model would write them."""
        parts = FIELDS.split(self.forms[0])
        fillings = (
            {NAME: name, ARGS: self.notation.write(arguments), ID: call_id, INDEX: str(index)}
            for index, (name, arguments, call_id) in enumerate(calls, self.first_index)
        )
        written = ("".join(fields.get(part, part) for part in parts) for fields in fillings)
        return self.before + (self.between or "").join(written) + self.after

    def ends_in_reasoning(self, prompt: str) -> bool:
        """Some templates open a think block after a user's text, and none after a result."""
        return prompt.rstrip().endswith(self.think[0])

    def uses(self, spelling: str) -> bool:
        """Whether a reply's markup includes this token, which may be only a part of a tag."""
        rest = (self.lead, self.after_think, *self.openers, *self.first_openers)
        parts = (self._syntax, *rest, *(self.header or ()), *self.notation.markup)
        return bool(spelling) and any(spelling in part for part in parts)

    @property
    def markup(self) -> set[str]:
        """The tags that carry meaning, whether or not a vocabulary has tokens for them."""
        return {*self.markers, *_TAG_START.findall(self._syntax + RESULT), "<tools>", "</tools>"}

    @property
    def markers(self) -> set[str]:
        """The whole tags that a reply or a result is written with."""
        return set(MARKER.findall(self._syntax + RESULT))

    @property
    def _syntax(self) -> str:
        calls = (self.before, self.between or "", self.after, *self.notation.member)
        prose = (*self.think, self.before_answer, *self.silent)
        return "\n".join((*calls, *prose, *FIELDS.split("\n".join(self.forms)), ""))
