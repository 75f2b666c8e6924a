"""The SQL that adds, indexes and deletes passages, a little in each transaction."""

from collections.abc import Iterator
from functools import singledispatch

from msgspec.json import decode, encode

from loopl_actors.protocol import search
from loopl_actors.protocol.content import LEFT_OUT, Message, TextBlock, ToolResult, ToolUse, new_id
from loopl_actors.protocol.records import SaveResult
from loopl_actors.storage.interface import Connection
from loopl_actors.storage.search import text

# How many passages one step adds, indexes or deletes, so that others can commit in between.
STEP = 256
# What these are asked and what they find is a copy, and would hide the original.
LOOKUPS = (search.RECALL, search.FIND_NOTES)
# Writers of one collection take turns, so its passages are committed in the order of their numbers.
LOCK_COLLECTION = "SELECT id FROM collections WHERE name = ? /*postgres FOR UPDATE*/"


@singledispatch
def step(update: object, db: Connection) -> bool:
    """Within a transaction, do the next part of an `Update`. Returns whether that was the last."""
    raise TypeError(f"{type(update).__name__} is not an update that the store makes")


def save_result(db: Connection, conversation: str, result: SaveResult) -> None:
    if result.tool not in LOOKUPS:
        collection = _collection(db, search.history_of(conversation))
        _add(db, collection, result.tool_use_id, f"{result.tool} returned", result.content)


@step.register
def index_history(update: search.IndexHistory, db: Connection) -> bool:
    sql = "SELECT messages FROM conversations WHERE id = ? /*postgres FOR KEY SHARE*/"
    if not (found := db.execute(sql, (update.conversation,)).fetchone()):
        return True
    collection = _collection(db, search.history_of(update.conversation))
    if _index(db, collection) == STEP:
        return False
    added = _add_messages(db, collection, update.conversation, found[0])
    return _index(db, collection) < STEP and added == found[0]


def _add_messages(db: Connection, collection: int, conversation: str, count: int) -> int:
    """Make passages of the next messages, and return how many messages have had that done."""
    (first,) = db.execute("SELECT added FROM collections WHERE id = ?", (collection,)).fetchone()
    if first >= count:
        return count
    # The message before the first has the calls that the first has the results of.
    sql = """SELECT position, message FROM messages
        WHERE conversation = ? AND position >= ? AND position < ? ORDER BY position"""
    texts: list[tuple[str, str, str]] = []
    tools: dict[str, str] = {}
    room, added = STEP, count
    with db.scan(sql, (conversation, first - 1, count)) as rows:
        for position, row in rows:
            if room <= 0:
                added = position
                break
            message = decode(row, type=Message)
            if position >= first:
                texts += _texts(position, message, tools)
                room -= 1 + len(row) // text.PASSAGE_CHARS
            tools = {use.id: use.name for use in message.tool_uses}
    sql = "SELECT 1 FROM passages WHERE collection = ? AND source = ? LIMIT 1"
    for source, label, content in texts:
        # A result that is shown in part may have been saved whole.
        if not (LEFT_OUT.search(content) and db.execute(sql, (collection, source)).fetchone()):
            _add(db, collection, source, label, content)
    db.execute("UPDATE collections SET added = ? WHERE id = ?", (added, collection))
    return added


def _texts(
    position: int, message: Message, tools: dict[str, str]
) -> Iterator[tuple[str, str, str]]:
    """The source, label and text of each block that is worth finding."""
    for index, block in enumerate(message.content):
        source = f"message_{position}_{index}"
        match block:
            case TextBlock(offered=False):
                yield source, message.role, block.text
            case ToolUse(name) if name not in LOOKUPS:
                yield source, f"{name} was called with", encode(block.input).decode()
            case ToolResult(call) if (name := tools.get(call, "a tool")) not in LOOKUPS:
                yield call, f"{name} returned", block.content


@step.register
def keep_note(update: search.KeepNote, db: Connection) -> bool:
    collection, note = _collection(db, search.notes_of(update.scope)), encode(update.text).decode()
    sql = "SELECT 1 FROM passages WHERE collection = ? AND text = ?"
    if not db.execute(sql, (collection, note)).fetchone():
        db.execute("UPDATE collections SET added = added + 1 WHERE id = ?", (collection,))
        sql = """INSERT INTO passages (collection, source, start, label, text)
            SELECT id, 'note_' || added, 0, 'note', ? FROM collections WHERE id = ?"""
        db.execute(sql, (note, collection))
        _index(db, collection)
    return True


@step.register
def drop_note(update: search.DropNote, db: Connection) -> bool:
    sql = """SELECT id, number FROM collections JOIN passages ON collection = id
        WHERE name = ? AND source = ? /*postgres FOR UPDATE OF collections*/"""
    if found := db.execute(sql, (search.notes_of(update.scope), update.source)).fetchone():
        _delete(db, found[0], [found[1]])
    return True


@step.register
def erase_notes(update: search.EraseNotes, db: Connection) -> bool:
    return erase_some(db, search.notes_of(update.scope), STEP) < STEP


def erase_some(db: Connection, name: str, most: int) -> int:
    """Delete up to `most` passages, and count them. If they are fewer, the collection is gone."""
    if not (found := db.execute(LOCK_COLLECTION, (name,)).fetchone()):
        return 0
    sql = "SELECT number FROM passages WHERE collection = ? ORDER BY number LIMIT ?"
    numbers = [number for (number,) in db.execute(sql, (found[0], most))]
    _delete(db, found[0], numbers)
    if len(numbers) < most:
        db.execute("DELETE FROM collections WHERE id = ?", found)
    return len(numbers)


def _delete(db: Connection, collection: int, numbers: list[int]) -> None:
    sql = "DELETE FROM passage_terms WHERE rowid = ?"
    deleted = [db.execute(sql, (number,)) for number in numbers]
    indexed = sum(each.rowcount for each in deleted)
    for number in numbers:
        db.execute("DELETE FROM passages WHERE number = ?", (number,))
    db.execute("UPDATE collections SET size = size - ? WHERE id = ?", (indexed, collection))


def _collection(db: Connection, name: str) -> int:
    """The id of a collection, which is created if it is new."""
    while not (found := db.execute(LOCK_COLLECTION, (name,)).fetchone()):
        sql = "INSERT INTO collections (name, salt) VALUES (?, ?) ON CONFLICT DO NOTHING"
        db.execute(sql, (name, new_id()))
    return int(found[0])


def _add(db: Connection, collection: int, source: str, label: str, content: str) -> None:
    sql = "INSERT INTO passages (collection, source, start, label, text) VALUES (?, ?, ?, ?, ?)"
    for start, part in text.passages(content):
        db.execute(sql, (collection, source, start, label, encode(part).decode()))


def _index(db: Connection, collection: int) -> int:
    """Index up to `STEP` of the passages that wait for it, and count them."""
    sql = "SELECT salt, indexed FROM collections WHERE id = ?"
    salt, indexed = db.execute(sql, (collection,)).fetchone()
    sql = "SELECT number, text FROM passages WHERE collection = ? AND number > ? ORDER BY number"
    rows = db.execute(f"{sql} LIMIT ?", (collection, indexed, STEP)).fetchall()
    term = text.hasher(salt)
    for number, stored in rows:
        terms = " ".join(map(term, text.forms(decode(stored))))
        db.execute("INSERT INTO passage_terms (rowid, terms) VALUES (?, ?)", (number, terms))
    if rows:
        sql = "UPDATE collections SET indexed = ?, size = size + ? WHERE id = ?"
        db.execute(sql, (rows[-1][0], len(rows), collection))
    return len(rows)
