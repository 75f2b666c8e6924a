"""The SQL for the calls that wait for a decision or a result, and for the decisions made."""

from collections.abc import Iterator

from msgspec.json import decode, encode

from loopl_actors.protocol import queries
from loopl_actors.protocol.answers import Decision
from loopl_actors.protocol.events import ApprovalNeeded, ResultNeeded
from loopl_actors.protocol.records import Call, Stage
from loopl_actors.storage.interface import Connection
from loopl_actors.storage.reads import FIRST_NAME, answer

FAMILY = f"""conversation IN (WITH RECURSIVE family(name) AS ({FIRST_NAME} UNION
    SELECT id FROM conversations JOIN family ON parent = name) SELECT name FROM family)"""


def _calls_in(db: Connection, stage: Stage, conversation: str | None) -> Iterator[Call]:
    where, values = (FAMILY, [conversation]) if conversation else ("TRUE", [])
    run = "(SELECT max(number) FROM runs WHERE conversation = calls.conversation)"
    rows = db.execute(f"SELECT call FROM calls WHERE {where} ORDER BY {run}, position", values)
    return (call for (row,) in rows if (call := decode(row, type=Call)).stage is stage)


@answer.register
def approvals(query: queries.FindApprovals, db: Connection) -> tuple[ApprovalNeeded, ...]:
    calls = _calls_in(db, Stage.ASKING, None)
    asked = (call.approval for call in calls if call.approval and call.allowed is None)
    return tuple(sorted((a for a in asked if a.deadline > query.now), key=lambda a: a.deadline))


@answer.register
def pending(query: queries.FindPending, db: Connection) -> tuple[ResultNeeded, ...]:
    calls = _calls_in(db, Stage.DEFERRED, query.conversation)
    needed = (call.deferral for call in calls if call.deferral and not call.delivered)
    return tuple(sorted((n for n in needed if n.deadline > query.now), key=lambda n: n.deadline))


@answer.register
def decisions(query: queries.FindDecisions, db: Connection) -> tuple[Decision, ...]:
    terms = {FAMILY: query.conversation, "id = ?": query.approval_id}
    given = {term: value for term, value in terms.items() if value is not None}
    sql = f"SELECT decision FROM decisions WHERE {' AND '.join(['TRUE', *given])} ORDER BY time, id"
    return tuple(decode(row, type=Decision) for (row,) in db.execute(sql, [*given.values()]))


def save_decision(db: Connection, decision: Decision) -> None:
    sql = "INSERT INTO decisions (id, conversation, time, decision) VALUES (?, ?, ?, ?)"
    text = encode(decision).decode()
    db.execute(sql, (decision.approval_id, decision.conversation, decision.time, text))
