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
_ONLY_TO_READ = re.compile(
    r"""\b(?:
    document(?:ation)?\s+(?:of|for|the) | examples? | syntax | schemas? | signatures? | snippets?
    | json(?<!\.json) | api | dry.run | looks?\s+like
    | how\s+(?:to|do|would|can|could|should) | (?:what|which)\s+(?:\w+\s+)?would
    | (?:what\s+is|about)\s+(?:\S+\s+){1,2}(?:tool|function)
    | (?:what|which|your|the|available)\s+(?:tools|functions|calls?|arguments|parameters)
    | (?:do\s+not|don.t|never|without)\s+(?:\w+\s+)?(?:run|call|execut|invok|send|mak)\w*
    )\b""",
    re.VERBOSE | re.IGNORECASE,
)
_ALSO_TO_READ = re.compile(  # These may come with an order: "Lock it. How does that work?"
    r"""\b(?:
    explain | explanation | describe | how\s+(?:does|did)
    | what\s+(?:did|have)\s+you | what\s+does\s+(?:\S+\s+){1,3}do
    )\b""",
    re.VERBOSE | re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")
_LEAD_IN = re.compile(r"(?:(?:please|now|first|then|let.s|(?:can|could) you)[ ,]+)*", re.IGNORECASE)
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+")
_ANNOUNCEMENT = re.compile(
    r"\b(?:I.ll|I will|I.m going to|let.s|let me(?! know))\s+(?:\w+\s+)?(?:re)?(?:try|call|run)\b",
    re.IGNORECASE,
)


def tools_to_run(prompt: str, tools: Collection[str]) -> set[str]:
    """The tools whose call, if the answer only shows it, the user would have wanted made.

    That is all of them, unless the prompt asks for an explanation. Then it is those that the prompt
    also gives an order for, in the words of their names. Knows English only. A small model cannot
    tell this for itself: when reminded, it makes any call that it showed.
    """
    if _ONLY_TO_READ.search(prompt):
        return set()
    if not (question := _ALSO_TO_READ.search(prompt)):
        return set(tools)
    # What comes after the question may be its subject: "Explain this. Pay 5."
    sentences = _SENTENCE_END.split(prompt[: question.start()])
    orders = [re.findall(r"\w+", _LEAD_IN.sub("", s, count=1).lower()) for s in sentences]
    return {tool for tool in tools if any(_is_order_for(tool, words) for words in orders)}


def _is_order_for(tool: str, words: list[str]) -> bool:
    """Whether the sentence starts with the first word of the tool's name, and has the others."""
    name = [word.lower() for word in _NAME_WORD.findall(tool.rpartition(".")[2])]
    return len(words) > 1 and words[:1] == name[:1] and set(name) <= set(words)


def called_in(text: str, tools: Collection[str]) -> list[str]:
    """The tools that `text` shows a call to, in order. Merely naming a tool does not count."""
    names = (found["labelled"] or found["applied"] for found in _SHAPES.finditer(text))
    return [name for spelled in names if (name := spelled.removeprefix("functions.")) in tools]


def announced_in(text: str, tools: Collection[str]) -> list[str]:
    """The tools that `text` shows a call to after saying, in English, that it will make one."""
    found = _ANNOUNCEMENT.search(text)
    return called_in(text[found.end() :], tools) if found else []
