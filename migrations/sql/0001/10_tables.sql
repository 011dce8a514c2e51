CREATE TABLE fanout.compatibility (
    revision text PRIMARY KEY,
    oldest_code text NOT NULL
);

CREATE TABLE fanout.task (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    job text NOT NULL,
    queue text NOT NULL,
    key text,
    priority integer NOT NULL,
    -- Users' values are json, not jsonb: that keeps key order, exact numbers and \u0000.
    params json NOT NULL,
    remote boolean NOT NULL,
    -- Keeps idempotency keys apart between databases, whose ids overlap.
    salt uuid NOT NULL DEFAULT gen_random_uuid(),
    max_failed integer,
    max_failed_percent numeric,
    has_finish boolean NOT NULL,

    state text NOT NULL DEFAULT 'pending'
        CHECK (state IN ('pending', 'processing', 'paused', 'cancelling', 'completed', 'failed', 'cancelled')),
    -- The state that a cancelling task will close in.
    ending text CHECK (ending IN ('failed', 'cancelled')),
    -- Item rows exist for positions below `listed`. They count, and `total` is set, once the task is frozen.
    listed integer NOT NULL DEFAULT 0,
    frozen boolean NOT NULL DEFAULT false,
    total integer NOT NULL DEFAULT 0,
    succeeded integer NOT NULL DEFAULT 0,
    failed integer NOT NULL DEFAULT 0,
    cancelled integer NOT NULL DEFAULT 0,
    -- Paused or cancelling, and its waiting messages are not all removed yet.
    clearing boolean NOT NULL DEFAULT false,
    -- Where the next batch of dispatching or clearing starts.
    next_position integer NOT NULL DEFAULT 0,
    last_rank bigint NOT NULL DEFAULT 0,
    -- Closed, and on_finish has not ended yet.
    finishing boolean NOT NULL DEFAULT false,
    error text,
    result json,
    finish_error text,

    last_event bigint NOT NULL DEFAULT 0,
    notified_at timestamptz NOT NULL DEFAULT '-infinity',
    sampled_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    started_at timestamptz,
    progress_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    closed_at timestamptz,

    CONSTRAINT counts_fit CHECK (least(succeeded, failed, cancelled) >= 0 AND succeeded + failed + cancelled <= total),
    CONSTRAINT closed_with_time CHECK ((state IN ('completed', 'failed', 'cancelled')) = (closed_at IS NOT NULL)),
    CONSTRAINT closed_with_all_outcomes CHECK (closed_at IS NULL OR succeeded + failed + cancelled = total),
    CONSTRAINT cancelling_with_ending CHECK ((state = 'cancelling') = (ending IS NOT NULL))
) WITH (fillfactor = 70, autovacuum_vacuum_scale_factor = 0.02);
CREATE UNIQUE INDEX task_key ON fanout.task (job, key) WHERE key IS NOT NULL;
CREATE INDEX task_unfinished ON fanout.task (queue) WHERE closed_at IS NULL OR finishing;
CREATE INDEX task_clearing ON fanout.task (queue) WHERE clearing;

-- A claim does not write here: an item is `processing` while its message has an owner.
-- There is no foreign key to the task and no index on the key, since each would be paid for on every row.
-- Keys are checked for repeats before they are stored.
CREATE TABLE fanout.item (
    task_id bigint NOT NULL,
    position integer NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    retries integer NOT NULL DEFAULT 0,
    deferrals integer NOT NULL DEFAULT 0,
    -- Lets a reader size a page without fetching the results.
    result_bytes integer NOT NULL DEFAULT 0,
    -- The end of its backoff, kept here because a pause removes its message.
    due_at timestamptz,
    state text NOT NULL DEFAULT 'pending' CHECK (state IN ('pending', 'succeeded', 'failed', 'cancelled')),
    key text NOT NULL,
    data json NOT NULL,
    result json,
    error text,
    PRIMARY KEY (task_id, position),
    CONSTRAINT failed_with_error CHECK (state <> 'failed' OR error IS NOT NULL)
-- Every row is updated once. With room on its page and no index on `state`, a success touches no index.
) WITH (fillfactor = 45, autovacuum_vacuum_scale_factor = 0.05);
CREATE INDEX item_error ON fanout.item (task_id, position) WHERE error IS NOT NULL;

CREATE TABLE fanout.step (
    task_id bigint NOT NULL,
    position integer NOT NULL,
    name text NOT NULL,
    value json NOT NULL,
    PRIMARY KEY (task_id, position, name)
);

CREATE TABLE fanout.event (
    task_id bigint NOT NULL,
    number bigint NOT NULL,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    kind text NOT NULL CHECK (kind IN ('log', 'progress', 'state')),
    data json NOT NULL,
    PRIMARY KEY (task_id, number)
);

CREATE TYPE fanout.state AS ENUM ('queued', 'consumed', 'rejected', 'done');
CREATE SEQUENCE fanout.claim_token CACHE 1000;

