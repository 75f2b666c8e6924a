-- Each decision on an approval, by the approval's id.
CREATE TABLE decisions (
    id TEXT PRIMARY KEY,
    conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
    time DOUBLE PRECISION NOT NULL,
    decision TEXT NOT NULL
);
CREATE INDEX decisions_by_conversation ON decisions (conversation);
