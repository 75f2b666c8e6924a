ALTER TABLE conversations ADD COLUMN last_batch TEXT;
ALTER TABLE messages ADD COLUMN digest INTEGER;
UPDATE messages SET digest = digest(message);

-- A sub-agent's changes count as its ancestors' too.
WITH RECURSIVE changes(name, time) AS (
    SELECT parent, updated FROM conversations WHERE parent IS NOT NULL
    UNION SELECT parent, time FROM changes JOIN conversations ON id = name WHERE parent IS NOT NULL
)
UPDATE conversations SET updated = max(updated, latest)
FROM (SELECT name, max(time) AS latest FROM changes GROUP BY name) WHERE name = id;

CREATE INDEX conversations_by_age ON conversations (updated);
CREATE INDEX messages_by_digest ON messages (conversation, digest);
CREATE INDEX runs_in_order ON runs (conversation, number);
CREATE INDEX runs_by_id ON runs (run_id);
