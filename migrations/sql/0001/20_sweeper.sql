-- The last sweep that ran to its end. There is no row before the first.
CREATE TABLE fanout.sweep (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    finished_at timestamptz NOT NULL,
    report json NOT NULL
);

-- A task that retention has deleted, and that still has items below position `remaining`.
CREATE TABLE fanout.discarded (
    task_id bigint PRIMARY KEY,
    remaining integer NOT NULL
);

-- The latest moment at which the task was seen to have a good reason to wait, so that a short gap between two workers
-- does not end a long wait.
ALTER TABLE fanout.task ADD COLUMN waited_at timestamptz NOT NULL DEFAULT '-infinity';

CREATE INDEX task_by_closing ON fanout.task (closed_at) WHERE closed_at IS NOT NULL;
