"""The questions that a store answers."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from msgspec.json import decode
from msgspec.structs import replace

from loopl_actors.protocol.answers import ConversationInfo, RunInfo
from loopl_actors.protocol.content import Message
from loopl_actors.protocol.errors import StoreError
from loopl_actors.protocol.events import ApprovalNeeded
from loopl_actors.protocol.records import Call, Progress, SaveMarks, Snapshot, Task, Ticket
from loopl_actors.protocol.result import AgentResult
from loopl_actors.storage.file import open_reader

ALL = 2**62


@contextlib.contextmanager
def store_errors(path: Path | None) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, ValueError) as error:
        remedies = {
            "SQLITE_FULL": "free some space on its disk",
            "SQLITE_BUSY": "end the transaction that another program holds on it",
            "SQLITE_CORRUPT": "restore it from a backup",
        }
        usual = "check its path, its permissions and its disk" if path else "free some memory"
        remedy = remedies.get(getattr(error, "sqlite_errorname", ""), usual)
        raise StoreError(f"the store {path or 'in memory'} failed ({error}); {remedy}") from error


class Reader:
    """For one thread at a time."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path) -> Iterator[Self]:
        """One consistent view of a store, whether or not it is being written."""
        with store_errors(path), open_reader(path.expanduser().resolve()) as db:
            db.execute("BEGIN")
            yield cls(db)

    def _rows(self, query: str, *values: object) -> list[Any]:
        return self.db.execute(query, values).fetchall()

    def history(
        self, conversation: str, start: int = 0, end: int = ALL, run_id: str | None = None
    ) -> tuple[Message, ...]:
        rows = self._rows(
            """SELECT message FROM messages WHERE conversation = ? AND position >= ?
            AND position < ? AND (?4 IS NULL OR run_id = ?4) ORDER BY position""",
            *(conversation, start, end, run_id),
        )
        return tuple(decode(message, type=Message) for (message,) in rows)

    def window(self, conversation: str) -> tuple[Message, ...]:
        for head, tail in self._rows(
            """SELECT head, tail FROM conversations
            LEFT JOIN heads ON conversation = id WHERE id = ?""",
            conversation,
        ):
            return decode(head or "[]", type=tuple[Message, ...]) + self.history(conversation, tail)
        return ()

    def snapshot(self, conversation: str) -> Snapshot:
        found = self._rows("SELECT revision, marks FROM conversations WHERE id = ?", conversation)
        if not found:
            return Snapshot()
        ((revision, marks),) = found
        marks = decode(marks, type=SaveMarks)
        tickets: list[Ticket] = []
        added: tuple[Message, ...] = ()
        for task, progress, first in self._rows(
            """SELECT task, progress, first_message FROM progress
            CROSS JOIN runs USING (conversation, run_id) WHERE conversation = ? ORDER BY number""",
            conversation,
        ):
            tickets.append(Ticket(decode(task, type=Task), decode(progress, type=Progress)))
            if tickets[-1].progress.started:
                added = self.history(conversation, first, run_id=tickets[-1].task.run_id)
        rows = self._rows("SELECT position, call FROM calls WHERE conversation = ?", conversation)
        calls = {position: decode(call, type=Call) for position, call in rows}
        window = self.window(conversation)
        return Snapshot(revision, window, marks.task, marks.gauge, tuple(tickets), calls, added)

    def result(self, conversation: str, run_id: str) -> AgentResult | None:
        """The whole result of a finished run."""
        for stored in self._rows(
            """SELECT result, first_message, last_message FROM runs
            WHERE conversation = ? AND run_id = ? AND result IS NOT NULL""",
            *(conversation, run_id),
        ):
            result = decode(stored[0], type=AgentResult)
            if result.run_id != run_id and (host := self.result(conversation, result.run_id)):
                return host
            return replace(
                result, messages=self.history(conversation, stored[1], stored[2], run_id)
            )
        return None

    def runs(
        self, conversation: str | None = None, run_id: str | None = None, limit: int | None = None
    ) -> tuple[RunInfo, ...]:
        """Unfinished runs read as suspended: only their supervisor knows better."""
        wanted = {"conversation": conversation, "run_id": run_id}
        wanted = {column: value for column, value in wanted.items() if value is not None}
        where = "".join(f" AND {column} = ?" for column in wanted)
        rows = self._rows(
            f"SELECT conversation, task, result FROM runs WHERE 1{where} "
            "ORDER BY number DESC LIMIT ?",
            *(*wanted.values(), limit or ALL),
        )
        return tuple(_run_info(*row) for row in reversed(rows))

    def unfinished(self, conversation: str | None) -> tuple[RunInfo, ...]:
        """Without sub-agents' runs, which only their parents pick up."""
        rows = self._rows(
            """SELECT conversation, task, NULL FROM progress
            CROSS JOIN runs USING (conversation, run_id)
            CROSS JOIN conversations ON id = conversation
            WHERE (?1 IS NULL OR conversation = ?1) AND parent IS NULL ORDER BY number""",
            conversation,
        )
        return tuple(_run_info(*row) for row in rows)

    def conversations(self, unchanged_since: float) -> tuple[ConversationInfo, ...]:
        rows = self._rows(
            """SELECT id, messages, (SELECT count(*) FROM progress WHERE conversation = id), updated
            FROM conversations WHERE updated <= ? ORDER BY updated, id""",
            unchanged_since,
        )
        return tuple(ConversationInfo(*row) for row in rows)

    def approvals(self, now: float) -> tuple[ApprovalNeeded, ...]:
        rows = self._rows("SELECT call FROM calls WHERE json_extract(call, '$.stage') = 'asking'")
        calls = [decode(call, type=Call) for (call,) in rows]
        asked = [call.approval for call in calls if call.approval and call.allowed is None]
        return tuple(sorted((a for a in asked if a.deadline > now), key=lambda a: a.deadline))

    def asked_in(self, approval_id: str) -> str | None:
        """The conversation that asked for an approval."""
        rows = self._rows("SELECT conversation FROM approvals WHERE id = ?", approval_id)
        return rows[0][0] if rows else None

    def orphans(self) -> list[str]:
        """The conversations of unfinished sub-agents that no call waits for."""
        rows = self._rows(
            """SELECT DISTINCT id FROM progress CROSS JOIN conversations ON id = conversation
            WHERE parent IS NOT NULL AND id NOT IN (
                SELECT json_extract(call, '$.child.conversation') FROM calls
                WHERE calls.conversation = parent AND json_extract(call, '$.child') IS NOT NULL)"""
        )
        return [name for (name,) in rows]

    def family(self, conversation: str) -> list[str]:
        """A conversation and those of its sub-agents."""
        rows = self._rows(
            """WITH RECURSIVE family(name) AS (VALUES (?) UNION
            SELECT id FROM conversations JOIN family ON parent = name) SELECT name FROM family""",
            conversation,
        )
        return [name for (name,) in rows]


def _run_info(conversation: str, stored_task: str, stored_result: str | None) -> RunInfo:
    task = decode(stored_task, type=Task)
    result = decode(stored_result, type=AgentResult) if stored_result else None
    return RunInfo(
        conversation,
        task.run_id,
        "finished" if result else "suspended",
        task.text,
        task.context,
        result,
    )
