"""The channel in PostgreSQL: rows for letters, `NOTIFY` to wake, and a lock for being alive.

Letters go to a session, which lasts as long as one connection. So when a process reconnects, both
it and the others know that letters may be lost, and none of its old ones reaches it late.
"""

import contextlib
import math
import selectors
import time
from collections import defaultdict

from loopl_actors.log import log
from loopl_actors.protocol.content import new_id
from loopl_actors.protocol.errors import NoDaemonError, StoreError, describe
from loopl_actors.storage import channel
from loopl_actors.storage.channel import Address, Channel, Daemons, Letter, Lost
from loopl_actors.storage.interface import Connection, UnreachableError
from loopl_actors.storage.postgres.database import Database
from loopl_actors.storage.schema import APPLICATION_ID

RETRY_S = 0.25
# How long `find_daemons` waits for the database to come back, and then for a daemon to.
OUTAGE_S, GRACE_S = 60.0, 3.0
# The key of an advisory lock, which daemons share and a private supervisor has to itself.
SUPERVISING = f"{APPLICATION_ID}, 3"
# Who has that lock, as told to a daemon and to a private supervisor.
PRIVATE_AGENT = (
    "loopl chat, loopl run or another private agent; start the daemon once that has ended"
)
OTHER_AGENT = (
    "another agent; reach a daemon with loopl send or Agent.connect, or wait for a chat to end"
)

JOIN = """INSERT INTO peers VALUES (%(address)s, %(session)s, %(daemon)s)
    ON CONFLICT (address) DO UPDATE SET session = excluded.session"""
LEAVE = """WITH unread AS (DELETE FROM letters WHERE recipient = %(session)s)
    DELETE FROM peers WHERE session = %(session)s"""
ANNOUNCE = "SELECT pg_notify('loopl_' || session, 'peers') FROM peers"
SEND = """WITH sent AS (
        INSERT INTO letters (recipient, sender, sender_session, bodies)
        VALUES (%(recipient)s, %(address)s, %(session)s, %(bodies)b))
    SELECT pg_notify('loopl_' || %(recipient)s, '')"""
TAKE = """DELETE FROM letters WHERE recipient = %(session)s
    RETURNING id, sender, sender_session, bodies, EXISTS (
        SELECT FROM peers WHERE address = sender AND session = sender_session AND alive(address))"""
# Lists the live peers, and deletes the others with their letters. It waits for nobody's locks.
LOOK = """WITH live AS MATERIALIZED (
        SELECT * FROM peers WHERE (address = %(address)s OR alive(address)) AND session NOT IN (
            SELECT recipient FROM letters WHERE sent < now() - make_interval(secs => %(lag)s))
    ), dead AS (
        DELETE FROM peers WHERE address IN (
            SELECT address FROM peers WHERE address NOT IN (SELECT address FROM live)
            FOR UPDATE SKIP LOCKED)
    ), unread AS (
        DELETE FROM letters WHERE (recipient, id) IN (
            SELECT recipient, id FROM letters WHERE recipient NOT IN (SELECT session FROM live)
            FOR UPDATE SKIP LOCKED)
    ) SELECT address, session, daemon FROM live"""


def waiting_letters(db: Connection) -> range:
    """The ids among which are those of all letters that have not been taken or given up."""
    sql = f"""SELECT coalesce(min(id), 0), coalesce(max(id) + 1, 0) FROM letters
        WHERE sent > now() - interval '{channel.MAX_LAG_S + channel.SILENCE_S} s'"""
    ((first, end),) = db.execute(sql).fetchall()
    return range(first, end)


