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
_EXPLANATION = re.compile(
    r"""\b(?:
    explain | explanation | describe | document(?:ation)?\s+(?:of|for|the) | examples? | syntax
    | schemas? | signatures? | snippets? | json(?<!\.json) | api | dry.run | looks?\s+like
    | how\s+(?:to|do|does|did|would|can|could|should) | (?:what|which)\s+(?:\w+\s+)?would
    | what\s+(?:did|have)\s+you
    | (?:what|which|your|the|available)\s+(?:tools|functions|calls?|arguments|parameters)
    | (?:do\s+not|don.t|never|without)\s+(?:\w+\s+)?(?:run|call|execut|invok|send|mak)\w*
    )\b""",
    re.VERBOSE | re.IGNORECASE,
)


def asks_for_explanation(prompt: str) -> bool:
    """Whether a call in the answer may be what the user wanted to read. Knows English only.

    A small model cannot tell this for itself: when reminded, it makes any call that it showed.
    """
    return bool(_EXPLANATION.search(prompt))


def called_in(text: str, tools: Collection[str]) -> list[str]:
    """The tools that `text` shows a call to, in order. Merely naming a tool does not count."""
    names = (found["labelled"] or found["applied"] for found in _SHAPES.finditer(text))
    return [name for spelled in names if (name := spelled.removeprefix("functions.")) in tools]
