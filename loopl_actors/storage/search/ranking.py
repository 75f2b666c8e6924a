"""The SQL that finds and reads passages.

The index finds the candidates, and they are ranked here, by how rare their matching words are in
their own collection. FTS5's ranking counts every row of the table, so it would tell of the others.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.json import decode

from loopl_actors.protocol import search
from loopl_actors.protocol.search import Match, Passage
from loopl_actors.storage.interface import Connection
from loopl_actors.storage.reads import answer
from loopl_actors.storage.search import text

# A word in this many passages is common. Only that many are read, so the time has a bound.
COMMON = 300
# How many passages are read and ranked by their text.
CANDIDATES = 60
# What a word counts for where only its stem matches.
STEM_SHARE = 0.8
# What a passage of full length loses, since a short one is more about the words that it has.
LONG = 0.1
COLUMNS = "source, start, label, text"


@answer.register
def find(query: search.Search, db: Connection) -> tuple[Match, ...]:
    sql = "SELECT id, salt, size FROM collections WHERE name = ?"
    if not (found := db.execute(sql, (query.collection,)).fetchone()):
        return ()
    collection, salt, size = found
    stems = {word: text.stem(word) for word in text.query_words(query.text)}
    weights, numbers = _candidates(db, salt, size, {*stems, *stems.values()})

    def weigh(part: str) -> dict[str, float]:
        has = text.forms(part)
        return {
            word: max(weights[word] * (word in has), STEM_SHARE * weights[stem])
            for word, stem in stems.items()
            if stem in has
        }

    matches = []
    sql = f"""SELECT {COLUMNS} FROM passages WHERE collection = ? AND number >= ?
        ORDER BY number LIMIT 2"""
    for rows in [db.execute(sql, (collection, number)) for number in sorted(numbers, reverse=True)]:
        passage, *after = map(_passage, rows)
        if not (held := weigh(passage.text)):
            continue
        # In a log or a table, words belong together only if they are on one line.
        lines = map(weigh, passage.text.split("\n")) if "\n" in passage.text else [held]
        whole, line = sum(held.values()), max(sum(each.values()) for each in lines)
        score = (whole + line) / 2 * (1 - LONG * min(len(passage.text) / text.PASSAGE_CHARS, 1))
        answered = [each.label for each in (passage, *after)] == ["user", "assistant"]
        reply = after[0] if answered else None
        matches.append(Match(passage, frozenset(held), score, size * math.exp(-whole), reply))
    return tuple(sorted(matches, key=lambda match: -match.score))


def _candidates(
    db: Connection, salt: str, size: int, forms: set[str]
) -> tuple[dict[str, float], list[int]]:
    """The weight of each word or stem, and the passages that have the most weight."""
    term = text.hasher(salt)
    asked = {form: db.passages_with([term(form)], (), COMMON) for form in sorted(forms)}
    holders = {form: {number for (number,) in rows} for form, rows in asked.items()}
    common = [form for form, found in holders.items() if len(found) == COMMON]
    rare = [term(form) for form, found in holders.items() if 0 < len(found) < COMMON]
    # All that is known of a common word's count is that it lies between `COMMON` and `size`.
    counts = {form: len(found) for form, found in holders.items()}
    counts |= dict.fromkeys(common, math.isqrt(COMMON * size))
    weights = {form: math.log((size + 1) / max(count, 1)) for form, count in counts.items()}
    with_all = _having(db, [*map(term, common)]) if len(common) > 1 else set()
    for form in common:
        holders[form] |= with_all | (_having(db, [term(form)], rare) if rare else set())
    scores: defaultdict[int, float] = defaultdict(float)
    for form, found in holders.items():
        for number in found:
            scores[number] += weights[form]
    return weights, heapq.nlargest(CANDIDATES, scores, key=lambda number: (scores[number], number))


def _having(db: Connection, every: Sequence[str], some: Sequence[str] = ()) -> set[int]:
    return {number for (number,) in db.passages_with(every, some, COMMON)}


@answer.register
def read(query: search.ReadPassages, db: Connection) -> tuple[Passage, ...]:
    """Two results have one id only in old or imported messages, and then the later one is read."""
    of_source = "collection = (SELECT id FROM collections WHERE name = ?) AND source = ?"
    sql = f"SELECT max(number) FROM passages WHERE {of_source} AND start = 0"
    (first,) = db.execute(sql, names := (query.collection, query.source)).fetchone()
    sql = f"SELECT max(start) FROM passages WHERE {of_source} AND start <= ? AND number + 0 >= ?"
    (start,) = db.execute(sql, (*names, query.start, first)).fetchone()
    sql = f"""SELECT {COLUMNS} FROM passages WHERE {of_source} AND start >= ? AND number + 0 >= ?
        ORDER BY start LIMIT ?"""
    return tuple(map(_passage, db.execute(sql, (*names, start, first, query.limit))))


@answer.register
def notes(query: search.ListNotes, db: Connection) -> tuple[Passage, ...]:
    sql = f"""SELECT {COLUMNS} FROM passages JOIN collections ON collection = id WHERE name = ?
        ORDER BY number DESC LIMIT ?"""
    return tuple(map(_passage, db.execute(sql, (search.notes_of(query.scope), query.limit))))


def _passage(row: Sequence[Any]) -> Passage:
    source, start, label, stored = row
    return Passage(source, start, label, decode(stored))
