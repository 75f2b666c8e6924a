-- `last_batch` is the id of the commit that made a conversation's revision.
ALTER TABLE conversations ADD COLUMN last_batch TEXT;
ALTER TABLE messages ADD COLUMN digest INTEGER;

-- A sub-agent's changes count as its ancestors' too.
UPDATE conversations AS top SET updated = (
    WITH RECURSIVE family(name, changed) AS (VALUES (top.id, top.updated)
        UNION SELECT id, updated FROM conversations JOIN family ON parent = name)
    SELECT max(changed) FROM family
);

CREATE INDEX conversations_by_age ON conversations (updated);
CREATE INDEX messages_by_digest ON messages (conversation, digest);
CREATE INDEX runs_in_order ON runs (conversation, number);
CREATE INDEX runs_by_id ON runs (run_id);
