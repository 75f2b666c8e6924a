"""Writing to a store."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import assert_never

import msgspec
from msgspec.structs import replace

from loopl_actors.protocol import records
from loopl_actors.protocol.content import Message
from loopl_actors.protocol.errors import StoreError
from loopl_actors.protocol.result import AgentResult
from loopl_actors.protocol.wire import state_files
from loopl_actors.storage.file import open_memory, open_writer
from loopl_actors.storage.reader import Reader, store_errors


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _without_superseded(writes: Sequence[records.Write]) -> list[records.Write]:
    """Leave out what a later write replaces or deletes."""
    kept: list[records.Write] = []
    later: set[object] = set()
    for write in reversed(writes):
        if isinstance(write, records.SaveCall):
            needed = write.call.approval is not None or records.AddMessage not in later
        elif isinstance(write, records.SaveProgress):
            needed = write.run_id not in later
            later.add(write.run_id)
        else:
            needed = not isinstance(write, records.SaveMarks) or records.SaveMarks not in later
            later.add(type(write))
        if needed:
            kept.append(write)
    return kept[::-1]


class Store(Reader):
    """The one writer of a store file or, with no path, of a store in memory."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.path = None if path is None else Path(path).expanduser().resolve()
        self._stack = contextlib.ExitStack()
        with store_errors(self.path):
            opener = open_writer(self.path) if self.path else open_memory()
            super().__init__(self._stack.enter_context(opener))

    def close(self) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with store_errors(self.path), self.db:
            self.db.execute("BEGIN IMMEDIATE")
            yield

    def commit(self, batches: Sequence[records.Batch]) -> None:
        """Apply all the batches, durably and with one sync, or none of them."""
        with self._transaction():
            for batch in batches:
                self._apply(batch)

    def _apply(self, batch: records.Batch) -> None:
        name = batch.conversation
        if batch.revision == 1:
            self._rows("INSERT OR IGNORE INTO conversations (id) VALUES (?)", name)
        # A batch that is sent again, or whose conversation was forgotten, matches no row.
        if self.db.execute(
            """UPDATE conversations SET revision = ?1, updated = ?
            WHERE id = ? AND revision = ?1 - 1""",
            (batch.revision, batch.time, name),
        ).rowcount:
            for write in _without_superseded(batch.writes):
                self._write(name, write)

    def _write(self, name: str, write: records.Write) -> None:
        match write:
            case records.AddRun(task):
                self._add_run(name, task)
            case records.SaveProgress(run_id, progress):
                self._rows("REPLACE INTO progress VALUES (?, ?, ?)", name, run_id, _json(progress))
            case records.EndRun(run_id, result):
                self._end_run(name, run_id, result)
            case records.AddMessage(run_id, message):
                self._add_message(name, run_id, message)
                self._rows("DELETE FROM calls WHERE conversation = ?", name)
            case records.KeepMessages(messages):
                held = set(map(_json, self.history(name))) if messages else set()
                for message in messages:
                    if _json(message) not in held:
                        self._add_message(name, None, message)
            case records.SetWindow(messages):
                self._rows("REPLACE INTO heads VALUES (?, ?)", name, _json(messages))
                self._rows("UPDATE conversations SET tail = messages WHERE id = ?", name)
            case records.SaveCall(index, call):
                self._rows("REPLACE INTO calls VALUES (?, ?, ?)", name, index, _json(call))
                if call.approval:
                    self._rows(
                        "REPLACE INTO approvals VALUES (?, ?)", call.approval.approval_id, name
                    )
            case records.SaveMarks():
                self._rows("UPDATE conversations SET marks = ? WHERE id = ?", _json(write), name)
            case _:
                assert_never(write)

    def _add_run(self, name: str, task: records.Task) -> None:
        self._rows(
            """INSERT INTO runs (conversation, run_id, task, first_message)
            SELECT id, ?, ?, messages FROM conversations WHERE id = ?""",
            *(task.run_id, _json(task), name),
        )
        self._write(name, records.SaveProgress(task.run_id, records.Progress()))
        if task.parent:
            query = "UPDATE conversations SET parent = ? WHERE id = ?"
            self._rows(query, task.parent.conversation, name)

    def _end_run(self, name: str, run_id: str, result: AgentResult) -> None:
        # The messages are in their own table, and an output is what the text says.
        output = None if result.output is None else msgspec.json.decode(result.text)
        self._rows(
            """UPDATE runs SET result = ?,
            last_message = (SELECT messages FROM conversations WHERE id = conversation)
            WHERE conversation = ? AND run_id = ?""",
            *(_json(replace(result, messages=(), output=output)), name, run_id),
        )
        self._rows("DELETE FROM progress WHERE conversation = ? AND run_id = ?", name, run_id)

    def _add_message(self, name: str, run_id: str | None, message: Message) -> None:
        self._rows(
            "INSERT INTO messages SELECT id, messages, ?, ? FROM conversations WHERE id = ?",
            *(run_id, _json(message), name),
        )
        self._rows("UPDATE conversations SET messages = messages + 1 WHERE id = ?", name)

    def forget(self, names: Sequence[str]) -> None:
        """Delete conversations and their saved states. Traces stay in the file until `scrub`."""
        for name in names if self.path else ():
            for file in state_files(str(self.path), name):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    file.unlink()
        with self._transaction():
            self.db.executemany("DELETE FROM conversations WHERE id = ?", [(n,) for n in names])

    def scrub(self) -> None:
        """Rewrite the file and empty its log, in time that grows with the file.

        `secure_delete` would not do: rebalancing a tree leaves old copies of rows in its pages.
        """
        self._rows("VACUUM")
        ((busy, _, _),) = self._rows("PRAGMA wal_checkpoint(TRUNCATE)")
        if busy:
            raise StoreError(
                f"the conversation is deleted, but a reader of {self.path} keeps a copy alive in "
                "the store's log; close that reader and forget the conversation again"
            )
