"""Finding calls that a model wrote as text: in a sentence, in a fence or in the wrong tags."""

import re
from collections.abc import Collection

_SHAPES = re.compile(
    r"""
    (?:name|function|tool|action)["']?\s*[:=>]\s*["']?(?P<labelled>[\w.-]+)  # "name": "f"
    | (?<![\w.-])(?P<applied>[\w.-]+)(?:\(|["'>]?:?\s*\{)  # f(a=1), f {"a": 1}, {"f": {"a": 1}}
    """,
    re.VERBOSE | re.IGNORECASE,
)


def called_in(text: str, tools: Collection[str]) -> list[str]:
    """The tools that `text` shows a call to, in order. Merely naming a tool does not count."""
    names = (found["labelled"] or found["applied"] for found in _SHAPES.finditer(text))
    return [name for spelled in names if (name := spelled.removeprefix("functions.")) in tools]
