-- A row for each indexed passage, by its number. A term is a word's hash under the salt.
CREATE VIRTUAL TABLE passage_terms USING fts5(
    terms, tokenize = 'ascii', detail = none, columnsize = 0
);
