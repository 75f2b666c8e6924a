"""The SQL that answers each query of `protocol.queries`.

`loopl history` cannot migrate what it reads, so what it asks suits every format.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache, partial, singledispatch
from itertools import islice
from typing import Any

from msgspec.json import decode
from msgspec.structs import replace

from loopl_actors.protocol import queries, records
from loopl_actors.protocol.answers import ConversationInfo, RunInfo
from loopl_actors.protocol.commands import RunState
from loopl_actors.protocol.content import Message, StoredMessage
from loopl_actors.protocol.events import RunRef
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.records import Call, Progress, RunSpec, Snapshot
from loopl_actors.protocol.result import AgentResult
from loopl_actors.protocol.times import Cursor
from loopl_actors.storage import images
from loopl_actors.storage.interface import Connection

ALL = 2**62
RUN_COLUMNS = "r.conversation, task, result, number, created, ended"
# CROSS JOIN has SQLite start from `progress`, which has rows for unfinished runs only.
UNFINISHED = """progress p CROSS JOIN runs r
    WHERE r.conversation = p.conversation AND r.run_id = p.run_id"""
# The first row of a recursive query, which PostgreSQL wants in the collation of the later ones.
FIRST_NAME = 'VALUES (? /*postgres ::text COLLATE "C"*/)'


@singledispatch
def answer(query: object, db: Connection) -> Any:
    """The reply to a query, from the function that is registered for its type."""
    raise TypeError(f"{type(query).__name__} is not a query that the store answers")


@answer.register
def barrier(query: queries.Barrier, db: Connection) -> None:
    return None


def _messages(
    columns: str, query: queries.ReadHistory | queries.ReadStoredMessages, db: Connection
) -> Any:
    return db.execute(
        f"""SELECT {columns} FROM messages
        WHERE conversation = ? AND position >= ? AND position < ? ORDER BY position""",
        (query.conversation, query.start, ALL if query.end is None else query.end),
    )


@answer.register
def history(query: queries.ReadHistory, db: Connection) -> tuple[Message, ...]:
    rows = _messages("run_id, message", query, db)
    return tuple(decode(row, type=Message) for run, row in rows if query.run_id in (None, run))


@answer.register
def stored_messages(query: queries.ReadStoredMessages, db: Connection) -> tuple[StoredMessage, ...]:
    rows = _messages("*", query, db)  # Earlier formats have no `time`.
    columns = [column[0] for column in rows.description]
    named = (dict(zip(columns, row, strict=True)) for row in rows)
    return tuple(
        replace(decode(row["message"], type=StoredMessage), time=row.get("time")) for row in named
    )


@answer.register
def window(query: queries.ReadWindow, db: Connection) -> tuple[Message, ...]:
    sql = "SELECT head, tail FROM conversations LEFT JOIN heads ON conversation = id WHERE id = ?"
    head, tail = db.execute(sql, (query.conversation,)).fetchone() or (None, 0)
    since = history(queries.ReadHistory(query.conversation, tail), db)
    return decode(head or "[]", type=tuple[Message, ...]) + since


@answer.register
def tool_state(query: queries.ReadToolState, db: Connection) -> dict[str, Any]:
    sql = "SELECT tool_state FROM tool_states WHERE conversation = ?"
    found = db.execute(sql, (query.conversation,)).fetchone()
    return decode(found[0], type=dict[str, Any]) if found else {}


@answer.register
def stored_images(query: queries.ReadImages, db: Connection) -> tuple[Image, ...]:
    return images.read(db, query.ids)


@answer.register
def load(query: queries.Load, db: Connection) -> tuple[Snapshot | None, AgentResult | None]:
    snapshot = _snapshot(db, query.conversation) if query.with_snapshot else None
    return snapshot, None if query.run_id is None else _result(db, query.conversation, query.run_id)


def _snapshot(db: Connection, name: str) -> Snapshot:
    sql = """SELECT revision, marks, tool_state, p.run FROM conversations
        LEFT JOIN tool_states t ON t.conversation = id LEFT JOIN parked p ON p.conversation = id
        WHERE id = ?"""
    found = db.execute(sql, (name,)).fetchone()
    if not found:
        return Snapshot()
    revision, state = found[0], decode(found[1], type=records.SaveWindowState)
    queue = []
    added: tuple[Message, ...] = ()
    sql = f"SELECT task, progress, first_message FROM {UNFINISHED} AND p.conversation = ?"
    for spec, progress, first in db.execute(f"{sql} ORDER BY number", (name,)).fetchall():
        run = records.QueuedRun(decode(spec, type=RunSpec), decode(progress, type=Progress))
        queue.append(run)
        if run.progress.started:
            added = history(queries.ReadHistory(name, first, run_id=run.spec.run_id), db)
    messages, calls = window(queries.ReadWindow(name), db), _calls(db, name)
    kept = decode(found[2]) if found[2] else {}
    snapshot = Snapshot(
        revision, messages, state.pinned, state.estimate, tuple(queue), calls, added, kept, found[3]
    )
    return replace(snapshot, named_estimates=state.named_estimates)


def _calls(db: Connection, name: str) -> dict[int, Call]:
    sql = "SELECT position, call FROM calls WHERE conversation = ? ORDER BY position"
    return {position: decode(call, type=Call) for position, call in db.execute(sql, (name,))}


def _result(db: Connection, name: str, run_id: str) -> AgentResult | None:
    """A finished run's whole result. That of a steering prompt is that of the run it joined."""
    sql = """SELECT result, first_message, last_message FROM runs
        WHERE conversation = ? AND run_id = ? AND result IS NOT NULL"""
    if not (found := db.execute(sql, (name, run_id)).fetchone()):
        return None
    result = decode(found[0], type=AgentResult)
    if result.run_id != run_id and (joined := _result(db, name, result.run_id)):
        return joined
    messages = history(queries.ReadHistory(name, found[1], found[2], run_id), db)
    return replace(result, messages=messages)


