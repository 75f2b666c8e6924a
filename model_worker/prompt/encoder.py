"""Tokenizes a prompt so that only the template's own markup becomes special tokens.

Before a template sees anyone's text, `SPLIT` is put inside each spelling of a marker: a special
token, or a dialect's tag. The rendered prompt is tokenized in pieces, cut at each `SPLIT`. The
model reads the same characters, but never the marker's tokens. An image stands in the text as a
number that nobody else knows, and becomes one negative token.
"""

import re
import secrets
from array import array
from collections.abc import Iterable
from itertools import groupby, pairwise
from typing import Any

from loopl_actors.protocol.image import Image
from model_worker.llama import Vocabulary

# Digits pass unchanged through whatever a template does to a string: JSON, repr, upper case.
SPLIT = str(secrets.randbelow(9 * 10**29) + 10**29)
_IMAGE = str(secrets.randbelow(9 * 10**29) + 10**29)
_IMAGE_DIGITS = 20
_REMEMBERED_CHARS = 4_000_000
_ENTRY_CHARS = 200  # what an entry costs beyond its text


def image_token(image: Image) -> int:
    return -1 - int(image.id[:16], 16)


def image_text(image: Image) -> str:
    """What a template is given in place of an image."""
    return f"{_IMAGE}{-image_token(image):0{_IMAGE_DIGITS}}"


def _heads(spellings: Iterable[str], size: int, end: str = "") -> list[str]:
    """Patterns for the first `size` characters of each spelling. `end` may replace its last."""
    patterns = []
    for head, group in groupby(sorted(spellings), key=lambda spelling: spelling[:size]):
        rests = (f"{re.escape(s[size:-1])}(?:{re.escape(s[-1])}{end})" for s in group)
        patterns.append(f"{re.escape(head)}(?={'|'.join(rests)})")
    return patterns


class PromptEncoder:
    def __init__(self, vocabulary: Vocabulary, markup: set[str]) -> None:
        """`markup` is a dialect's tags, which the vocabulary may know only as ordinary text."""
        self._vocabulary = vocabulary
        # Some vocabularies list runs of white space as user-defined tokens.
        markers = {s for s in vocabulary.markers if len(s) > 1 and not s.isspace()}
        # A plain tag is cut inside its first word, where no tokeniser would cut it. A template
        # may supply the last character of a marker itself, as in "<parameter=" + key + ">".
        escaped = _heads(markers, 1, r"|\s*\Z") + _heads(markup - markers, 3)
        self._escaped = re.compile("|".join(escaped) or "(?!)")
        self._cores = {spelling[1:-1] for spelling in markers}
        self._starts = re.compile("|".join(_heads(markers, 1)) or "(?!)")
        self._pieces: dict[tuple[str, bool], array[int]] = {}
        self._remembered = 0

    def escape_special(self, value: Any) -> Any:
        """A copy of some JSON data in which no string, and no key, spells a marker."""
        if isinstance(value, str):
            return self._escaped.sub(rf"\g<0>{SPLIT}", value)
        if isinstance(value, dict):
            # One template writes a schema's keys as tags.
            keys = (SPLIT + k if k in self._cores else self.escape_special(k) for k in value)
            return dict(zip(keys, map(self.escape_special, value.values()), strict=True))
        return [self.escape_special(item) for item in value] if isinstance(value, list) else value

    def encode(self, text: str) -> list[int]:
        """A prompt's tokens. Turns that were in a recent prompt are not tokenised again."""
        first, *after_images = text.split(_IMAGE)
        tokens = self._text(first)
        for rest in after_images:
            tokens += [-int(rest[:_IMAGE_DIGITS]), *self._text(SPLIT + rest[_IMAGE_DIGITS:])]
        bos = self._vocabulary.bos
        if self._vocabulary.add_bos and bos is not None and tokens[:1] != [bos]:
            tokens.insert(0, bos)
        return tokens

    def forget(self) -> None:
        """Drop the text and tokens of earlier prompts."""
        self._pieces, self._remembered = {}, 0

    def _text(self, text: str) -> list[int]:
        tokens: list[int] = []
        for index, part in enumerate(text.split(SPLIT)):
            cuts = [0, *(found.start() for found in self._starts.finditer(part)), len(part)]
            for number, (start, end) in enumerate(pairwise(cuts)):
                tokens += self._piece(part[start:end], index > 0 and number == 0)
        return tokens

    def _piece(self, text: str, after_split: bool) -> "array[int]":
        if (tokens := self._pieces.get((text, after_split))) is None:
            if self._remembered > _REMEMBERED_CHARS:
                self.forget()
            tokens = self._pieces[text, after_split] = array("i", self._tokenize(text, after_split))
            self._remembered += len(text) + _ENTRY_CHARS
        return tokens

    def _tokenize(self, text: str, after_split: bool) -> list[int]:
        vocabulary = self._vocabulary
        if after_split and len(lead := vocabulary.tokenize("\n", False)) > 1:
            # SentencePiece puts a space before every text. Let a line break take it.
            return vocabulary.tokenize("\n" + text, True)[len(lead) :]
        return vocabulary.tokenize(text, True)
