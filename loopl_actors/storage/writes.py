"""The SQL that commits a batch, and that of each write in `protocol.records`."""

import math
import zlib
from collections.abc import Sequence
from typing import Any, assert_never

from msgspec.json import decode, encode
from msgspec.structs import replace

from loopl_actors.protocol import records
from loopl_actors.protocol.answers import Decision
from loopl_actors.protocol.content import Block, Message, ToolResult, ToolUse
from loopl_actors.protocol.errors import ConflictError
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.output import json_in
from loopl_actors.storage import images
from loopl_actors.storage.interface import CommitResult, Connection
from loopl_actors.storage.reads import lineage
from loopl_actors.storage.search.updates import save_result
from loopl_actors.storage.waiting import save_decision

# The lock makes a replica that takes the conversation wait for this commit, and so load it.
IF_OWNER = " AND (SELECT owner FROM owners WHERE conversation = id FOR SHARE) = ?"


def apply(db: Connection, batch: records.Batch) -> CommitResult:
    """Within a transaction, make a batch's writes if it follows its conversation's last commit."""
    name, fence = batch.conversation, _fence(db, batch)
    sql = "SELECT last_batch, parent FROM conversations WHERE id = ?"
    last_batch, parent = db.execute(sql, (name,)).fetchone() or (None, None)
    if not fence.rowcount:
        db.execute("DELETE FROM conversations WHERE id = ? AND revision = 0", (name,))
        return "duplicate" if last_batch == batch.id else "conflict"
    for ancestor in lineage(db, parent) if parent else ():
        sql = "UPDATE conversations SET updated = ? WHERE id = ? AND updated < ?"
        db.execute(sql, (batch.time, ancestor, batch.time))
    _write_all(db, batch)
    return "applied"


def apply_or_abort(db: Connection, batch: records.Batch) -> CommitResult:
    """As `apply`, but PostgreSQL itself checks the fence, which saves waiting for its answer.

    If the batch does not follow, the transaction fails, and `apply` can then tell why.
    """
    checked = """WITH fence AS ({} RETURNING parent, updated)
        SELECT after_fence(count(*), min(parent), min(updated)) FROM fence"""
    _fence(db, batch, checked)
    _write_all(db, batch)
    return "applied"


def _fence(db: Connection, batch: records.Batch, template: str = "{}") -> Any:
    """One statement checks the revision and raises it, so of two writers only one can.

    It also makes the batch's usual changes to the conversation's row, which is so written once.
    """
    name, added, marks = batch.conversation, 0, None
    for write in batch.writes:
        added += isinstance(write, records.AddMessage)
        marks = write if isinstance(write, records.SaveWindowState) else marks
    if batch.revision == 1:
        db.execute("INSERT INTO conversations (id) VALUES (?) ON CONFLICT DO NOTHING", (name,))
    sql = """UPDATE conversations SET revision = revision + 1, updated = ?, last_batch = ?,
        messages = messages + ?, marks = coalesce(?, marks) WHERE id = ? AND revision = ?"""
    values = [batch.time, batch.id, added, marks and _json(marks), name, batch.revision - 1]
    if batch.owner:
        sql, values = sql + IF_OWNER, [*values, batch.owner]
    return db.execute(template.format(sql), values)


def _write_all(db: Connection, batch: records.Batch) -> None:
    name = batch.conversation
    ahead = sum(isinstance(write, records.AddMessage) for write in batch.writes)
    for write in _without_superseded(batch.writes):
        _write(db, name, write, ahead)
        ahead -= isinstance(write, records.AddMessage)
    if batch.release:
        db.execute("DELETE FROM owners WHERE conversation = ?", (name,))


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
            needed = True
            later.add(type(write))
        if needed:
            kept.append(write)
    return kept[::-1]


