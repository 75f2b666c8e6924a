"""The questions that a store answers."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from msgspec.json import decode
from msgspec.structs import astuple, replace

from loopl_actors.protocol import queries
from loopl_actors.protocol.answers import ConversationInfo, RunInfo
from loopl_actors.protocol.content import Message
from loopl_actors.protocol.errors import StoreError
from loopl_actors.protocol.events import ApprovalNeeded
from loopl_actors.protocol.records import (
    Call,
    Progress,
    QueuedRun,
    RunSpec,
    SaveWindowState,
    Snapshot,
)
from loopl_actors.protocol.result import AgentResult
from loopl_actors.storage.interface import StoreLockedError
from loopl_actors.storage.sqlite.format import open_reader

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
        kind = StoreLockedError if remedy is remedies["SQLITE_BUSY"] else StoreError
        raise kind(f"the store {path or 'in memory'} failed ({error}); {remedy}") from error


class Reader:
    """For one thread at a time. It reads every format, since it cannot migrate a store."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path) -> Iterator[Self]:
        """One consistent view of a store, whether or not it is being written."""
        with store_errors(path), open_reader(path.expanduser().resolve()) as db:
            db.execute("BEGIN")
            yield cls(db)

    def read(self, query: queries.Query[queries.Reply]) -> queries.Reply:
        answers: dict[type, Any] = {
            queries.Load: lambda name, run_id, whole: (
                self.snapshot(name) if whole else None,
                None if run_id is None else self.result(name, run_id),
            ),
            queries.ReadHistory: lambda name, start, end, run_id: self.history(
                name, start, ALL if end is None else end, run_id
            ),
            queries.ReadWindow: self.window,
            queries.FindRuns: self.runs,
            queries.FindUnfinished: self.unfinished,
            queries.FindOrphans: lambda: tuple(self.orphans()),
            queries.FindConversations: self.conversations,
            queries.FindApprovals: self.approvals,
            queries.LocateApproval: self.asked_in,
            queries.FindErasable: lambda names: tuple(
                name for each in self.erasable(names).values() for name in each
            ),
        }
        reply: queries.Reply = answers[type(query)](*astuple(query))
        return reply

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
        marks = decode(marks, type=SaveWindowState)
        tickets: list[QueuedRun] = []
        added: tuple[Message, ...] = ()
        for task, progress, first in self._rows(
            """SELECT task, progress, first_message FROM progress
            CROSS JOIN runs USING (conversation, run_id) WHERE conversation = ? ORDER BY number""",
            conversation,
        ):
            tickets.append(QueuedRun(decode(task, type=RunSpec), decode(progress, type=Progress)))
            if tickets[-1].progress.started:
                added = self.history(conversation, first, run_id=tickets[-1].spec.run_id)
        rows = self._rows("SELECT position, call FROM calls WHERE conversation = ?", conversation)
        calls = {position: decode(call, type=Call) for position, call in rows}
        window = self.window(conversation)
        return Snapshot(
            revision, window, marks.pinned, marks.estimate, tuple(tickets), calls, added
        )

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
        """Of one family or of all. Sub-agents' runs are left out, as their parents pick them up."""
        names = self.lineage(conversation) if conversation else []
        where = f"AND conversation IN ({', '.join('?' * len(names))})" if conversation else ""
        rows = self._rows(
            f"""SELECT conversation, task, NULL FROM progress
            CROSS JOIN runs USING (conversation, run_id)
            WHERE json_extract(task, '$.lineage') IS NULL {where} ORDER BY number""",
            *names,
        )
        return tuple(_run_info(*row) for row in rows)

    def conversations(self, unchanged_since: float) -> tuple[ConversationInfo, ...]:
        """A sub-agent's conversation is as old as the newest change in its family."""
        rows = self._rows(
            """WITH RECURSIVE old(name, time) AS (
                SELECT id, updated FROM conversations WHERE updated <= ?
                AND (parent IS NULL OR parent NOT IN (SELECT id FROM conversations))
                UNION SELECT id, time FROM old JOIN conversations ON parent = name)
            SELECT id, messages, (SELECT count(*) FROM progress WHERE conversation = id), time,
            parent FROM old CROSS JOIN conversations ON id = name ORDER BY time, id""",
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

    def lineage(self, conversation: str) -> list[str]:
        """A conversation, its parent if it is a sub-agent's, and so on upward."""
        rows = self._rows(
            """WITH RECURSIVE lineage(name) AS (VALUES (?) UNION SELECT parent FROM lineage
            JOIN conversations ON id = name WHERE parent IS NOT NULL) SELECT name FROM lineage""",
            conversation,
        )
        return [name for (name,) in rows]

    def erasable(self, conversations: Iterable[str]) -> dict[str, list[str]]:
        """Those whose family has no unfinished run, each with itself and then its descendants.

        They come in the order that they were stored, in which deleting them touches fewest pages.
        """
        found, query = {}, "SELECT rowid FROM conversations WHERE id = ?"
        for name in sorted(conversations, key=lambda name: self._rows(query, name)):
            top = self.lineage(name)[-1]
            family = self._descendants(top)
            if not any(family.values()):
                found[name] = list(family if top == name else self._descendants(name))
        return found

    def _descendants(self, conversation: str) -> dict[str, bool]:
        """Whether each has an unfinished run."""
        rows = self._rows(
            """WITH RECURSIVE family(name) AS (VALUES (?) UNION
            SELECT id FROM conversations JOIN family ON parent = name)
            SELECT name, EXISTS (SELECT 1 FROM progress WHERE conversation = name) FROM family""",
            conversation,
        )
        return dict(rows)


def _run_info(conversation: str, stored_task: str, stored_result: str | None) -> RunInfo:
    task = decode(stored_task, type=RunSpec)
    result = decode(stored_result, type=AgentResult) if stored_result else None
    return RunInfo(
        conversation,
        task.run_id,
        "finished" if result else "suspended",
        task.text,
        task.context,
        result,
        task.parent,
    )
