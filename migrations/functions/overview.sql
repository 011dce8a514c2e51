-- Readings for dashboards and autoscalers. Each takes one snapshot and no lock, and its cost is bounded by the open
-- tasks and the running claims, whatever the backlog and the history.

-- Every queue that is declared or has work. Each step of a recursion skips to the next name in an index.
CREATE OR REPLACE FUNCTION fanout.queue_names() RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE tasks(name) AS (
        SELECT '' UNION ALL
        SELECT (SELECT queue FROM fanout.task WHERE queue > name AND (closed_at IS NULL OR finishing) ORDER BY queue LIMIT 1)
        FROM tasks WHERE name IS NOT NULL
    ), ready(name) AS (
        SELECT '' UNION ALL
        SELECT (SELECT queue_name FROM fanout.queue WHERE queue_name > name AND state = 'queued' AND due_at IS NULL
                ORDER BY queue_name LIMIT 1)
        FROM ready WHERE name IS NOT NULL
    ), delayed(name) AS (
        SELECT '' UNION ALL
        SELECT (SELECT queue_name FROM fanout.queue WHERE queue_name > name AND due_at IS NOT NULL ORDER BY queue_name LIMIT 1)
        FROM delayed WHERE name IS NOT NULL
    )
    SELECT name FROM (
        TABLE tasks UNION TABLE ready UNION TABLE delayed UNION SELECT name FROM fanout.allowance WHERE kind = 'queue'
        UNION SELECT queue FROM fanout.schedule WHERE wake_at IS NOT NULL
    ) names WHERE name <> '';
END $$;

-- A queue's unclaimed messages, counted by task as far as is cheap. `kind` is 'child', 'control' or 'actor', or null for
-- those that a pause or cancel is about to remove, or that wait for a script.
-- `cut` says that there may be more children than were counted.
-- `calls` is how many threads they could use: one for a batch, and one for all of a task's wake-ups, which take no time.
CREATE OR REPLACE FUNCTION fanout.count_waiting(p_queue text, p_batches jsonb)
RETURNS TABLE (task bigint, kind text, due boolean, number bigint, calls numeric, since timestamptz, cut boolean)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- Counting this many takes some tens of milliseconds. Ready children stop sooner, since their tasks count them.
    most CONSTANT integer := 100000;
    most_children CONSTANT integer := 10000;
    halted bigint[] := ARRAY(SELECT id FROM fanout.task WHERE clearing AND queue = p_queue);
BEGIN
    RETURN QUERY
    WITH seen AS (
        SELECT true AS is_due, m.*
        FROM (SELECT name, CASE WHEN name LIKE '%.child' THEN most_children ELSE most END AS bound FROM fanout.ready_actors(p_queue) name
              WHERE name NOT LIKE '~%') a,
            LATERAL (
                SELECT task_id, actor_name, position, mtime AS at,
                    row_number() OVER (ORDER BY priority DESC, group_name, rank ROWS CURRENT ROW) = a.bound AS last
                FROM fanout.queue WHERE queue_name = p_queue AND actor_name = a.name AND state = 'queued' AND due_at IS NULL
                ORDER BY priority DESC, group_name, rank LIMIT a.bound
            ) m
        UNION ALL (
            SELECT true, task_id, actor_name, position, due_at, row_number() OVER (ORDER BY due_at ROWS CURRENT ROW) = most
            FROM fanout.queue WHERE queue_name = p_queue AND due_at <= statement_timestamp() ORDER BY due_at LIMIT most)
        UNION ALL (
            SELECT false, task_id, actor_name, position, due_at, row_number() OVER (ORDER BY due_at ROWS CURRENT ROW) = most
            FROM fanout.queue WHERE queue_name = p_queue AND due_at > statement_timestamp() ORDER BY due_at LIMIT most)
    )
    SELECT task_id,
        CASE WHEN task_id IS NULL THEN 'actor' WHEN actor_name LIKE '~%' THEN NULL WHEN position < 0 THEN 'control' WHEN task_id <> ALL (halted) THEN 'child' END,
        is_due, count(*),
        CASE WHEN min(position) = -4 THEN 1 ELSE ceil(count(*) / coalesce((p_batches -> actor_name)::numeric, 1)) END,
        min(at), bool_or(last)
    FROM seen GROUP BY 1, 2, 3, actor_name;
