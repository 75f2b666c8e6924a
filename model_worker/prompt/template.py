"""A model's chat template, run in Jinja's sandbox under the conventions it was written for."""

import json
import re
from datetime import date
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from loopl_actors.protocol.errors import ModelUnavailableError

Turn = dict[str, Any]
_PROBE = "8675309"


class _Generation(Extension):
    """`{% generation %}` marks what to train on, and changes nothing in a prompt."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Some templates keep a queue in a list of their own."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        queueing = isinstance(obj, list) and attr in ("append", "pop")
        return queueing or super().is_safe_attribute(obj, attr, value)


class _Blank(jinja2.Undefined):
    """A missing value adds nothing to a string, such as a parameter's missing description."""

    def __add__(self, other: Any) -> Any:
        return other

    __radd__ = __add__


def _tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    """The date alone: a time of day would change the start of every prompt."""
    return date.today().strftime(pattern)


class Template:
    """Raises `ModelUnavailableError` for a template that does not compile or render."""

    def __init__(self, source: str, variables: dict[str, object]) -> None:
        if source.strip().endswith((".jinja", ".j2", ".txt")) and "{" not in source:
            raise _broken(f"{source!r} is a file's name, not its text")
        environment = _Sandbox(
            undefined=_Blank,
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_Generation, "jinja2.ext.loopcontrols"],
        )
        self.source = source
        self._takes_functions = not re.search(r"\btools\b", source)
        environment.filters["tojson"] = _tojson
        helpers = {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        try:
            self._template = environment.from_string(source.lstrip("\ufeff"), helpers | variables)
        except jinja2.TemplateSyntaxError as error:
            raise _broken(f"line {error.lineno}: {error.message}") from error
        # Some templates for images, as SmolVLM's, show a turn's content only if it is a list.
        self._takes_parts, probe = False, [{"role": "user", "content": _PROBE}]
        if (plain := self.attempt(probe)) and _PROBE not in plain:
            self._takes_parts = _PROBE in self.attempt(_in_parts(probe))

    def render(self, turns: list[Turn], tools: list[Turn] | None = None, **variables: Any) -> str:
        """The prompt for the reply that follows `turns`."""
        turns = _in_parts(turns) if self._takes_parts else turns
        given: dict[str, Any] = {"messages": turns, "add_generation_prompt": True}
        if self._takes_functions:  # FireFunction's names for the tools and the date.
            functions = [tool["function"] for tool in tools or ()]
            given |= {"functions": _tojson(functions), "datetime": _strftime_now("%b %d %Y")}
        elif tools:
            given["tools"] = list(tools)
        try:
            return self._template.render(given | variables)
        except Exception as error:  # a template is a program, and can raise anything
            raise _broken(f"{type(error).__name__}: {error}") from error

    def attempt(self, turns: list[Turn], tools: list[Turn] | None = None, **variables: Any) -> str:
        """The prompt, or nothing if the template refuses the conversation."""
        try:
            return self.render(turns, tools, **variables)
        except ModelUnavailableError:
            return ""


def _in_parts(turns: list[Turn]) -> list[Turn]:
    return [t | {"content": [{"type": "text", "text": t.get("content") or ""}]} for t in turns]


def _broken(cause: str) -> ModelUnavailableError:
    return ModelUnavailableError(
        f"the chat template failed ({' '.join(cause.split())}); "
        "give a working one as `template`, or choose another GGUF"
    )
