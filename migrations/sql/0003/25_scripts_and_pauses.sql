ALTER TABLE fanout.task
    -- A script made it with `run`, and nobody has asked for the workers to take it.
    ADD script_only boolean NOT NULL DEFAULT false,
    ADD has_on_pause boolean NOT NULL DEFAULT false,
    -- How often it has paused by itself while its job had an on_pause.
    ADD pauses integer NOT NULL DEFAULT 0;
ALTER TABLE fanout.job ADD has_on_pause boolean NOT NULL DEFAULT false;
