-- A schedule's next tick is the deadline of its wait. `planned` is when that was worked out.
CREATE TABLE schedules (
    wait TEXT PRIMARY KEY REFERENCES waits ON DELETE CASCADE,
    revision INTEGER NOT NULL,
    planned DOUBLE PRECISION NOT NULL,
    armed_by TEXT NOT NULL,
    schedule TEXT NOT NULL
);
