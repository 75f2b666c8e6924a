-- Format 1. JSON columns hold the structs of loopl_actors.protocol.

-- The window is `head`, then every message from `tail` on.
CREATE TABLE conversations (
    id TEXT PRIMARY KEY,
    parent TEXT,
    revision INTEGER NOT NULL DEFAULT 0,
    updated REAL NOT NULL DEFAULT 0,
    messages INTEGER NOT NULL DEFAULT 0,
    tail INTEGER NOT NULL DEFAULT 0,
    marks TEXT
);
CREATE INDEX conversations_by_parent ON conversations (parent) WHERE parent IS NOT NULL;

-- Apart from `conversations`, so that a commit does not rewrite it.
CREATE TABLE heads (
    conversation TEXT PRIMARY KEY REFERENCES conversations ON DELETE CASCADE,
    head TEXT NOT NULL
);

CREATE TABLE messages (
    conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
    position INTEGER NOT NULL,
    run_id TEXT,
    message TEXT NOT NULL,
    PRIMARY KEY (conversation, position)
);

-- A run is finished when it has a result, and until then it has a row in `progress`.
CREATE TABLE runs (
    number INTEGER PRIMARY KEY,
    conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
    run_id TEXT NOT NULL,
    first_message INTEGER NOT NULL,
    last_message INTEGER,
    task TEXT NOT NULL,
    result TEXT,
    UNIQUE (conversation, run_id)
);

CREATE TABLE progress (
    conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
    run_id TEXT NOT NULL,
    progress TEXT NOT NULL,
    PRIMARY KEY (conversation, run_id)
);

-- The calls of a conversation's last message, until their results are a message too.
CREATE TABLE calls (
    conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
    position INTEGER NOT NULL,
    call TEXT NOT NULL,
    PRIMARY KEY (conversation, position)
);

-- Every approval that was ever asked for, to tell an expired id from an unknown one.
CREATE TABLE approvals (
    id TEXT PRIMARY KEY,
    conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE
);
CREATE INDEX approvals_by_conversation ON approvals (conversation);
