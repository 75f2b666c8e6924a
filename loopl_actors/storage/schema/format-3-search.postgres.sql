-- The same rows and columns as SQLite's full-text table has, so that the same SQL writes both.
CREATE TABLE passage_terms (
    rowid BIGINT PRIMARY KEY,
    terms TEXT COLLATE "C" NOT NULL
);
-- Every search would have to read through the pending entries that `fastupdate` keeps.
CREATE INDEX passages_by_term ON passage_terms USING gin (string_to_array(terms, ' '))
    WITH (fastupdate = off);
