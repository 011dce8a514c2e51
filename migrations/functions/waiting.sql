-- The facts from which store/waiting.py tells why an unfinished task waits.
CREATE OR REPLACE FUNCTION fanout.waiting_facts(p_task bigint) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    t fanout.task;
    moment timestamptz := clock_timestamp();
    lowest uuid := fanout.message_id(p_task, 0);
    highest uuid := fanout.message_id(p_task, 2147483647);
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_task AND (closed_at IS NULL OR finishing);
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    RETURN (
        SELECT json_build_object(
            'state', t.state, 'job', t.job, 'queue', t.queue, 'error', t.error, 'finishing', t.finishing,
            'id', t.id, 'script_only', t.script_only,
            'listed', CASE WHEN NOT t.frozen THEN t.listed WHEN t.relisting THEN 0 END,
            'idle', greatest(0, extract(epoch FROM moment - t.progress_at)),
            'workers', w.on_queue, 'able_workers', w.able, 'busy', c.busy, 'running', c.mine,
            'cap', (SELECT nullif(concurrency, 'infinity')::bigint FROM fanout.allowance WHERE kind = 'queue' AND name = t.queue),
            'control_running', control.running, 'control_due_in', extract(epoch FROM control.due_at - moment),
            'ready', m.ready, 'due_in', extract(epoch FROM m.due_at - moment),
            'limit', l.limit_name, 'limit_waiters', l.waiters,
            'limit_shut_for', (SELECT extract(epoch FROM shut_until - moment) FROM fanout.limit_state
                               WHERE limit_key = l.limit_name AND shut_until > moment))
        FROM (
            SELECT count(*) AS on_queue, count(*) FILTER (WHERE actors ? (t.job || CASE WHEN t.relisting THEN '.relister' ELSE '.child' END)) AS able
            FROM fanout.worker WHERE fanout.serves(worker, t) AND expires_at > moment AND NOT draining
        ) w, (
            SELECT count(*) AS busy, count(*) FILTER (WHERE task_id = t.id) AS mine
            FROM fanout.queue WHERE queue_name = t.queue AND owner IS NOT NULL AND (position < 0) IS NOT TRUE AND leader IS NULL
        ) c, (
            SELECT bool_or(owner IS NOT NULL) AS running, min(due_at) FILTER (WHERE due_at > moment) AS due_at
            FROM fanout.queue WHERE message_id = fanout.message_id(t.id, CASE WHEN t.finishing THEN -2 ELSE -1 END)
        ) control, (
            -- Both ends stand for the whole: items that have never run are last, and the earliest retries first.
            SELECT bool_or((due_at > moment) IS NOT TRUE) AS ready, min(due_at) AS due_at FROM (
                (SELECT due_at FROM fanout.queue WHERE message_id BETWEEN lowest AND highest AND owner IS NULL
                 ORDER BY message_id LIMIT 250)
                UNION ALL
                (SELECT due_at FROM fanout.queue WHERE message_id BETWEEN lowest AND highest AND owner IS NULL
                 ORDER BY message_id DESC LIMIT 250)
            ) ends
        ) m LEFT JOIN (
            SELECT limit_key AS limit_name, sum((tasks -> t.id::text)::bigint) AS waiters FROM fanout.limit_line
            WHERE tasks ? t.id::text GROUP BY limit_key ORDER BY waiters DESC, limit_key LIMIT 1
        ) l ON true);
END $$;

-- Why a stalled worker holds an unfinished task back, if one does: it has claims on the queue, or no other knows the job.
CREATE OR REPLACE FUNCTION fanout.stall_of(p_task bigint) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH serving AS (
            SELECT w.*, t.queue, w.actors ? (t.job || '.child') AND NOT w.draining AS able
            FROM fanout.task t JOIN fanout.worker w ON fanout.serves(w, t) AND w.expires_at > clock_timestamp()
            WHERE t.id = p_task AND (t.closed_at IS NULL OR t.finishing))
        SELECT format('the worker on %s (pid %s) is stalled: %s', host, pid, stall) FROM serving s
        WHERE stall IS NOT NULL AND (
            (able AND NOT EXISTS (SELECT FROM serving WHERE able AND stall IS NULL))
            OR EXISTS (
                SELECT FROM fanout.queue
                WHERE queue_name = s.queue AND owner = ANY (ARRAY(SELECT id FROM fanout.process WHERE worker_id = s.id))))
        ORDER BY started_at LIMIT 1);
