ALTER TABLE fanout.task
    -- Of a root: the seconds for which its calls may wait for the provider's batches, and when those end. Both may be infinite.
    ADD economy float8,
    ADD full_price_at timestamptz,
    -- How many of its items had finished, at full price, when it got economy.
    ADD finished_dear bigint NOT NULL DEFAULT 0,
    -- It, or a task below it, has left a request.
    ADD has_requests boolean NOT NULL DEFAULT false;

-- A call that waits for its answer: see functions/requests.sql. Those of one `kind` may share a batch.
CREATE TABLE fanout.request (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    root_id bigint NOT NULL,
    task_id bigint NOT NULL,
    position integer NOT NULL,
    name text NOT NULL,
    kind text NOT NULL,
    order_id bigint,
    -- What it counts for against a batch's limits.
    bytes integer NOT NULL,
    weight integer NOT NULL,
    -- What it is expected to cost, and whether that was `guessed` with no answer to judge by.
    usd numeric,
    tokens numeric,
    guessed boolean NOT NULL,
    -- Under a provider's `cache`, the requests that have the same text here get one answer.
    shared_as text,
    faults integer NOT NULL DEFAULT 0,
    left_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    about jsonb NOT NULL,
    body text NOT NULL,
    -- Its form on the record, if that is not its body.
    shown text,
    UNIQUE (task_id, position, name)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);
CREATE INDEX request_unordered ON fanout.request (root_id, task_id, position) WHERE order_id IS NULL;
CREATE INDEX request_by_order ON fanout.request (order_id, id) WHERE order_id IS NOT NULL;
CREATE INDEX request_shared ON fanout.request (root_id, shared_as, id) WHERE shared_as IS NOT NULL;

-- One of a provider's batches, from the intent to order it until its files are deleted: see functions/orders.sql.
CREATE TABLE fanout.provider_order (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    root_id bigint NOT NULL,
    -- A later task that waits to inherit its answers, and so collects it too.
    heir_id bigint,
    kind text NOT NULL,
    label text NOT NULL DEFAULT replace(gen_random_uuid()::text, '-', ''),
    calls integer NOT NULL,
    bytes bigint NOT NULL,
    amounts jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- The provider may have it from `sent_at` on. `note` is what its protocol needs to find it again.
    sent_at timestamptz,
    note jsonb,
    -- When a search first failed to find it.
    missed_at timestamptz,
    batch text,
    collected boolean NOT NULL DEFAULT false
);
CREATE INDEX order_by_root ON fanout.provider_order (root_id);
CREATE INDEX order_by_heir ON fanout.provider_order (heir_id) WHERE heir_id IS NOT NULL;
