-- Whether a process with this address is alive, which it is while its channel holds this lock.
-- If it is dead, it cannot come back until the transaction that asked has ended. On a channel's
-- own connection, its own address counts as dead.
CREATE FUNCTION alive(address text) RETURNS boolean LANGUAGE sql VOLATILE
RETURN NOT pg_try_advisory_xact_lock_shared(hashtextextended(address, 0));

-- These tables are unlogged: they cost no sync, and reach no log, standby or physical backup.
-- A process keeps its address, and has a new session for each connection of its channel.
CREATE UNLOGGED TABLE peers (
    address text PRIMARY KEY,
    session text NOT NULL,
    daemon boolean NOT NULL
);

-- A row has the letters that one sender had ready for one session.
CREATE UNLOGGED TABLE letters (
    recipient text,
    id bigint GENERATED ALWAYS AS IDENTITY,
    sender text NOT NULL,
    sender_session text NOT NULL,
    sent timestamptz NOT NULL DEFAULT now(),
    bodies bytea[] NOT NULL,
    PRIMARY KEY (recipient, id)
);