CREATE TABLE fanout.queue (
    -- dramatiq-pg's columns. `mtime` is when the message became ready, or ended.
    message_id uuid PRIMARY KEY,
    queue_name text NOT NULL DEFAULT 'default',
    state fanout.state NOT NULL DEFAULT 'queued',
    mtime timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- Null for a task's messages, which are only the two ids below.
    message json,
    result json,
    result_ttl timestamptz,

    actor_name text NOT NULL,
    task_id bigint,
    -- An item's position, or -1 for the task's manager and -2 for its on_finish.
    position integer,
    priority integer NOT NULL DEFAULT 0,
    rank bigint NOT NULL DEFAULT 0,
    due_at timestamptz,
    attempt integer NOT NULL DEFAULT 1,
    deferrals integer NOT NULL DEFAULT 0,

    owner bigint,
    token bigint,
    -- Moves up when its run is granted a limit.
    claimed_at timestamptz,
    deaths smallint NOT NULL DEFAULT 0,
    -- One of its deaths took the whole worker.
    lapsed boolean NOT NULL DEFAULT false,
    -- Claimed to run alone, and waiting for its neighbours to end.
    reserved boolean NOT NULL DEFAULT false,

    CONSTRAINT consumed_with_token CHECK ((state = 'consumed') = (owner IS NOT NULL) AND (owner IS NULL) = (token IS NULL))
-- Truncating takes an exclusive lock, and the table will fill again anyway.
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, autovacuum_vacuum_cost_delay = 0,
        vacuum_truncate = false);
-- The actor is in the key so that a backlog of a job that this worker lacks is never scanned.
CREATE INDEX queue_ready ON fanout.queue (queue_name, actor_name, priority DESC, rank)
    WHERE state = 'queued' AND due_at IS NULL;
CREATE INDEX queue_delayed ON fanout.queue (queue_name, due_at) WHERE due_at IS NOT NULL;
-- Dead entries are only dropped one by one if they are not merged.
CREATE INDEX queue_owned ON fanout.queue (queue_name) WITH (deduplicate_items = off) WHERE owner IS NOT NULL;
CREATE INDEX queue_suspects ON fanout.queue (owner) WHERE deaths >= 2;

-- The highest rank claimed so far. New work ranks from it, so tasks take turns.
CREATE TABLE fanout.clock (
    queue text NOT NULL,
    priority integer NOT NULL,
    rank bigint NOT NULL,
    moved_at timestamptz NOT NULL,
    PRIMARY KEY (queue, priority)
) WITH (fillfactor = 20);

CREATE TABLE fanout.job (
    name text PRIMARY KEY,
    queue text NOT NULL,
    has_items boolean NOT NULL,
    has_finish boolean NOT NULL
);

CREATE TABLE fanout.worker (
    id bigint PRIMARY KEY,
    host text NOT NULL,
    pid integer NOT NULL,
    queues text[] NOT NULL,
    -- Each actor that it knows, with its timeout in seconds (null for none).
    actors jsonb NOT NULL,
    processes integer NOT NULL,
    threads integer NOT NULL,
    draining boolean NOT NULL DEFAULT false,
    lease interval NOT NULL,
    started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    expires_at timestamptz NOT NULL
) WITH (fillfactor = 50);

-- `epoch` and `trades` only rise, so a request that a broken connection delivers late does nothing.
CREATE TABLE fanout.process (
    id bigint PRIMARY KEY,
    worker_id bigint NOT NULL REFERENCES fanout.worker ON DELETE CASCADE,
    epoch bigint NOT NULL,
    trades bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 50);
CREATE INDEX process_worker ON fanout.process (worker_id);

-- In the next two tables, null means "not set" and infinity means "no bound". A period is in seconds.
CREATE TABLE fanout.declaration (
    worker_id bigint NOT NULL REFERENCES fanout.worker ON DELETE CASCADE,
    kind text NOT NULL,
    name text NOT NULL,
    -- From the deployment's settings, not the code.
    deployed boolean NOT NULL,
    concurrency float8,
    rate float8,
    period float8,
    PRIMARY KEY (worker_id, kind, name, deployed)
);

CREATE TABLE fanout.allowance (
    kind text NOT NULL CHECK (kind IN ('queue', 'limit')),
    name text NOT NULL,
    declared_concurrency float8 NOT NULL,
    declared_rate float8 NOT NULL,
    declared_period float8 NOT NULL,
    operator_concurrency float8,
    operator_rate float8,
    operator_period float8,
    concurrency float8 GENERATED ALWAYS AS (coalesce(operator_concurrency, declared_concurrency)) STORED,
    rate float8 GENERATED ALWAYS AS (coalesce(operator_rate, declared_rate)) STORED,
    period float8 GENERATED ALWAYS AS (coalesce(operator_period, declared_period)) STORED,
    PRIMARY KEY (kind, name)
);

-- A handler that holds a limit or waits for it. The row counts only while its claim stands.
CREATE TABLE fanout.slot (
    limit_name text NOT NULL,
    owner bigint NOT NULL,
    ticket bigint NOT NULL,
    message_id uuid NOT NULL,
    token bigint NOT NULL,
    cost numeric NOT NULL,
    held boolean NOT NULL DEFAULT false,
    since timestamptz NOT NULL,
    seen_at timestamptz NOT NULL,
    PRIMARY KEY (limit_name, owner, ticket)
) WITH (fillfactor = 50, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);

-- A limit's latest grant, and the cost of all its grants so far.
CREATE TABLE fanout.pace (
    limit_name text PRIMARY KEY,
    granted_at timestamptz NOT NULL DEFAULT '-infinity',
    last_cost numeric NOT NULL DEFAULT 0,
    spent numeric NOT NULL DEFAULT 0,
    shut_until timestamptz NOT NULL DEFAULT '-infinity'
) WITH (fillfactor = 20);

-- The grants of a limit's last period, each with the cost of all the grants before it.
CREATE TABLE fanout.spend (
    limit_name text NOT NULL,
    spent_before numeric NOT NULL,
    at timestamptz NOT NULL,
    PRIMARY KEY (limit_name, spent_before)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);

-- Totals that outlive the workers that raised them.
CREATE TABLE fanout.counter (
    name text PRIMARY KEY,
    value bigint NOT NULL
);
