"""The SQL for `protocol.ownership`: which replica has which conversation, and which are alive."""

import math
from collections.abc import Iterable

from msgspec.json import decode, encode

from loopl_actors.protocol import ownership
from loopl_actors.protocol.ownership import NOBODY, Membership
from loopl_actors.protocol.records import RunSpec
from loopl_actors.storage.interface import Connection
from loopl_actors.storage.reads import UNFINISHED, answer
from loopl_actors.storage.schema import APPLICATION_ID

# The first key of the advisory lock that a claim takes on its family.
FAMILY_LOCKS = APPLICATION_ID + 1
# An array of texts, which is given as JSON.
TEXTS = "ARRAY(SELECT json_array_elements_text(?::json))"
# It steps through the index from one owner to the next, and so reads one row for each.
DEAD = """WITH RECURSIVE found AS (
        (SELECT owner, since FROM owners ORDER BY owner LIMIT 1)
        UNION ALL SELECT o.* FROM found, LATERAL (
            SELECT owner, since FROM owners WHERE owner > found.owner ORDER BY owner LIMIT 1) o)
    SELECT owner FROM found WHERE NOT stands(owner, since)"""
LIVE = "SELECT address, takes_over FROM replicas WHERE alive(address)"


@answer.register
def claim(query: ownership.Claim, db: Connection) -> str:
    name, replica, kin = query.conversation, query.replica, query.parent or query.conversation
    # A claim that a crash undoes has done nothing, since the first commit syncs it too.
    db.execute(
        f"""SELECT set_config('synchronous_commit', 'off', true),
        pg_advisory_xact_lock({FAMILY_LOCKS}, hashtext(family_of(?)))""",
        (kin,),
    )
    # Two replicas that both count as dead would take a conversation from each other for ever.
    sql = """SELECT owner, stands(owner, since) OR NOT alive(?) FROM owners
        WHERE (family = (SELECT family_of(?)) OR conversation = ?) AND owner <> ''"""
    owners = db.execute(sql, (replica, kin, name)).fetchall()
    for owner, stands in owners:
        if stands and owner != replica:
            return str(owner)
    if query.only_if_ours and all(owner != replica for owner, _ in owners):
        return NOBODY
    for dead in {owner for owner, _ in owners} - {replica}:
        sql = "UPDATE owners SET owner = '' WHERE family = (SELECT family_of(?)) AND owner = ?"
        db.execute(sql, (kin, dead))
        db.execute("DELETE FROM replicas WHERE address = ?", (dead,))
    sql = """INSERT INTO owners VALUES (?, family_of(?), ?) ON CONFLICT (conversation)
        DO UPDATE SET family = excluded.family, owner = excluded.owner, since = now()"""
    db.execute(sql, (name, kin, replica))
    return replica


@answer.register
def release(query: ownership.Release, db: Connection) -> None:
    change = "UPDATE owners SET owner = ''" if query.hand_over else "DELETE FROM owners"
    if query.conversation is None:
        db.execute(f"{change} WHERE owner = ?", (query.replica,))
        db.execute("DELETE FROM replicas WHERE address = ?", (query.replica,))
    else:
        sql = f"{change} WHERE conversation = ? AND owner = ?"
        db.execute(sql, (query.conversation, query.replica))


@answer.register
def lost(query: ownership.FindLost, db: Connection) -> tuple[str, ...]:
    sql = f"SELECT conversation, owner FROM owners WHERE conversation = ANY ({TEXTS})"
    owners = dict(db.execute(sql, (_array(query.conversations),)).fetchall())
    return tuple(name for name in query.conversations if owners.get(name) != query.replica)


@answer.register
def live_replicas(query: ownership.FindReplicas, db: Connection) -> frozenset[str]:
    rows = db.execute("SELECT address FROM peers WHERE daemon AND alive(address)")
    return frozenset(address for (address,) in rows)


@answer.register
def erased(query: ownership.FindErased, db: Connection) -> tuple[str, ...]:
    sql = """SELECT key FROM json_each_text(?::json) WHERE CASE WHEN value IS NULL
        THEN NOT EXISTS (SELECT FROM conversations WHERE id = key)
        ELSE NOT EXISTS (SELECT FROM runs WHERE conversation = key AND run_id = value) END"""
    return tuple(name for (name,) in db.execute(sql, (encode(query.runs).decode(),)))


@answer.register
def poll(query: ownership.Poll, db: Connection) -> Membership:
    replicas, dead = db.execute(LIVE), db.execute(DEAD)
    sql = "SELECT min(deadline) FROM waits WHERE kind = 'schedule'"
    ((next_tick,),), live = db.execute(sql).fetchall(), dict(replicas.fetchall())
    if rejoined := query.replica not in live:
        db.execute("DELETE FROM replicas WHERE NOT alive(address)")
    if live.get(query.replica) != query.takes_over:
        sql = """INSERT INTO replicas SELECT ?::text, ?::boolean WHERE alive(?)
            ON CONFLICT (address) DO UPDATE SET takes_over = excluded.takes_over"""
        db.execute(sql, (query.replica, query.takes_over, query.replica))
    gone = frozenset(owner for (owner,) in dead) - {query.replica}
    return Membership(live, gone, rejoined, math.inf if next_tick is None else next_tick)


@answer.register
def abandoned(query: ownership.FindAbandoned, db: Connection) -> tuple[str, ...]:
    sql = f"""SELECT conversation FROM owners o WHERE owner = ANY ({TEXTS}) AND conversation > ?
        AND EXISTS (SELECT FROM parked WHERE conversation = o.conversation) = ?::boolean
        ORDER BY conversation LIMIT ?"""
    rows = db.execute(sql, (_array(query.dead), query.after, query.parked, query.limit))
    return tuple(name for (name,) in rows)


@answer.register
def count_dormant(query: ownership.CountDormant, db: Connection) -> int:
    sql = f"""SELECT task FROM {UNFINISHED} AND NOT EXISTS (
        SELECT FROM owners o WHERE o.conversation = p.conversation AND owner NOT IN ({DEAD}))"""
    runs = sum(decode(spec, type=RunSpec).parent is None for (spec,) in db.execute(sql))
    live = dict(db.execute(LIVE).fetchall()) | {query.replica: query.takes_over}
    if any(live.values()):
        return runs
    sql = f"SELECT count(*) FROM schedules WHERE armed_by <> ALL ({TEXTS})"
    return runs + int(db.execute(sql, (_array(live),)).fetchone()[0])


def _array(texts: Iterable[str]) -> str:
    return encode(list(texts)).decode()
