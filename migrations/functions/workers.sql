-- Store, for each queue and limit that a worker declares, the deployment's value or else the lowest in the code.
-- One that no worker declares keeps its last value.
CREATE OR REPLACE FUNCTION fanout.apply_declarations() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM fanout.lock_declarations();
    INSERT INTO fanout.allowance AS a (kind, name, declared_concurrency, declared_rate, declared_period, per_group, per_process, threads)
    SELECT kind, name,
        (array_agg(concurrency ORDER BY deployed DESC, concurrency) FILTER (WHERE concurrency IS NOT NULL))[1],
        (array_agg(rate ORDER BY deployed DESC, rate / period, period) FILTER (WHERE rate IS NOT NULL))[1],
        (array_agg(period ORDER BY deployed DESC, rate / period, period) FILTER (WHERE rate IS NOT NULL))[1],
        min(per_group), min(per_process), max((SELECT threads FROM fanout.worker WHERE id = worker_id AND per_process IS NOT NULL))
    FROM fanout.declaration d
    WHERE (SELECT task_id FROM fanout.worker WHERE id = worker_id) IS NULL
        OR NOT EXISTS (SELECT FROM fanout.deployed_name n WHERE n.kind = d.kind AND n.name = d.name)
    GROUP BY kind, name
    ON CONFLICT (kind, name) DO UPDATE SET
        declared_concurrency = excluded.declared_concurrency,
        declared_rate = excluded.declared_rate, declared_period = excluded.declared_period,
        per_group = excluded.per_group, per_process = excluded.per_process, threads = excluded.threads;
    PERFORM pg_notify('fanout_work', '');
END $$;