@answer.register
def runs(query: queries.FindRuns, db: Connection) -> tuple[RunInfo, ...]:
    """A page starts at a key of an index, so its cost is its size, and new runs do not shift it."""
    terms: dict[str, tuple[Any, ...]] = {
        "conversation = ?": (query.conversation,),
        "run_id = ?": (query.run_id,),
        "created >= ?": (query.since,),
        "created < ?": (query.until,),
    }
    by_time = query.since is not None or query.until is not None
    if query.before is not None:
        number, created = Cursor.parse(query.before)
        if not by_time:
            terms["number < ?"] = (number,)
        elif query.until is None or created < query.until:
            del terms["created < ?"]  # Given two upper bounds, SQLite may start from the higher.
            terms["(created, number) < (?, ?)"] = (created, number)
    if query.state:
        terms["result IS NOT NULL" if query.state == "finished" else "result IS NULL"] = ()
    terms = {term: values for term, values in terms.items() if None not in values}
    order = "created DESC, number DESC" if by_time else "number DESC"
    elsewhere, replica = _owned_elsewhere(query.replica)
    sql = f"SELECT {RUN_COLUMNS}, {elsewhere} FROM runs r WHERE {' AND '.join(['TRUE', *terms])}"
    with db.scan(f"{sql} ORDER BY {order}", sum(terms.values(), replica)) as rows:
        is_live = query.state in ("queued", "running")
        busy = {run.conversation for run in query.live}
        marked = ((row, owned or row[0] in query.parked) for *row, owned in rows)
        found = (
            _if_parked(db, _run_info(row, query.live)) if parked else _run_info(row, query.live)
            for row, parked in marked
            if parked or row[0] in busy or not is_live
        )
        matching = (run for run in found if query.state in (None, run.state))
        return tuple(islice(matching, min(query.limit or ALL, ALL)))[::-1]


def _owned_elsewhere(replica: str | None) -> tuple[str, tuple[Any, ...]]:
    """The SQL and its values for whether a run is unfinished, and another replica has it."""
    sql = "(result IS NULL AND owned_elsewhere(r.conversation, ?))"
    return (sql, (replica,)) if replica else ("FALSE", ())


def _if_parked(db: Connection, run: RunInfo) -> RunInfo:
    sql = "SELECT progress FROM progress WHERE conversation = ? AND run_id = ?"
    if not (found := db.execute(sql, (run.conversation, run.run_id)).fetchone()):
        return run
    progress = decode(found[0], type=Progress)
    return replace(run, state="running" if progress.started or progress.host else "queued")


@answer.register
def unfinished(query: queries.FindUnfinished, db: Connection) -> tuple[RunInfo, ...]:
    names = lineage(db, query.conversation) if query.conversation else []
    where = f"AND conversation IN ({', '.join('?' * len(names))})" if names else ""
    sql = f"SELECT {RUN_COLUMNS} FROM runs r WHERE result IS NULL AND number > ? {where}"
    after = Cursor.parse(query.after).number if query.after else 0
    elsewhere, replica = _owned_elsewhere(query.replica)
    with db.scan(f"{sql} AND NOT {elsewhere} ORDER BY number", (after, *names, *replica)) as rows:
        found = (run for row in rows if not (run := _run_info(row, {})).parent)
        return tuple(islice(found, query.limit))


@answer.register
def count_unfinished(query: queries.CountUnfinished, db: Connection) -> int:
    specs = (decode(spec, type=RunSpec) for (spec,) in db.execute(f"SELECT task FROM {UNFINISHED}"))
    return sum(spec.parent is None for spec in specs)


def _run_info(row: Sequence[Any], live: Mapping[RunRef, RunState]) -> RunInfo:
    name, stored_spec, stored_result, number, created, ended = row
    spec = decode(stored_spec, type=RunSpec)
    result = decode(stored_result, type=AgentResult) if stored_result else None
    state = "finished" if result else live.get(RunRef(name, spec.run_id), "suspended")
    run = RunInfo(name, spec.run_id, state, spec.text, spec.context, result, spec.parent)
    return replace(run, created=created, ended=ended, cursor=str(Cursor(number, created or 0)))


