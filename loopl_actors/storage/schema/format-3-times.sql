-- In seconds since the epoch. Rows from earlier formats have none.
ALTER TABLE messages ADD COLUMN time DOUBLE PRECISION;
ALTER TABLE runs ADD COLUMN created DOUBLE PRECISION;
ALTER TABLE runs ADD COLUMN ended DOUBLE PRECISION;

CREATE INDEX runs_by_time ON runs (created, number);
CREATE INDEX runs_of_conversation_by_time ON runs (conversation, created, number);
CREATE INDEX runs_unfinished ON runs (number) WHERE result IS NULL;
CREATE INDEX runs_of_conversation_unfinished ON runs (conversation, number) WHERE result IS NULL;
