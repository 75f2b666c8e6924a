"""Writing to a store."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import assert_never

import msgspec
from msgspec.structs import replace

from loopl_actors.protocol import records
from loopl_actors.protocol.content import Message
from loopl_actors.protocol.output import json_in
from loopl_actors.protocol.queries import Query, Reply
from loopl_actors.protocol.result import AgentResult
from loopl_actors.storage.interface import CommitResult
from loopl_actors.storage.sqlite import erase
from loopl_actors.storage.sqlite.file import StoreFile
from loopl_actors.storage.sqlite.format import connect, create_tables, digest
from loopl_actors.storage.sqlite.reader import Reader, store_errors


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
            needed = (
                not isinstance(write, records.SaveWindowState)
                or records.SaveWindowState not in later
            )
            later.add(type(write))
        if needed:
            kept.append(write)
    return kept[::-1]


class SQLiteStore(Reader):
    """The one writer of a store file or, with no path, of a store in memory."""

    def __init__(self, path: Path | None) -> None:
        self.path, self.location = path, str(path) if path else None
        with store_errors(self.path):
            self.file = StoreFile(self.path) if self.path else None
            super().__init__(self.file.db if self.file else connect(":memory:"))
            if not self.file:
                create_tables(self.db)
                self.db.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;")

    def close(self) -> None:
        (self.file or self.db).close()

    def disconnect(self) -> None:
        self.db.rollback()

    def read(self, query: Query[Reply]) -> Reply:
        self.verify()
        with store_errors(self.path):
            return super().read(query)

    def read_concurrently(self, query: Query[Reply]) -> Reply:
        assert self.path
        with Reader.open(self.path) as reader:
            return reader.read(query)

    def erase(self, conversations: Sequence[str]) -> Iterator[None]:
        return self._in_steps(erase.delete(self, conversations))

    def scrub(self) -> Iterator[None]:
        return self._in_steps(erase.scrub(self))

    def _in_steps(self, steps: Iterator[None]) -> Iterator[None]:
        with store_errors(self.path):
            self.verify()
            for _ in steps:
                yield
                self.verify()

    def verify(self) -> None:
        """Raise `StoreError` unless this is the store that the next start will open."""
        if self.file:
            with store_errors(self.path):
                self.file.verify()
            self.db = self.file.db

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Raises unless it is committed to the store that the next start will open."""
        with store_errors(self.path):
            with self.db:
                self.db.execute("BEGIN IMMEDIATE")
                changes = self.db.total_changes
                yield
                if self.file and self.db.total_changes != changes:
                    self.file.stamp()
            self.verify()

    def commit(self, batches: Sequence[records.Batch]) -> list[CommitResult]:
        self.verify()
        with self.transaction():
            return [self._apply(batch) for batch in batches]

    def _apply(self, batch: records.Batch) -> CommitResult:
        name = batch.conversation
        if batch.revision == 1:
            self._rows("INSERT OR IGNORE INTO conversations (id) VALUES (?)", name)
        found = self._rows(
            "SELECT revision, last_batch, parent FROM conversations WHERE id = ?", name
        )
        revision, last_batch, parent = found[0] if found else (None, None, None)
        if last_batch == batch.id:
            return "duplicate"
        if revision != batch.revision - 1:
            return "conflict"
        self._rows(
            "UPDATE conversations SET revision = ?, updated = ?, last_batch = ? WHERE id = ?",
            *(batch.revision, batch.time, batch.id, name),
        )
        for ancestor in self.lineage(parent) if parent else ():
            query = "UPDATE conversations SET updated = max(updated, ?) WHERE id = ?"
            self._rows(query, batch.time, ancestor)
        for write in _without_superseded(batch.writes):
            self._write(name, write)
        return "applied"

    def _write(self, name: str, write: records.Write) -> None:
        match write:
            case records.AddRun(task):
                self._add_run(name, task)
            case records.SaveSpec(task):
                query = "UPDATE runs SET task = ? WHERE conversation = ? AND run_id = ?"
                self._rows(query, _json(task), name, task.run_id)
            case records.SaveProgress(run_id, progress):
                self._rows("REPLACE INTO progress VALUES (?, ?, ?)", name, run_id, _json(progress))
            case records.EndRun(run_id, result):
                self._end_run(name, run_id, result)
            case records.AddMessage(run_id, message):
                self._add_message(name, run_id, message)
                self._rows("DELETE FROM calls WHERE conversation = ?", name)
            case records.KeepMessages(messages):
                for message in [each for each in messages if not self._holds(name, each)]:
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
            case records.SaveWindowState():
                self._rows("UPDATE conversations SET marks = ? WHERE id = ?", _json(write), name)
            case _:
                assert_never(write)

    def _add_run(self, name: str, task: records.RunSpec) -> None:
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
        output = None if result.output is None else msgspec.json.decode(json_in(result.text))
        self._rows(
            """UPDATE runs SET result = ?,
            last_message = (SELECT messages FROM conversations WHERE id = conversation)
            WHERE conversation = ? AND run_id = ?""",
            *(_json(replace(result, messages=(), output=output)), name, run_id),
        )
        self._rows("DELETE FROM progress WHERE conversation = ? AND run_id = ?", name, run_id)

    def _add_message(self, name: str, run_id: str | None, message: Message) -> None:
        self._rows(
            "INSERT INTO messages SELECT id, messages, ?, ?, ? FROM conversations WHERE id = ?",
            *(run_id, _json(message), digest(message), name),
        )
        self._rows("UPDATE conversations SET messages = messages + 1 WHERE id = ?", name)

    def _holds(self, name: str, message: Message) -> bool:
        query = "SELECT message FROM messages WHERE conversation = ? AND digest = ?"
        with contextlib.closing(self.db.execute(query, (name, digest(message)))) as rows:
            return any(msgspec.json.decode(row, type=Message) == message for (row,) in rows)
