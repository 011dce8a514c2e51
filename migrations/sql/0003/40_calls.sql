-- A provider's call is a step that outlives its item's success: see functions/calls.sql.
ALTER TABLE fanout.step
    -- What is on record of it: its provider, model, tokens, cost and so on.
    ADD call jsonb,
    ADD request json,
    -- The names under which `refresh` reaches it: its provider's, and those of the steps around it.
    ADD refreshed_by text[];

ALTER TABLE fanout.task
    -- A script made it with `run`.
    ADD by_run boolean NOT NULL DEFAULT false,
    -- The tasks whose answers its manager has yet to copy, and whether that includes what other tasks have copied.
    ADD inherits bigint[],
    ADD inherits_all boolean NOT NULL DEFAULT false;
CREATE INDEX task_by_run ON fanout.task (job, id) WHERE by_run;

-- What the calls in flight are expected to cost their root. A row counts while its claim stands.
CREATE TABLE fanout.reservation (
    root_id bigint NOT NULL,
    token bigint NOT NULL,
    number integer NOT NULL,
    message_id uuid NOT NULL,
    amounts jsonb NOT NULL,
    PRIMARY KEY (root_id, token, number)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