@answer.register
def orphans(query: queries.FindOrphans, db: Connection) -> tuple[str, ...]:
    sql = """SELECT DISTINCT id, parent FROM progress CROSS JOIN conversations
        WHERE id = conversation AND parent IS NOT NULL ORDER BY id"""
    parents = dict(db.execute(sql).fetchall())
    calls = (call for parent in set(parents.values()) for call in _calls(db, parent).values())
    awaited = {call.child.conversation for call in calls if call.child}
    return tuple(name for name in parents if name not in awaited)


@answer.register
def conversations(query: queries.FindConversations, db: Connection) -> tuple[ConversationInfo, ...]:
    # Whoever erases the idle conversations would otherwise erase their schedules too.
    unscheduled = """AND NOT EXISTS (SELECT 1 FROM waits
        WHERE conversation = conversations.id AND deadline IS NOT NULL AND kind = 'schedule')"""
    sql = f"""WITH RECURSIVE aged(name, changed) AS (
            SELECT id, updated FROM conversations WHERE updated <= ?
            {unscheduled if query.unchanged_since < math.inf else ""}
            AND NOT EXISTS (SELECT 1 FROM conversations p WHERE p.id = conversations.parent)
            UNION SELECT id, changed FROM aged JOIN conversations ON parent = name)
        SELECT id, messages, (SELECT count(*) FROM progress WHERE conversation = id), changed,
        parent FROM aged CROSS JOIN conversations WHERE id = name ORDER BY changed, id"""
    return tuple(ConversationInfo(*row) for row in db.execute(sql, (query.unchanged_since,)))


@answer.register
def locate_wait(query: queries.LocateWait, db: Connection) -> str | None:
    found = db.execute("SELECT conversation FROM waits WHERE id = ?", (query.id,)).fetchone()
    return found[0] if found else None


@answer.register
def waits(query: queries.FindWaits, db: Connection) -> tuple[records.Wait, ...]:
    sql = """SELECT id, conversation, kind, deadline FROM waits
        WHERE deadline IS NOT NULL AND (deadline, id) >= (?, ?) ORDER BY deadline, id LIMIT ?"""
    return tuple(records.Wait(*row) for row in db.execute(sql, (*query.first, query.limit)))


@answer.register
def schedule(query: queries.ReadSchedule, db: Connection) -> records.StoredSchedule | None:
    sql = "SELECT schedule FROM schedules WHERE wait = ?"
    found = db.execute(sql, (records.SCHEDULE_WAIT + query.schedule_id,)).fetchone()
    return decode(found[0], type=records.StoredSchedule) if found else None


@answer.register
def schedules(query: queries.FindSchedules, db: Connection) -> tuple[records.StoredSchedule, ...]:
    where, names = (
        ("AND conversation = ?", [query.conversation]) if query.conversation else ("", [])
    )
    sql = f"""SELECT schedule FROM schedules, waits
        WHERE id = wait AND deadline IS NOT NULL {where} ORDER BY deadline, id"""
    return tuple(decode(row, type=records.StoredSchedule) for (row,) in db.execute(sql, names))


@answer.register
def schedules_ahead(query: queries.FindSchedulesAhead, db: Connection) -> tuple[records.Wait, ...]:
    sql = """SELECT id, conversation, kind, deadline FROM schedules CROSS JOIN waits
        WHERE planned > ? AND id = wait"""
    return tuple(records.Wait(*row) for row in db.execute(sql, (query.now,)))


@answer.register
def count_schedules(query: queries.CountSchedules, db: Connection) -> int:
    sql = "SELECT count(*) FROM schedules WHERE armed_by <> ?"
    return int(db.execute(sql, (query.not_armed_by,)).fetchone()[0])


@answer.register
def erasable(query: queries.FindErasable, db: Connection) -> tuple[str, ...]:
    """They come in the order that they were stored, in which deleting them touches fewest pages."""
    found: dict[str, bool] = {}
    family = cache(partial(_descendants, db))
    is_busy = cache(lambda top: any(family(top).values()))
    sql = "SELECT coalesce(min(number), 0) FROM runs WHERE conversation = ?"
    for name in sorted(query.conversations, key=lambda name: db.execute(sql, (name,)).fetchone()):
        if name not in found and not is_busy(lineage(db, name)[-1]):
            found |= family(name)
    return tuple(found)


def lineage(db: Connection, name: str) -> list[str]:
    """A conversation, its parent if it is a sub-agent's, and so on upward."""
    sql = f"""WITH RECURSIVE lineage(name) AS ({FIRST_NAME} UNION SELECT parent FROM lineage
        JOIN conversations ON id = name WHERE parent IS NOT NULL) SELECT name FROM lineage"""
    return [each for (each,) in db.execute(sql, (name,))]


def _descendants(db: Connection, name: str) -> dict[str, bool]:
    """A conversation and then those below it, each with whether it has an unfinished run."""
    sql = f"""WITH RECURSIVE family(name) AS ({FIRST_NAME} UNION
        SELECT id FROM conversations JOIN family ON parent = name)
        SELECT name, EXISTS (SELECT 1 FROM progress WHERE conversation = name) FROM family"""
    return dict(db.execute(sql, (name,)).fetchall())
