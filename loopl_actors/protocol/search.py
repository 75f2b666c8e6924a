"""What the store is asked by `recall` and by the tools of `memory`.

Searchable text is kept as short passages. Each belongs to one collection, which is the history of
one conversation or the notes of one scope, and no question is about more than one collection.
"""

import msgspec

from loopl_actors.protocol.queries import Query, SlowQuery, Update

RECALL, FIND_NOTES = "recall", "find_notes"


def history_of(conversation: str) -> str:
    return f"history:{conversation}"


def notes_of(scope: str) -> str:
    return f"notes:{scope}"


class Passage(msgspec.Struct, frozen=True):
    """A part of the text called `source`, from the character `start` on. `label` says whose."""

    source: str
    start: int
    label: str
    text: str


class Match(msgspec.Struct, frozen=True):
    """A passage that has `words` of a query, and the model's `reply` if it ends a user's message.

    `chance` is how many passages would match as well if words fell at random.
    """

    passage: Passage
    words: frozenset[str]
    score: float
    chance: float
    reply: Passage | None = None


class Search(SlowQuery[tuple[Match, ...]], frozen=True):
    """The best matches for a text among the indexed passages, the best first."""

    collection: str
    text: str


class ReadPassages(Query[tuple[Passage, ...]], frozen=True):
    """Up to `limit` passages of one source, from the one that holds the character `start`."""

    collection: str
    source: str
    start: int = 0
    limit: int = 1


class ListNotes(Query[tuple[Passage, ...]], frozen=True):
    """A scope's newest notes, the newest first."""

    scope: str
    limit: int


class IndexHistory(Update, frozen=True):
    """Index what a conversation has added since the last time, or all of it the first time."""

    conversation: str


class KeepNote(Update, frozen=True):
    """Add a note, unless the scope has one with the same text."""

    scope: str
    text: str


class DropNote(Update, frozen=True):
    scope: str
    source: str


class EraseNotes(Update, frozen=True):
    scope: str
