-- An approval carries the context of its prompt, which is the one that has started. With one path,
-- json_extract would turn true into 1 and round a number. With two, it gives the text "[X,X]".
UPDATE calls SET call = json_set(call, '$.approval.context', json((
    SELECT substr(twice, 2, (length(twice) - 3) / 2) FROM (
        SELECT json_extract(task, '$.context', '$.context') AS twice FROM progress p JOIN runs r
        ON r.conversation = p.conversation AND r.run_id = p.run_id
        WHERE p.conversation = calls.conversation AND json_extract(progress, '$.started')
    )
))) WHERE json_type(call, '$.approval') = 'object';