END $$;

-- When the oldest of the children at the front of each job and priority became ready. A count that stops early
-- never reaches a low priority, which is where work waits longest.
CREATE OR REPLACE FUNCTION fanout.oldest_at_front(p_queue text) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT min(front.mtime)
        FROM (SELECT DISTINCT job, priority, fanout.group_of(task) AS group_name FROM fanout.task
              WHERE queue = p_queue AND closed_at IS NULL AND state = 'processing') t,
            LATERAL (
                SELECT mtime FROM fanout.queue
                WHERE queue_name = p_queue AND actor_name = t.job || '.child' AND priority = t.priority AND group_name = t.group_name
                    AND state = 'queued' AND due_at IS NULL
                ORDER BY rank LIMIT 1
            ) front);
END $$;

-- One queue's depth and demand. store/operation/overview.py says what each figure means.
CREATE OR REPLACE FUNCTION fanout.queue_load(
    p_queue text, OUT cap float8, OUT ready bigint, OUT delayed bigint, OUT running bigint, OUT control bigint,
    OUT items_left bigint, OUT demand bigint, OUT oldest_wait float8, OUT stalled_for float8
)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    counted record;
    unclaimed_children bigint;
    running_children bigint;
    clearing_tasks bigint;
    in_scripts bigint;
    a fanout.allowance;
    room float8;
    ready_calls numeric;
    batches jsonb := (SELECT jsonb_object_agg(name || '.child', batch) FROM fanout.job WHERE queue = p_queue AND batch IS NOT NULL);