END $$;

-- The key that a task waits for, as fanout.key_status gives it, with `items`: how many of the task's own items wait there.
-- A held key counts even with none of those, if the job's other tasks wait there, since workers then leave the job's
-- items on the queue.
CREATE OR REPLACE FUNCTION fanout.limit_awaited(p_task bigint) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT to_json(awaited) FROM (
            SELECT s.*, own.items
            FROM fanout.task t, fanout.allowance a,
                unnest(ARRAY[a.name, a.name || '/' || coalesce(t.group_name, ' task ' || coalesce(t.root_id, t.id))]) k(key),
                LATERAL (SELECT limit_state AS p FROM fanout.limit_state WHERE limit_key = k.key LIMIT 1) found, fanout.key_status(found.p) s,
                LATERAL (SELECT coalesce(sum((tasks -> t.id::text)::bigint), 0) AS items FROM fanout.limit_line WHERE limit_key = k.key) own
            WHERE t.id = p_task AND (t.closed_at IS NULL OR t.finishing) AND a.kind = 'limit'
                AND (own.items > 0 OR (s.held IS NOT NULL AND EXISTS (
                    SELECT FROM fanout.limit_line, jsonb_object_keys(tasks) other
                    WHERE limit_key = k.key AND (SELECT job FROM fanout.task WHERE id = nullif(other, 'null')::bigint) = t.job)))
            ORDER BY own.items = 0, s.held, own.items DESC, k.key LIMIT 1) awaited);
END $$;

-- What bounds a task on its queue besides the cap, and how many items of its group run there.
CREATE OR REPLACE FUNCTION fanout.queue_bounds(p_task bigint) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT json_build_object('group', t.group_name, 'per_group', a.per_group, 'per_process', a.per_process,
            'group_running', CASE WHEN a.per_group IS NOT NULL THEN (
                SELECT count(*) FROM fanout.queue
                WHERE queue_name = t.queue AND owner IS NOT NULL AND leader IS NULL
                    AND group_name = coalesce(t.group_name, ' task ' || coalesce(t.root_id, t.id))) ELSE 0 END)
        FROM fanout.task t LEFT JOIN fanout.allowance a ON a.kind = 'queue' AND a.name = t.queue
        WHERE t.id = p_task AND (t.closed_at IS NULL OR t.finishing));
END $$;

-- How a task's on_item stands while it has outcomes to take, and whether the task's budget lets another item start.
CREATE OR REPLACE FUNCTION fanout.on_item_and_budget(p_task bigint) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    RETURN (
        SELECT json_build_object(
            'on_item', CASE WHEN t.has_on_item THEN (
                SELECT json_build_object('running', owner IS NOT NULL,
                    'due_in', CASE WHEN due_at > moment THEN extract(epoch FROM due_at - moment) END,
                    'served', EXISTS (
                        SELECT FROM fanout.worker w
                        WHERE fanout.serves(w, t) AND w.actors ? (t.job || '.on_item') AND w.expires_at > moment AND NOT w.draining))
                FROM fanout.queue q WHERE message_id = fanout.message_id(t.id, -3)) END,
            'budget_room', CASE WHEN t.budget IS NOT NULL THEN fanout.budget_rooms(t.queue) -> t.id::text END,
            'affordable', CASE WHEN t.budget IS NOT NULL THEN (fanout.affordable(t)).items END)
        FROM fanout.task t WHERE t.id = p_task AND (t.closed_at IS NULL OR t.finishing));
END $$;
