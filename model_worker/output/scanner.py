"""A cursor over text that is still arriving.

Readers are generators that yield when they need more text. They read like ordinary recursive
descent, and cannot tell where the stream was cut.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


@lru_cache(maxsize=64)
def _finder(needles: tuple[str, ...], ended: bool) -> re.Pattern[str]:
    """Finds a needle, as group 1, or else the end of the text less what may yet become one."""
    whole = "|".join(map(re.escape, sorted(needles, key=len, reverse=True))) or "(?!)"
    begun = {needle[:size] for needle in needles for size in range(1, len(needle)) if not ended}
    return re.compile(rf"({whole})|(?:{'|'.join(map(re.escape, begun))})?\Z")


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.hit_end = False  # A reader needed more text after the stream had ended.

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text):
            if self.ended:
                self.hit_end = True
                return ""
            yield
        return self.text[self.at]

    def take(self, run: re.Pattern[str]) -> Reading[str]:
        """Consume what matches `run`, which is one repeated class of characters."""
        start = self.at
        while (yield from self.peek()):
            found = run.match(self.text, self.at)
            self.at = found.end() if found else self.at
            if self.at < len(self.text):
                break
        return self.text[start : self.at]

    def skip_space(self) -> Reading[str]:
        return self.take(_SPACE)

    def accept(self, literal: str, loose: bool = False) -> Reading[bool]:
        """Consume `literal` if it comes next. When `loose`, white space does not count."""
        start = self.at
        for character in "".join(literal.split()) if loose else literal:
            if loose:
                yield from self.skip_space()
            if (yield from self.peek()) != character:
                self.at = start
                return False
            self.at += 1
        return True

    def accept_any(self, literals: Iterable[str], loose: bool = False) -> Reading[str]:
        """Consume and return the first of `literals` that comes next, or nothing."""
        for literal in literals:
            if (yield from self.accept(literal, loose)):
                return literal
        return ""

    def sees(self, literals: Iterable[str], loose: bool = False) -> Reading[str]:
        """The first of `literals` that comes next, or nothing. Consumes nothing."""
        start = self.at
        found = yield from self.accept_any(literals, loose)
        self.at = start
        return found

    def until(self, needles: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Pass text on as it comes. Stop before the first needle and return it, or at the end."""
        while True:
            found = _finder(needles, self.ended).search(self.text, self.at)
            assert found is not None
            if found.start() > self.at:
                sink(self.text[self.at : found.start()])
                self.at = found.start()
            if found[1] or self.ended:
                return found[1] or ""
            yield