BEGIN
    -- Until a worker has declared the queue, it is taken to have the default cap.
    SELECT * INTO a FROM fanout.allowance WHERE kind = 'queue' AND name = p_queue;
    cap := coalesce(a.concurrency, 10);

    SELECT coalesce(sum(total - succeeded - failed - cancelled) FILTER (WHERE state IN ('pending', 'processing')), 0),
        -- What a task holds back is neither ready nor delayed.
        coalesce(sum(CASE WHEN fanout.is_paced(task) THEN (
            SELECT count(*) FROM fanout.queue WHERE message_id BETWEEN fanout.message_id(id, 0) AND fanout.message_id(id, total))
            ELSE total - succeeded - failed - cancelled END)
            FILTER (WHERE state = 'processing' AND NOT script_only), 0),
        count(*) FILTER (WHERE clearing)
    INTO items_left, unclaimed_children, clearing_tasks FROM fanout.task WHERE queue = p_queue AND closed_at IS NULL;

    SELECT count(*) FILTER (WHERE (position < 0) IS NOT TRUE AND leader IS NULL), count(*) FILTER (WHERE position < 0),
        count(*) FILTER (WHERE position >= 0 AND (SELECT state = 'processing' AND NOT script_only FROM fanout.task WHERE id = task_id)),
        count(*) FILTER (WHERE leader IS NULL AND (SELECT script_only FROM fanout.task WHERE id = task_id))
    INTO running, control, running_children, in_scripts FROM fanout.queue WHERE queue_name = p_queue AND owner IS NOT NULL;
    unclaimed_children := unclaimed_children - running_children;

    SELECT coalesce(sum(number) FILTER (WHERE due AND kind = 'child'), 0) AS ready_children,
        coalesce(sum(calls) FILTER (WHERE due AND kind = 'child'), 0) AS child_calls,
        coalesce(sum(number) FILTER (WHERE NOT due AND kind = 'child'), 0) AS delayed_children,
        jsonb_object_agg(task, number) FILTER (WHERE NOT due AND kind = 'child' AND a.per_group IS NOT NULL) AS delayed_by_task,
        coalesce(sum(number) FILTER (WHERE due AND kind = 'actor'), 0) AS ready_actors,
        coalesce(sum(calls) FILTER (WHERE due AND kind = 'control'), 0) AS ready_control,
        coalesce(sum(number) FILTER (WHERE NOT due AND kind IN ('actor', 'control')), 0) AS delayed_others,
        min(since) FILTER (WHERE due AND kind IS NOT NULL) AS since,
        bool_or(cut AND due) AS ready_cut, bool_or(cut AND NOT due) AS delayed_cut
    INTO counted FROM fanout.count_waiting(p_queue, batches);
    ready_calls := counted.child_calls;
    IF counted.ready_cut THEN
        ready_calls := round((unclaimed_children - counted.delayed_children) * coalesce(ready_calls / nullif(counted.ready_children, 0), 1));
        counted.ready_children := unclaimed_children - counted.delayed_children;
        counted.since := least(counted.since, fanout.oldest_at_front(p_queue));
    ELSIF counted.delayed_cut THEN
        counted.delayed_children := unclaimed_children - counted.ready_children;
    END IF;

    ready := counted.ready_children + counted.ready_actors;
    delayed := counted.delayed_children + counted.delayed_others;
    control := control + counted.ready_control;
    room := cap;
    IF a.per_group IS NOT NULL THEN
        SELECT least(cap, counted.ready_actors + coalesce(sum(least(calls, a.per_group)), 0)) INTO room FROM (
            SELECT sum(ceil((total - succeeded - failed - cancelled - coalesce((counted.delayed_by_task -> id::text)::numeric, 0))
                / coalesce((batches -> (job || '.child'))::numeric, 1))) AS calls
            FROM fanout.task WHERE queue = p_queue AND closed_at IS NULL AND state = 'processing'
            GROUP BY coalesce(group_name, ' ' || coalesce(root_id, id))) groups;
    END IF;
    -- Lowering a cap interrupts nothing, so what runs above it still needs its pods.
    demand := greatest(running, least(ready_calls + counted.ready_actors + running, room));
    -- Autoscalers count threads, so `per_process` items ask for as many as fill a process.
    demand := coalesce(ceil(demand::numeric * a.threads / a.per_process), demand) + control + clearing_tasks;
    demand := greatest(demand - in_scripts, least(ready_calls + counted.ready_actors, room, 1));
    -- Only a worker makes a tick's task, and any one will do.
    IF EXISTS (SELECT FROM fanout.schedule WHERE queue = p_queue AND wake_at <= statement_timestamp()) THEN
        demand := greatest(demand, 1);
    END IF;
    oldest_wait := greatest(extract(epoch FROM statement_timestamp() - counted.since), 0);
    stalled_for := greatest(least(oldest_wait,
        extract(epoch FROM statement_timestamp() - (SELECT max(moved_at) FROM fanout.clock WHERE queue = p_queue))), 0);
END $$;

-- How many threads the given queues (all, if null) could keep busy now. Autoscalers call this.
CREATE OR REPLACE FUNCTION fanout.demand(queues text[] DEFAULT NULL) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(sum(load.demand), 0)
        FROM (SELECT DISTINCT unnest(coalesce(queues, ARRAY(SELECT fanout.queue_names())))) q(name), fanout.queue_load(q.name) load);
END $$;

-- Every open task, and the newest 100,000 of those that closed in the last day.
CREATE OR REPLACE FUNCTION fanout.count_tasks() RETURNS TABLE (queue_name text, task_state text, number bigint)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT queue, state, count(*) FROM (
        SELECT queue, state FROM fanout.task WHERE closed_at IS NULL
        UNION ALL (
            SELECT queue, state FROM fanout.task WHERE closed_at > statement_timestamp() - interval '24 hours'
            ORDER BY closed_at DESC LIMIT 100000)
    ) t GROUP BY queue, state;
END $$;

CREATE OR REPLACE FUNCTION fanout.count_claims() RETURNS TABLE (worker bigint, number bigint)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT (SELECT worker_id FROM fanout.process WHERE id = owner), count(*) FROM fanout.queue
    WHERE owner IS NOT NULL AND leader IS NULL GROUP BY 1;
END $$;
