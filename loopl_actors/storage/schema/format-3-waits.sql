-- Whatever a conversation waits for. A row with no deadline is kept only so that its id leads to
-- the conversation, which tells an id that has expired from one that is unknown.
CREATE TABLE waits (
    id TEXT PRIMARY KEY,
    conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
    kind TEXT NOT NULL,
    deadline DOUBLE PRECISION
);
CREATE INDEX waits_by_conversation ON waits (conversation, deadline);
CREATE INDEX waits_by_deadline ON waits (deadline, id) WHERE deadline IS NOT NULL;

INSERT INTO waits (id, conversation, kind) SELECT id, conversation, 'approval' FROM approvals;
DROP TABLE approvals;

-- What a conversation's snapshot lacks, while its run waits outside its supervisor's memory.
CREATE TABLE parked (
    conversation TEXT PRIMARY KEY REFERENCES conversations ON DELETE CASCADE,
    run TEXT NOT NULL
);
