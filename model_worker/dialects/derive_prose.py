"""Derives the markup around reasoning and answers from a template's samples."""

import re

from msgspec.structs import replace

from model_worker.dialects.dialect import MARKER, Dialect
from model_worker.dialects.families import UNRENDERED_REASONING
from model_worker.dialects.samples import ANSWER, THOUGHT, Samples, shared_end, shared_start

# Some formats make one tag of two markers and a word, as in `<|close|>think<|sep|>`.
TAG = re.compile(rf"(?:{MARKER.pattern})(?:\w+(?:{MARKER.pattern}))?")
_PART = re.compile(rf"{TAG.pattern}\w*")


def with_prose(dialect: Dialect, samples: Samples) -> Dialect:
    """The dialect, with the template's own ways to mark reasoning and an answer."""
    opener, closer, *silent = _reasoning_markup(samples) or dialect.think
    before_answer = samples.before_answer.rpartition(closer)[2].rpartition(opener)[2]
    if not before_answer.strip() or samples.opening.endswith(before_answer):
        before_answer = ""
    head, _, after_answer = samples.reasoned_answer.partition(ANSWER)
    if THOUGHT in head and closer in head:
        after_think = head.rpartition(closer)[2].removesuffix(before_answer)
    else:
        after_think = dialect.after_think if (opener, closer) == dialect.think else ""
    silent += [*parts(after_think), *parts(after_answer)]
    if MARKER.search(before_answer):
        silent.append(before_answer.strip())
    # Where the two differ in one word, the model may well write a third, such as "commentary".
    header = shared_start(opener, before_answer.strip()), shared_end(opener, before_answer.strip())
    return replace(
        dialect,
        think=(opener, closer),
        after_think=after_think,
        before_answer=before_answer,
        silent=tuple(dict.fromkeys(silent)),
        header=header if all(header) else None,
    )


def parts(markup: str) -> list[str]:
    """Markup in the pieces that a model may write, or leave out, one at a time."""
    return _PART.findall(markup) or markup.split()


def _reasoning_markup(samples: Samples) -> tuple[str, ...] | None:
    for markup in UNRENDERED_REASONING:
        if markup[1] in samples.template.source:
            return markup
    for sample in (samples.reasoned_answer, samples.reasoned_call):
        opener, _, rest = sample.partition(THOUGHT)
        if closer := TAG.match(rest.lstrip()):
            # An opener that every turn has is the end of what all turns start with.
            size = len(MARKER.findall(closer[0]))
            last = r"\w+".join([f"(?:{MARKER.pattern})"] * size)
            if opener.strip():
                return opener.strip(), closer[0]
            if always := re.search(rf"({last})\s*\Z", samples.start):
                return always[1], closer[0]
    if opened := re.fullmatch(r"<(\w[^<>\s]*)>", samples.opening.strip()):
        return opened[0], f"</{opened[1]}>"
    return None
