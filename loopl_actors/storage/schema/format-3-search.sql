-- What can be searched: one conversation's history, or one scope's notes. `added` counts the
-- messages or notes that have become passages, and `indexed` is the last passage in the index.
CREATE TABLE collections (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    salt TEXT NOT NULL,
    added INTEGER NOT NULL DEFAULT 0,
    indexed INTEGER NOT NULL DEFAULT 0,
    size INTEGER NOT NULL DEFAULT 0
);

-- Notes and the whole of large results are kept only here. `text` is a JSON string.
CREATE TABLE passages (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    collection INTEGER NOT NULL REFERENCES collections,
    source TEXT NOT NULL,
    start INTEGER NOT NULL,
    label TEXT NOT NULL,
    text TEXT NOT NULL
);
CREATE INDEX passages_in_order ON passages (collection, number);
CREATE INDEX passages_by_source ON passages (collection, source, start);
