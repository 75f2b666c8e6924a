"""The SQL that deletes conversations, a little at a time so that others can commit in between."""

from loopl_actors.protocol.errors import StoreError
from loopl_actors.protocol.search import history_of
from loopl_actors.storage import images
from loopl_actors.storage.interface import Connection
from loopl_actors.storage.search.updates import erase_some

# What one step deletes or scrubs, and what a row or a conversation counts for beyond its text.
STEP_BYTES, ROW_BYTES, CONVERSATION_BYTES = 2**18, 500, 2000
PASSAGE_BYTES = 1000
# The tables that grow with a conversation, each with the key and the text of a row. The rows of
# other tables go with the conversation's own, by ON DELETE CASCADE.
LARGE_TABLES = [
    ("messages", "position", "message"),
    ("runs", "number", "task || coalesce(result, '')"),
]
# These grow with it too, but their rows have no order, and each has an `id`.
UNORDERED_TABLES = ["waits", "decisions"]


def delete_some(db: Connection, left: list[str], room: int) -> list[str]:
    """In a transaction, delete about `room` bytes from the end of `left`. Returns those touched.

    Those that are all gone leave the list. One that is half deleted is still valid after a crash.
    """
    touched = []
    while left and room > 0:
        touched.append(name := left[-1])
        db.execute("SELECT 1 FROM conversations WHERE id = ? /*postgres FOR UPDATE*/", (name,))
        # Only the conversations that were named are held back, and not their sub-agents'.
        if db.execute("SELECT 1 FROM progress WHERE conversation = ? LIMIT 1", (name,)).fetchone():
            raise StoreError(
                f"{name!r} got a prompt while its family was being erased; "
                "wait for that run's end, then forget it again"
            )
        room -= erase_some(db, history_of(name), room // PASSAGE_BYTES + 1) * PASSAGE_BYTES
        for table, key, text in LARGE_TABLES:
            last, its_rows = -1, f"FROM {table} WHERE conversation = ?"
            sql = f"SELECT {key}, length({text}) {its_rows} ORDER BY {key}"
            with db.scan(sql, (name,)) as rows:
                while room > 0 and (row := next(rows, None)):
                    last, room = row[0], room - row[1] - ROW_BYTES
            db.execute(f"DELETE {its_rows} AND {key} <= ?", (name, last))
        for table in UNORDERED_TABLES:
            some = f"SELECT id FROM {table} WHERE conversation = ? LIMIT ?"
            most = max(room // ROW_BYTES + 1, 0)
            deleted = db.execute(f"DELETE FROM {table} WHERE id IN ({some})", (name, most))
            room -= deleted.rowcount * ROW_BYTES
        while room > 0 and (freed := images.release_one(db, name)) is not None:
            room -= freed + ROW_BYTES
        if room > 0:
            db.execute("DELETE FROM conversations WHERE id = ?", (left.pop(),))
            room -= CONVERSATION_BYTES
        else:
            db.execute("DELETE FROM heads WHERE conversation = ?", (name,))
            db.execute("UPDATE conversations SET tail = messages WHERE id = ?", (name,))
    return touched
