"""Cutting text that would overflow the stack of llama.cpp's pre-tokenizers.

Some match words with a recursive regular expression, and crash on one of about 30,000 characters.
"""

import re

_LONGEST = 2000
_MARGIN = 32  # Keeps a cut out of a marker that follows the run.
# Letters with their accents, and then spaces and symbols.
_RUNS = [
    re.compile(f"(?<!{kind}){kind}{{{_LONGEST + _MARGIN},}}")
    for kind in (r"[^\s!-/:-@\[-`{-~]", r"[\W_]")
]


def split_long_runs(text: str) -> list[str]:
    """The text in parts that hold no very long run. Ordinary text is one part."""
    runs = (run.span() for pattern in _RUNS for run in pattern.finditer(text))
    cuts = sorted(
        {at for start, end in runs for at in range(start + _LONGEST, end - _MARGIN, _LONGEST)}
    )
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
