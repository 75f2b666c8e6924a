"""Cutting text into passages, and passages into the terms that the index holds.

The database sees only salted hashes of words. So no text can be taken for query syntax, two
collections have no term in common, and scripts without spaces need nothing of its tokenizer.
"""

import functools
import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterator

PASSAGE_CHARS = 320
# A passage ends at the last of these that leaves it a third full: a line, a sentence or a word.
_ENDS = [
    re.compile(rf"(?s).{{{PASSAGE_CHARS // 3},}}{end}") for end in (r"\n", r"[.。]\s", r"[^\w\\]")
]
_JSON_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|[\\nrt])")
STEM_CHARS = 5
_ENDING = re.compile(r"(?<=...)(ing|e[dr]?|y|ie)?s?$")
MAX_QUERY_WORDS = 24

_HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# With Thai, Lao, Tibetan, Myanmar, Khmer, kana, and Hangul, whose particles join their words.
_UNSPACED = f"{_HAN}\u0e00-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc-\u30ff\uac00-\ud7af"
# The vowel signs of Indic scripts are not letters to `\w`.
_WORD = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+)")
_ASCII_WORD = re.compile(r"[a-z0-9]+")
_ONE_HAN = re.compile(f"[{_HAN}]")
# The accents of Latin, Greek and Cyrillic, and the optional vowels of Hebrew and Arabic.
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u0652]")
# A few notes are too few to show by their counts that these words say nothing.
STOP_WORDS = re.compile(
    "a|about|again|am|an|and|any|are|as|at|be|been|but|by|can|could|d|did|do|does|for|from|had|has"
    "|have|he|her|his|how|i|if|in|is|it|its|ll|m|me|my|of|on|or|our|please|re|s|she|should|so|t"
    "|tell|that|the|their|them|there|they|this|to|us|ve|was|we|were|what|when|where|which|who|why"
    "|will|with|would|you|your"
)


def passages(text: str) -> Iterator[tuple[int, str]]:
    """The parts that make up a text, each with the position of its first character."""
    start = 0
    while start < len(text):
        end = start + PASSAGE_CHARS
        if end < len(text):
            ends = (pattern.match(text, start, end) for pattern in _ENDS)
            end = next((found.end() for found in ends if found), end)
        yield start, text[start:end]
        start = end


def words(text: str, single: bool = True) -> list[str]:
    """A text's words, without case or accents.

    In a script without spaces, they are all pairs of characters and, if `single`, all characters.
    A Chinese character is a word in any case.
    """
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text)).casefold()
    found: list[str] = []
    for run, word in _WORD.findall(unicodedata.normalize("NFC", plain)):
        found += [word] if word else run if single or len(run) == 1 else _ONE_HAN.findall(run)
        found += (run[index : index + 2] for index in range(len(run) - 1))
    return found


def stem(word: str) -> str:
    """What a word's other forms are likely to share with it: its start, without an ending."""
    return _ENDING.sub("", word)[:STEM_CHARS] if len(word) > 3 and word.isalpha() else word


def forms(text: str) -> set[str]:
    """All that a text can be found by: its words and their stems.

    Arguments and many results are JSON, so a text with a backslash is also read as that.
    """
    found = set(words(text))
    if "\\" in text:
        found.update(words(_JSON_ESCAPE.sub(lambda one: chr(int(one[1] or "20", 16)), text)))
    return found.union(map(stem, found))


def query_words(text: str) -> list[str]:
    """The words to look for. Those of a long text are its first and its last."""
    if len(text) > 4 * PASSAGE_CHARS:
        text = f"{text[: 2 * PASSAGE_CHARS]} {text[-2 * PASSAGE_CHARS :]}"
    every, half = list(dict.fromkeys(words(text, single=False))), MAX_QUERY_WORDS // 2
    telling = [word for word in every if not STOP_WORDS.fullmatch(word)] or every
    return telling[:half] + telling[half:][-half:]


def hasher(salt: str) -> Callable[[str], str]:
    """The function that gives a collection's term for a word."""
    salted = hashlib.blake2s(key=salt.encode(), digest_size=6)

    @functools.cache
    def term(word: str) -> str:
        digest = salted.copy()
        digest.update(word.encode())
        return digest.hexdigest()

    return term
