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
_STEP_NUMBER = re.compile(r"^([ #*]*(?:\w+ )?)\d+(?=[.:)])", re.MULTILINE)
_REPEATS, _REPEATED_CHARS = 4, 600  # Fewer of either may be what an answer has to say.
_LOOP_CHARS = 6000  # How far back a loop is looked for.
_EXPLANATION = re.compile(
    r"""\b(?:
    explain | explanation | describe | document(?:ation)?\s+(?:of|for|the) | examples? | syntax
    | schemas? | signatures? | snippets? | json(?<!\.json) | api | dry.run | looks?\s+like
    | how\s+(?:to|do|does|did|would|can|could|should) | (?:what|which)\s+(?:\w+\s+)?would
    | what\s+(?:did|have)\s+you | what\s+does\s+(?:\S+\s+){1,3}do
    | (?:what\s+is|about)\s+(?:\S+\s+){1,2}(?:tool|function)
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


def loops_on_call(text: str, tools: Collection[str]) -> bool:
    """Whether `text` ends in one passage over and over, step numbers aside, that shows a call.

    Calls that differ in an argument, or in the words between them, are no loop.
    """
    text = _STEP_NUMBER.sub(r"\1", text[-_LOOP_CHARS:])
    ending = text[-_REPEATED_CHARS // _REPEATS :]
    if not text or (previous := text.rfind(ending, 0, -1)) < 0:
        return False
    passage = text[previous + len(ending) :]
    loop = passage * max(_REPEATS, _REPEATED_CHARS // len(passage))
    return text.endswith(loop) and bool(called_in(loop, tools))
