"""Telling an answer that goes round in circles from one that has a reason to repeat itself."""

import re
from collections.abc import Collection

from model_worker.output.prose_calls import called_in

_WINDOW = 6000  # How many characters back a loop is looked for.
_STEP_NUMBER = re.compile(r"^([ #*]*(?:\w+ )?)\d+(?=[.:)])", re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<=[.!?]) +")
_ABOUT_CALLS = re.compile(r"\b(?:call|function|tool)s?\b", re.IGNORECASE)
# Fewer of any of these may be what an answer has to say.
_REPEATS, _REPEATED_CHARS = 4, 600
_SENTENCES, _SENTENCE_CHARS = 3, 200


def loops_on_tools(text: str, tools: Collection[str]) -> bool:
    """Whether `text` ends in one passage over and over that shows or speaks of calls.

    Step numbers aside, passages that differ in an argument or a word are no loop.
    """
    text = _STEP_NUMBER.sub(r"\1", text[-_WINDOW:])
    ending = text[-_REPEATED_CHARS // _REPEATS :]
    if not text or (previous := text.rfind(ending, 0, -1)) < 0:
        return False
    passage = text[previous + len(ending) :]
    loop = passage * max(_REPEATS, _REPEATED_CHARS // len(passage))
    if not text.endswith(loop):
        return False
    lists_tools = sum(f"`{tool}`" in loop for tool in tools) > 1
    return lists_tools or bool(called_in(loop, tools) or _ABOUT_CALLS.search(loop))


def repeats_sentences(text: str, given: str) -> bool:
    """Whether the last line of `text` ends in several sentences that it has had before.

    A refrain or a form letter repeats itself on other lines. A line with braces is data, and
    sentences that the model was `given` are a quotation.
    """
    line = text[-_WINDOW:].rpartition("\n")[2].strip()
    if "{" in line or not line.endswith((".", "!", "?")):
        return False
    sentences = _SENTENCE_END.split(line)
    repeated = set()
    while (last := sentences.pop()) in sentences:
        repeated.add(last)
    own = [sentence for sentence in repeated if sentence[:-1] not in given]
    return len(own) >= _SENTENCES and sum(map(len, own)) >= _SENTENCE_CHARS
