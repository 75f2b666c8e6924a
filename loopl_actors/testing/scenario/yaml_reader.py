"""Reads YAML into typed structs, so that every fault has its line.

The wanted type decides what a scalar means: where text is wanted, `007` and `no` stay as typed.
"""

import difflib
import functools
import math
import re
import types
import typing
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NoReturn, TypeAlias

import msgspec
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from loopl_actors.protocol.errors import LooplError
from loopl_actors.protocol.image import Image
from loopl_actors.testing.scenario.images import image_of

# Aliases can make a small file stand for an enormous one.
MAX_ALIASED_VALUES = 100_000
# Any JSON, where a scalar is the text that was typed: the version 1.10 is not the number 1.1.
AsTyped: TypeAlias = str | list[Any] | dict[str, Any] | None
SCALARS = {bool: "true or false", int: "a whole number", float: "a number"}


class ScenarioError(LooplError):
    """A file that is no valid scenario. The message starts with its path and line."""


class Exact(str):
    """Expected text where `...` is no wildcard. A file writes it as `!exact "text..."`."""


class Part(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A mapping in a scenario file. A bare value is short for `{SHORT: value}`."""

    SHORT: ClassVar[str | None] = None

    line: int = 0


class Reader:
    """One file. A type with a `read(reader, node)` class method reads itself."""

    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self._in_pattern = False
        self._yaml = YAML(typ="safe", pure=True)
        self._values_left = len(text) + MAX_ALIASED_VALUES
        try:
            self.root: Node | None = self._yaml.compose(text)
        except MarkedYAMLError as error:
            problem = " ".join(filter(None, (error.context, error.problem)))
            line = (error.problem_mark or error.context_mark).line + 1
            self.fail(line, f"this is not valid YAML: {problem}; {_remedy(text)}")
        except ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            self.fail(line, f"YAML allows no character {error.character:#x}; save it as UTF-8")

    def fail(self, where: Node | int, message: str) -> NoReturn:
        line = where if isinstance(where, int) else line_of(where)
        raise ScenarioError(f"{self.path}:{line}: {message}") from None

    def choose(self, node: Node, options: Collection[str], what: str) -> str:
        """A scalar that must be one of `options`."""
        word = self.read(node, str, f"the {what}")
        if word not in options:
            self.fail(node, unknown(word, options, what))
        return str(word)

    def pairs(self, node: Node, name: str) -> Iterator[tuple[Node, Node]]:
        if not isinstance(node, MappingNode) and not is_null(node):
            self.fail(node, f"{name} must hold `key: value` pairs, not {_shown(node)}")
        seen = set()
        for key, value in node.value if isinstance(node, MappingNode) else ():
            if key.tag.endswith(":merge"):
                self.fail(key, "merge keys (<<) are not part of YAML 1.2; write the keys out")
            if (word := self.read(key, str, "a key")) in seen:
                self.fail(key, f"the key {word!r} is given twice; keep one")
            seen.add(word)
            yield key, value

    def named(self, node: Node, name: str) -> tuple[Node, Node]:
        """The parts of `name: value`. A name alone has a null value."""
        if isinstance(node, ScalarNode):
            return node, ScalarNode("tag:yaml.org,2002:null", "", node.start_mark, node.end_mark)
        pairs = list(self.pairs(node, name))
        if len(pairs) != 1:
            where, keys = pairs[1][0] if pairs else node, [key.value for key, _ in pairs]
            self.fail(where, f"{name} must be one `name: value`, not {keys}; indent its details")
        return pairs[0]

    def expected(self, node: Node, kind: Any, name: str) -> Any:
        """Read a value of an expected entry. Only there is the tag `!exact` allowed."""
        self._in_pattern = True
        value = self.read(node, kind, name)
        self._in_pattern = False
        return value

    def read(self, node: Node, kind: Any, name: str) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            self.fail(node, "the aliases expand to too many values; use fewer")
        if self._in_pattern and node.tag == "!exact" and isinstance(node, ScalarNode):
            return Exact(node.value)
        if str(node.tag).startswith("!"):
            self.fail(node, f"{name} starts with '!', which YAML takes for a tag; quote it")
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if origin in (types.UnionType, typing.Union):
            return self.read(node, _best(node, arguments), name)
        if origin is Literal:
            return self.choose(node, arguments, name)
        if origin in (list, Sequence):
            items = node.value if isinstance(node, SequenceNode) else [node]
            return [] if is_null(node) else [self.read(i, arguments[0], name) for i in items]
        if origin is dict:
            return {k.value: self.read(v, arguments[1], k.value) for k, v in self.pairs(node, name)}
        if kind is Any or kind is types.NoneType:
            return self._data(node, name)
        if kind is Image:
            return self._image(node)
        if hasattr(kind, "read"):
            return kind.read(self, node)
        if issubclass(kind, msgspec.Struct):
            return self.struct(node, kind, name)
        return self._scalar(node, kind, name)

    def struct(self, node: Node, kind: Any, name: str) -> Any:
        fields, values = _fields(kind), {}
        short = getattr(kind, "SHORT", None)
        if short and not (isinstance(node, MappingNode) or is_null(node)):
            values[fields[short].name] = self.read(node, fields[short].type, name)
        else:
            for key, value in self.pairs(node, name):
                field = fields[self.choose(key, fields, f"key of {name}")]
                values[field.name] = self.read(value, field.type, key.value)
        for field in fields.values():
            if field.required and field.name not in values:
                self.fail(node, f"{name} needs the key {field.encode_name!r}")
        try:
            return kind(**values, line=line_of(node)) if issubclass(kind, Part) else kind(**values)
        except (ValueError, TypeError) as error:
            self.fail(node, str(error))

    def _image(self, node: Node) -> Image:
        word = self.read(node, str, "an image")
        try:
            return image_of(word, self.path.parent)
        except (OSError, ValueError) as error:
            self.fail(node, f"an image is a size, such as 640x480, or a file ({error})")

    def _scalar(self, node: Node, kind: type, name: str) -> Any:
        if kind is str:
            if not isinstance(node, ScalarNode) or not (node.value or node.style):
                self.fail(node, f"{name} must be text, not {_shown(node)}; put it in quotes")
            return node.value
        if kind not in SCALARS:
            self.fail(node, f"{name} cannot be written in a file; pass it from Python")
        value = self._data(node, name)
        if type(value) is not kind and (kind, type(value)) != (float, int):
            self.fail(node, f"{name} must be {SCALARS[kind]}, not {_shown(node)}")
        if value < 0:
            self.fail(node, f"{name} must be 0 or more, not {_shown(node)}")
        return value

    def _data(self, node: Node, name: str) -> Any:
        """Any JSON value. JSON has no dates, so they stay text."""
        if not isinstance(node, ScalarNode):
            kind = dict[str, Any] if isinstance(node, MappingNode) else list[Any]
            return self.read(node, kind, name)
        if not str(node.tag).endswith((":null", ":bool", ":int", ":float")):
            return node.value
        try:
            value = self._yaml.constructor.construct_object(node)
        except (ValueError, KeyError, IndexError):
            value = math.nan
        if isinstance(value, float) and not math.isfinite(value):
            self.fail(node, f"{name} is {_shown(node)}, which JSON cannot hold; put it in quotes")
        return value


def line_of(node: Node) -> int:
    return int(node.start_mark.line) + 1


def is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and str(node.tag).endswith(":null")


def unknown(word: str, options: Collection[str], what: str) -> str:
    spelled = {option.lower(): option for option in options}
    if close := difflib.get_close_matches(word.lower(), spelled, n=1):
        return f"unknown {what}: {word!r:.60}; did you mean {spelled[close[0]]!r}?"
    return f"unknown {what}: {word!r:.60}; the choices are {', '.join(options) or 'none'}"


def _remedy(text: str) -> str:
    if found := re.search(r"(?m)(^ *|:|-)\xa0", text):
        line = text.count("\n", 0, found.end()) + 1
        return f"replace the no-break space on line {line} with a plain one"
    return "indent with spaces, and quote text that holds ': '"


def _shown(node: Node) -> str:
    if isinstance(node, ScalarNode):
        return f"{node.value!r:.60}" if node.value else "nothing"
    return "a list" if isinstance(node, SequenceNode) else "`key: value` pairs"


def _best(node: Node, kinds: tuple[Any, ...]) -> Any:
    """The member of a union to read: the first for a scalar, a list for a list, else the last."""
    if is_null(node) and types.NoneType in kinds:
        return types.NoneType
    kinds = tuple(kind for kind in kinds if kind is not types.NoneType)
    lists = [kind for kind in kinds if typing.get_origin(kind) is list]
    if isinstance(node, SequenceNode) and lists:
        return lists[0]
    return kinds[0 if isinstance(node, ScalarNode) else -1]


@functools.cache
def _fields(kind: type[msgspec.Struct]) -> dict[str, msgspec.structs.FieldInfo]:
    return {f.encode_name: f for f in msgspec.structs.fields(kind) if f.name != "line"}