CREATE OR REPLACE FUNCTION fanout.register_worker(p_worker bigint, p_info jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM fanout.lock_worker(p_worker);
    INSERT INTO fanout.worker (id, host, pid, queues, actors, processes, threads, lease, expires_at, version, revision, task_id)
    SELECT p_worker, w.host, w.pid, w.queues, w.actors, w.processes, w.threads,
        fanout.seconds(w.lease), clock_timestamp() + fanout.seconds(w.lease), w.version, w.revision, w.task
    FROM jsonb_to_record(p_info) w(host text, pid integer, queues text[], actors jsonb, processes integer, threads integer,
        lease float8, version text, revision text, task bigint)
    ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at;
    PERFORM fanout.declare_worker(p_worker, p_info);
END $$;

-- Bring a registered worker's actors, caps, limits and jobs into force. A program may add to them while it runs.
CREATE OR REPLACE FUNCTION fanout.declare_worker(p_worker bigint, p_info jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    only_task bigint;
BEGIN
    PERFORM fanout.lock_worker(p_worker);
    UPDATE fanout.worker SET
        unavailable = p_info -> 'unavailable',
        actors = p_info -> 'actors', queues = ARRAY(SELECT jsonb_array_elements_text(p_info -> 'queues') WHERE task_id IS NULL),
        batches = (SELECT jsonb_object_agg((j ->> 'name') || '.child', j -> 'batch') FROM jsonb_array_elements(p_info -> 'jobs') j
            WHERE j ->> 'batch' IS NOT NULL),
        job_queues = (SELECT coalesce(jsonb_object_agg(j ->> 'name', j -> 'queue'), '{}')
            FROM jsonb_array_elements(p_info -> 'jobs') j WHERE task_id IS NULL)
    WHERE id = p_worker RETURNING task_id INTO only_task;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    p_info := fanout.admit_declarations(only_task, p_info);

    INSERT INTO fanout.declaration
    SELECT p_worker, d.* FROM jsonb_to_recordset(p_info -> 'declarations')
        d(kind text, name text, deployed boolean, concurrency float8, rate float8, period float8, per_group integer, per_process integer)
    ON CONFLICT DO NOTHING;
    PERFORM fanout.apply_declarations();

    INSERT INTO fanout.job (name, queue, has_items, has_finish, params_schema, has_on_item, has_on_pause, batch, files, economy)
    SELECT name, queue, has_items, has_finish, params_schema::json, has_on_item, has_on_pause, batch, files, economy
    FROM jsonb_to_recordset(p_info -> 'jobs')
        j(name text, queue text, has_items boolean, has_finish boolean, params_schema text, has_on_item boolean, has_on_pause boolean,
            batch smallint, files text[], economy text[])
    ON CONFLICT (name) DO UPDATE SET queue = excluded.queue, has_items = excluded.has_items, has_finish = excluded.has_finish,
        params_schema = excluded.params_schema, has_on_item = excluded.has_on_item, has_on_pause = excluded.has_on_pause,
        batch = excluded.batch, files = excluded.files, economy = excluded.economy;
END $$;

-- Settle, with one outcome, the claims that the processes made before p_before, but for the tokens to keep.
-- Returns how many there were.
CREATE OR REPLACE FUNCTION fanout.release_claims(p_processes bigint[], p_keep bigint[], p_before timestamptz, p_outcome text, p_cause text)
RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    c record;
BEGIN
    SELECT count(*) AS number, array_agg(message_id) AS ids, array_agg(token) AS tokens, array_agg(task_id) AS tasks,
        array_agg(position) AS positions, array_agg(p_outcome) AS outcomes, array_agg(p_cause) AS causes
    INTO c FROM fanout.queue WHERE owner = ANY (p_processes) AND token <> ALL (p_keep) AND claimed_at < p_before;
    IF c.number > 0 THEN
        PERFORM fanout.settle(c.ids, c.tokens, c.tasks, c.positions, c.outcomes, c.causes, '{}');
        PERFORM pg_notify('fanout_work', '');
    END IF;
    RETURN c.number;
END $$;

-- Start a process's new epoch, and release any claim whose reply it never got.
-- Returns false if its worker is not registered, or is of another revision: see store/migration/draining.py.
CREATE OR REPLACE FUNCTION fanout.attach_process(p_worker bigint, p_process bigint, p_epoch bigint, p_held bigint[]) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM fanout.lock_worker(p_worker);
    INSERT INTO fanout.process AS p (id, worker_id, epoch) SELECT p_process, id, p_epoch FROM fanout.worker
    WHERE id = p_worker AND revision = (SELECT version_num FROM fanout.alembic_version)
    ON CONFLICT (id) DO UPDATE SET epoch = excluded.epoch WHERE p.epoch < excluded.epoch;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM fanout.release_claims(ARRAY[p_process], p_held, 'infinity', 'released', NULL);
    RETURN true;
END $$;

-- Forget a process that has ended, and release what it still holds.
CREATE OR REPLACE FUNCTION fanout.remove_process(p_worker bigint, p_process bigint) RETURNS integer
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM fanout.lock_worker(p_worker);
    DELETE FROM fanout.process WHERE id = p_process;
    RETURN fanout.release_claims(ARRAY[p_process], '{}', 'infinity', 'released', NULL);
END $$;

-- Forget a worker that is leaving or, with p_lapsed, one whose lease has run out.
-- Returns how many claims it held, or null if it is gone or has renewed in the meantime.
CREATE OR REPLACE FUNCTION fanout.remove_worker(p_worker bigint, p_lapsed boolean) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    processes bigint[];
    released integer;
    -- A promoted replica lacks the last renewals, so each worker gets a lease in which to renew there.
    since timestamptz := fanout.ensure_continuity();
BEGIN
    PERFORM fanout.lock_worker(p_worker);
    PERFORM FROM fanout.worker WHERE id = p_worker AND (NOT p_lapsed OR greatest(expires_at, since + lease) < clock_timestamp())
    FOR UPDATE;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    processes := ARRAY(SELECT id FROM fanout.process WHERE worker_id = p_worker FOR UPDATE);
    released := fanout.release_claims(processes, '{}', 'infinity', CASE WHEN p_lapsed THEN 'lapsed' ELSE 'released' END,
        CASE WHEN p_lapsed THEN 'its whole worker was lost (killed, out of memory or cut off)' END);
    -- Only now, since its failed runs take its name.
    DELETE FROM fanout.worker WHERE id = p_worker;
    PERFORM fanout.apply_declarations();
    IF p_lapsed THEN
        INSERT INTO fanout.counter AS c VALUES ('reclaimed_workers', 1), ('reclaimed_claims', released)
        ON CONFLICT (name) DO UPDATE SET value = c.value + excluded.value;
    END IF;
    RETURN released;
END $$;

-- The next two share the connection that renews a lease, so they give up on a lock and are tried again later.

-- The claims that the processes made before p_cutoff, and could have started.
CREATE OR REPLACE FUNCTION fanout.old_claims(p_processes bigint[], p_cutoff timestamptz) RETURNS SETOF bigint
LANGUAGE plpgsql SET lock_timeout = '100ms' AS $$
BEGIN
    RETURN QUERY SELECT token FROM fanout.queue WHERE owner = ANY (p_processes) AND claimed_at < p_cutoff AND NOT reserved;
EXCEPTION WHEN lock_not_available THEN
END $$;

-- Forget the processes that have ended, and release the others' claims from before p_cutoff, but for those started.
CREATE OR REPLACE FUNCTION fanout.release_unheld(p_worker bigint, p_ended bigint[], p_live bigint[], p_started bigint[], p_cutoff timestamptz)
RETURNS void
LANGUAGE plpgsql SET lock_timeout = '100ms' AS $$
BEGIN
    PERFORM fanout.remove_process(p_worker, id) FROM unnest(p_ended) id;
    IF EXISTS (SELECT fanout.old_claims(p_live, p_cutoff) EXCEPT SELECT unnest(p_started)) THEN
        PERFORM fanout.release_claims(p_live, p_started, p_cutoff, 'released', NULL);
    END IF;
EXCEPTION WHEN lock_not_available THEN
END $$;