def _write(db: Connection, name: str, write: records.Write, ahead: int = 0) -> None:
    """The fence has counted the batch's messages, of which `ahead` are still to be added."""
    match write:
        case records.SaveWindowState():
            pass  # The fence has saved it.
        case records.SaveProgress(run_id, progress):
            sql = """INSERT INTO progress (conversation, run_id, progress) VALUES (?, ?, ?)
                ON CONFLICT (conversation, run_id) DO UPDATE SET progress = excluded.progress"""
            db.execute(sql, (name, run_id, _json(progress)))
        case records.AddMessage(run_id, message):
            _append(db, name, run_id, message, ahead)
            if message.role == "user":  # Only their results can follow a reply's calls.
                db.execute("DELETE FROM calls WHERE conversation = ?", (name,))
        case records.SaveCall(index, call):
            sql = """INSERT INTO calls (conversation, position, call) VALUES (?, ?, ?)
                ON CONFLICT (conversation, position) DO UPDATE SET call = excluded.call"""
            db.execute(sql, (name, index, _json(call)))
            if call.approval:
                _write(db, name, records.Wait(call.approval.approval_id, name, "approval"))
        case records.AddRun(spec):
            sql = """INSERT INTO runs (conversation, run_id, task, first_message, created)
                SELECT id, ?, ?, messages - ?, updated FROM conversations WHERE id = ?"""
            db.execute(sql, (spec.run_id, _json(spec), ahead, name))
            _write(db, name, records.SaveProgress(spec.run_id, records.Progress()))
            if spec.parent:
                sql = "UPDATE conversations SET parent = ? WHERE id = ?"
                db.execute(sql, (spec.parent.conversation, name))
        case records.SaveSpec(spec):
            sql = "UPDATE runs SET task = ? WHERE conversation = ? AND run_id = ?"
            db.execute(sql, (_json(spec), name, spec.run_id))
        case records.EndRun(run_id, result):
            # The messages are in their own table, and an output is what the text says.
            output = None if result.output is None else decode(json_in(result.text))
            sql = """UPDATE runs SET result = ?, (last_message, ended) =
                (SELECT messages - ?, updated FROM conversations WHERE id = conversation)
                WHERE conversation = ? AND run_id = ?"""
            stored = _json(replace(result, messages=(), output=output))
            db.execute(sql, (stored, ahead, name, run_id))
            db.execute("DELETE FROM progress WHERE conversation = ? AND run_id = ?", (name, run_id))
        case records.KeepMessages(messages):
            for message in [each for each in messages if not _in_history(db, name, each)]:
                _append(db, name, None, message, ahead)
                db.execute("UPDATE conversations SET messages = messages + 1 WHERE id = ?", (name,))
        case records.KeepImages():
            images.keep(db, name, write)
        case records.SetWindow(messages):
            sql = """INSERT INTO heads (conversation, head) VALUES (?, ?)
                ON CONFLICT (conversation) DO UPDATE SET head = excluded.head"""
            db.execute(sql, (name, _json(messages)))
            db.execute("UPDATE conversations SET tail = messages - ? WHERE id = ?", (ahead, name))
        case records.Wait(wait_id, _, kind, deadline):
            sql = """INSERT INTO waits (id, conversation, kind, deadline) VALUES (?, ?, ?, ?)
                ON CONFLICT (id) DO UPDATE
                SET conversation = excluded.conversation, deadline = excluded.deadline"""
            db.execute(sql, (wait_id, name, kind, None if deadline == math.inf else deadline))
        case records.SaveToolState(state):
            sql = """INSERT INTO tool_states (conversation, tool_state) VALUES (?, ?)
                ON CONFLICT (conversation) DO UPDATE SET tool_state = excluded.tool_state"""
            db.execute(sql, (name, _json(state)))
        case records.SaveResult():
            save_result(db, name, write)
        case Decision():
            save_decision(db, write)
        case records.SetParked(run):
            its = "WHERE conversation = ? AND deadline IS NOT NULL AND kind IN"
            db.execute(f"DELETE FROM waits {its} ('sub-agent', 'time limit')", (name,))
            db.execute(f"UPDATE waits SET deadline = NULL {its} ('approval', 'result')", (name,))
            db.execute("DELETE FROM parked WHERE conversation = ?", (name,))
            if run is not None:
                db.execute("INSERT INTO parked (conversation, run) VALUES (?, ?)", (name, run))
        case records.StoredSchedule():
            _save_schedule(db, name, write)
        case _:
            assert_never(write)


def _save_schedule(db: Connection, name: str, schedule: records.StoredSchedule) -> None:
    wait, target = records.SCHEDULE_WAIT + schedule.schedule_id, schedule.conversation
    sql = "SELECT 1 FROM conversations WHERE id = ? /*postgres FOR KEY SHARE*/"
    target_is_erased = target != name and not db.execute(sql, (target,)).fetchone()
    if schedule.due == math.inf or target_is_erased:
        db.execute("DELETE FROM waits WHERE id = ? AND conversation = ?", (wait, name))
        return
    sql = """INSERT INTO waits (id, conversation, kind) VALUES (?, ?, 'schedule')
        ON CONFLICT DO NOTHING"""
    if schedule.revision == 1 and not db.execute(sql, (wait, target)).rowcount:
        return
    _write(db, target, records.Wait(wait, target, "schedule", schedule.due))
    sql = """INSERT INTO schedules (wait, revision, planned, armed_by, schedule)
        VALUES (?, ?, ?, ?, ?) ON CONFLICT (wait) DO UPDATE SET revision = excluded.revision,
        planned = excluded.planned, armed_by = excluded.armed_by, schedule = excluded.schedule
        WHERE schedules.revision = excluded.revision - 1"""
    row = wait, schedule.revision, schedule.planned, schedule.armed_by, _json(schedule)
    if not db.execute(sql, row).rowcount:
        raise ConflictError(
            "another supervisor changed the schedule at the same time; send it again"
        )


def _append(db: Connection, name: str, run_id: str | None, message: Message, ahead: int) -> None:
    sql = """INSERT INTO messages (conversation, position, run_id, message, digest, time)
        SELECT id, messages - ?, ?, ?, ?, updated FROM conversations WHERE id = ?"""
    db.execute(sql, (ahead, run_id, _json(message), digest(message), name))


def _in_history(db: Connection, name: str, message: Message) -> bool:
    sql = "SELECT message FROM messages WHERE conversation = ? AND digest = ?"
    with db.scan(sql, (name, digest(message))) as rows:
        return any(decode(row, type=Message) == message for (row,) in rows)


def digest(message: Message) -> int:
    """A number to find a message by. It is stored, so it must never change."""
    return zlib.crc32(encode(list(map(_gist, message.content))))


def _gist(block: Block) -> object:
    if isinstance(block, ToolUse):
        return block.id, block.input
    if isinstance(block, Image):
        return block.id
    return block.content if isinstance(block, ToolResult) else block.text


def _json(value: object) -> str:
    return encode(value).decode()
