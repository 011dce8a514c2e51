-- The facts from which store/operation/waiting.py tells why an unfinished task waits.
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
            'state', t.state, 'job', t.job, 'queue', t.queue, 'group', t.group_name, 'error', t.error, 'finishing', t.finishing,
            'id', t.id, 'script_only', t.script_only,
            'listed', CASE WHEN NOT t.frozen THEN t.listed WHEN t.relisting THEN 0 END,
            'idle', greatest(0, extract(epoch FROM moment - t.progress_at)),
            'workers', w.on_queue, 'able_workers', w.able, 'busy', c.busy, 'running', c.mine, 'group_running', c.of_group,
            'cap', nullif(a.concurrency, 'infinity')::bigint, 'per_group', a.per_group, 'per_process', a.per_process,
            'control_running', control.running, 'control_due_in', extract(epoch FROM control.due_at - moment),
            'ready', m.ready, 'due_in', extract(epoch FROM m.due_at - moment),
            'sleeps_until', (SELECT m.due_at FROM fanout.item WHERE task_id = t.id AND position = m.first_due AND sleeping),
            'parked', p.number, 'subtask', p.subtask,
            'budget', (SELECT why FROM fanout.may_start(t)
                WHERE rule = 'budget' AND more <= 0 AND t.succeeded + t.failed + t.cancelled + under_way < t.total),
            'on_item', (
                SELECT json_build_object('served', w.on_item, 'due_in', CASE WHEN due_at > moment THEN extract(epoch FROM due_at - moment) END)
                FROM fanout.queue WHERE message_id = fanout.message_id(t.id, -3)),
            'economy', fanout.economy_facts(t),
            'stall', fanout.stall_of(t.id), 'awaited', fanout.limit_awaited(t.id))
        FROM (
            SELECT count(*) AS on_queue, count(*) FILTER (WHERE actors ? (t.job || CASE WHEN t.relisting THEN '.relister' ELSE '.child' END)) AS able,
                bool_or(actors ? (t.job || '.on_item')) AS on_item
            FROM fanout.worker WHERE fanout.serves(worker, t) AND expires_at > moment AND NOT draining
        ) w, (
            SELECT count(*) AS busy, count(*) FILTER (WHERE task_id = t.id) AS mine,
                count(*) FILTER (WHERE group_name = fanout.group_or_own(t)) AS of_group
            FROM fanout.queue WHERE queue_name = t.queue AND owner IS NOT NULL AND (position < 0) IS NOT TRUE AND leader IS NULL
        ) c, (
            SELECT bool_or(owner IS NOT NULL) AS running, min(due_at) FILTER (WHERE due_at > moment) AS due_at
            FROM fanout.queue WHERE message_id = fanout.message_id(t.id, CASE WHEN t.finishing THEN -2 ELSE -1 END)
        ) control, (
            SELECT count(*) AS number, min(subtask_id) AS subtask FROM fanout.parked WHERE task_id = t.id
        ) p, (
            -- Both ends stand for the whole: items that have never run are last, and the earliest retries first.
            SELECT bool_or((due_at > moment) IS NOT TRUE) AS ready, min(due_at) AS due_at, (array_agg(position ORDER BY due_at))[1] AS first_due FROM (
                (SELECT due_at, position FROM fanout.queue WHERE message_id BETWEEN lowest AND highest AND owner IS NULL
                 ORDER BY message_id LIMIT 250)
                UNION ALL
                (SELECT due_at, position FROM fanout.queue WHERE message_id BETWEEN lowest AND highest AND owner IS NULL
                 ORDER BY message_id DESC LIMIT 250)
            ) ends
        ) m LEFT JOIN fanout.allowance a ON a.kind = 'queue' AND a.name = t.queue);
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
                unnest(ARRAY[a.name, a.name || '/' || fanout.group_or_own(t)]) k(key),
                LATERAL (SELECT limit_state AS p FROM fanout.limit_state WHERE limit_key = k.key LIMIT 1) found, fanout.key_status(found.p) s,
                LATERAL (SELECT coalesce(sum((tasks -> t.id::text)::bigint), 0) AS items FROM fanout.limit_line WHERE limit_key = k.key) own
            WHERE t.id = p_task AND (t.closed_at IS NULL OR t.finishing) AND a.kind = 'limit'
                AND (own.items > 0 OR (s.held IS NOT NULL AND EXISTS (
                    SELECT FROM fanout.limit_line, jsonb_object_keys(tasks) other
                    WHERE limit_key = k.key AND (SELECT job FROM fanout.task WHERE id = nullif(other, 'null')::bigint) = t.job)))
            ORDER BY own.items = 0, s.held, own.items DESC, k.key LIMIT 1) awaited);
END $$;
