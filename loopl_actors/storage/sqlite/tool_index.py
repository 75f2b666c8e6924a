"""Ranks tools for a text, with SQLite's full-text search in memory."""

import hashlib
import re
import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence

from loopl_actors.protocol.content import ToolSpec
from loopl_actors.storage.search.text import query_words, words

# A text matches this many tools at most, and only those with this share of the best one's score.
MAX_MATCHES, NEAR_BEST = 6, 0.4
MAX_CACHED_TEXTS = 10_000
# A word counts most in a tool's name, and least in its parameters.
_RANK = """SELECT rowid, -bm25(tools, 2, 1, 0.5) AS score FROM tools WHERE tools MATCH ?
    ORDER BY score DESC, rowid LIMIT ?"""
_PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


class ToolIndex:
    """Safe to use from any thread. Of the texts that it was asked about, it keeps only digests."""

    def __init__(self, tools: Sequence[ToolSpec]) -> None:
        self._names = [tool.name for tool in tools]
        self._cache: dict[bytes, list[str]] = {}
        self._lock = threading.Lock()
        self._db = db = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, db.close)
        db.execute("CREATE VIRTUAL TABLE tools USING fts5(a, b, c, content='', tokenize=porter)")
        texts = ((t.name, t.description, " ".join(_texts_in(t.input_schema))) for t in tools)
        rows = ((n, *(" ".join(words(_split(t))) for t in row)) for n, row in enumerate(texts))
        with db:
            db.executemany("INSERT INTO tools (rowid, a, b, c) VALUES (?, ?, ?, ?)", rows)

    def matches(self, text: str) -> list[str]:
        """The names of the tools that match best, the best first."""
        key = hashlib.blake2s(text.encode(errors="replace")).digest()
        with self._lock:
            if key not in self._cache:
                if len(self._cache) >= MAX_CACHED_TEXTS:
                    self._cache.clear()
                self._cache[key] = self._rank(text)
            return self._cache[key]

    def _rank(self, text: str) -> list[str]:
        # Words hold only letters and digits, so in quotes none can be taken for query syntax.
        query = " OR ".join(f'"{word}"' for word in query_words(_split(text)))
        rows = self._db.execute(_RANK, (query, MAX_MATCHES)).fetchall() if query else []
        return [self._names[row] for row, score in rows if score >= NEAR_BEST * rows[0][1]]


def _split(text: str) -> str:
    """The text with each word in camel case followed by its parts."""
    return re.sub(r"[A-Za-z]+", _with_parts, text)


def _with_parts(word: re.Match[str]) -> str:
    parts = _PART.findall(word[0])
    return " ".join([word[0], *parts]) if len(parts) > 1 else word[0]


def _texts_in(schema: object) -> Iterator[str]:
    """The names, notes and choices in a schema, without the words that every schema has."""
    if isinstance(schema, str):
        yield schema
    elif isinstance(schema, list):
        for each in schema:
            yield from _texts_in(each)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key == "properties" and isinstance(value, dict):
                yield from _texts_in([*value, *value.values()])
            elif key not in ("type", "required", "$ref"):
                yield from _texts_in(value)