class PostgresChannel(Channel):
    """The end of a daemon, a `private` supervisor or a client.

    It is alive as soon as it is made, or raises `StoreError`.
    """

    def __init__(self, database: Database, daemon: bool, private: bool) -> None:
        super().__init__()
        self._database, self._daemon, self._private = database, daemon, private
        # The session of each peer that is taken to be alive, and of the daemons last posted.
        self._sessions: dict[Address, str] = {}
        self._daemons: dict[Address, str] = {}
        self._next_look = self._expect_daemon_until = -math.inf
        self._join(first=True)

    def close(self) -> None:
        self._db.patience = channel.FLUSH_S
        super().close()

    def _join(self, first: bool = False) -> None:
        self._me = {"address": self.address, "session": new_id(), "daemon": self._daemon}
        # A table that is empty whenever it is analysed would be read whole, dead rows and all.
        self._db = db = self._database.connect(
            idle_session_timeout=f"{channel.SILENCE_S:g}s", enable_seqscan="off"
        )
        with self._database.errors(), contextlib.ExitStack() as undo:
            undo.callback(db.close)
            if db.execute("SELECT to_regclass('peers')").fetchall() == [(None,)]:
                raise NoDaemonError(
                    f"{self._database} has no store that its user may write; check the URL"
                )
            db.execute("SELECT pg_advisory_lock(hashtextextended(%(address)s, 0))", self._me)
            self._has_lock = self._take_lock()
            # One that was only cut off goes on, whoever has started meanwhile.
            if first and not self._has_lock:
                who = OTHER_AGENT if self._private else PRIVATE_AGENT
                raise StoreError(f"{self._database} is in use by {who}")
            db.execute(f"LISTEN loopl_{self._me['session']}".encode())
            if not self._private:
                db.execute(JOIN, self._me)
            if self._daemon:
                db.execute(ANNOUNCE)
            undo.pop_all()

    def _take_lock(self) -> bool:
        """A private supervisor has other tools than the daemons, so they must not share work."""
        if not (self._daemon or self._private):
            return True
        lock = "pg_try_advisory_lock" if self._private else "pg_try_advisory_lock_shared"
        return self._db.execute(f"SELECT {lock}({SUPERVISING})".encode()).fetchone() == (True,)

    def _run(self) -> None:
        while not self._closing:
            try:
                with self._database.errors():
                    self._turn()
            except BaseException as error:  # If this thread ended, all would wait for ever.
                self._rejoin(error)
        with contextlib.suppress(StoreError), self._database.errors():
            self._send_all()
            self._db.execute(LEAVE, self._me)
            self._db.execute("SELECT pg_advisory_unlock_all()")
            if self._daemon:
                self._db.execute(ANNOUNCE)

    def _turn(self) -> None:
        notes = {note.payload for note in self._db.notifies(timeout=0)}
        if self._take_question() or "peers" in notes or time.monotonic() >= self._next_look:
            self._look()
        elif notes:
            self._take()
        elif not self._outgoing:
            self._wait(self._next_look - time.monotonic(), self._db.fileno())
        self._send_all()

    def _wait(self, timeout: float, *descriptors: int) -> None:
        with selectors.PollSelector() as selector:
            for descriptor in (self._wake_reader, *descriptors):
                selector.register(descriptor, selectors.EVENT_READ)
            selector.select(timeout)
        self._clear_wake()

    def _send_all(self) -> None:
        by_recipient: defaultdict[Address, list[bytes]] = defaultdict(list)
        for _ in range(len(self._outgoing)):
            address, body = self._outgoing.popleft()
            by_recipient[address].append(body)
        sessions = {address: self._sessions.get(address) for address in by_recipient}
        if None in sessions.values():
            self._look()
        for address, bodies in by_recipient.items():
            if session := sessions[address] or self._sessions.get(address):
                self._db.execute(SEND, self._me | {"recipient": session, "bodies": bodies})
            else:
                self._post(Lost(address))

    def _take(self) -> set[Address]:
        """Post the letters that have come. Returns their senders, of those that are alive."""
        rows, senders = self._db.execute(TAKE, self._me, binary=True).fetchall(), set()
        for _, sender, session, bodies, alive in sorted(rows):
            if alive:
                self._note_session(sender, session)
                senders.add(sender)
            for body in bodies:
                self._post(Letter(sender, body, orphaned=not alive))
        return senders

    def _look(self) -> None:
        """Find who is alive. What the dead have sent is taken before they are reported lost."""
        now = time.monotonic()
        self._next_look = now + channel.HEARTBEAT_S
        self._has_lock = self._has_lock or self._take_lock()
        rows = self._db.execute(LOOK, self._me | {"lag": channel.MAX_LAG_S}).fetchall()
        if self._private:  # It is no peer, so every letter to it or from it is `Lost`.
            return
        live = {address: session for address, session, _ in rows}
        if self.address not in live:
            raise UnreachableError("this process fell too far behind its letters, and was cut off")
        for address in (self._sessions.keys() | live.keys()) - self._take():
            self._note_session(address, live.get(address))
        daemons = {address: session for address, session, daemon in rows if daemon}
        if daemons:
            self._expect_daemon_until = now + GRACE_S
        if daemons and (self._owed or daemons != self._daemons):
            self._answer(Daemons(tuple(daemons)))
        elif now > self._expect_daemon_until:
            self._report_none(f"no daemon runs the store {self._database}; start one")
        self._daemons = daemons

    def _note_session(self, address: Address, session: str | None) -> None:
        if self._sessions.pop(address, session) != session:
            self._post(Lost(address))
            self._daemons.pop(address, None)
        if session:
            self._sessions[address] = session

    def _rejoin(self, error: BaseException) -> None:
        """Connect again, however long that takes. Letters that are sent meanwhile are lost."""
        log.warning("channel_lost", error=describe(error))
        self._db.close()
        self._sessions, self._daemons, since = {}, {}, time.monotonic()
        self._post(Lost(None))
        while self._db.closed and not self._closing:
            time.sleep(RETRY_S)
            try:
                self._join()
            except BaseException as failure:
                self._take_question()
                if time.monotonic() > since + OUTAGE_S:
                    self._report_none(describe(failure))
            if self._outgoing or not self._db.closed:
                self._outgoing.clear()
                self._post(Lost(None))
        self._next_look, self._expect_daemon_until = -math.inf, time.monotonic() + GRACE_S

    def _release(self) -> None:
        self._db.close()
