-- Each decision on an approval, by the approval's id.
CREATE TABLE decisions (
    id TEXT PRIMARY KEY,
    conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
    time DOUBLE PRECISION NOT NULL,
    decision TEXT NOT NULL
);
CREATE INDEX decisions_by_conversation ON decisions (conversation);

-- An approval carries the context of its prompt, which is the one that has started.
UPDATE calls SET call = json_set(call, '$.approval.context', json((
    SELECT json_quote(json_extract(task, '$.context')) FROM progress p JOIN runs r
    ON r.conversation = p.conversation AND r.run_id = p.run_id
    WHERE p.conversation = calls.conversation AND json_extract(progress, '$.started')
))) WHERE json_type(call, '$.approval') = 'object';
