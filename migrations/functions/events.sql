CREATE OR REPLACE FUNCTION fanout.events_kept() RETURNS integer
LANGUAGE sql IMMUTABLE AS $$ SELECT 10000 $$;

-- Drop what the task's newest p_added events have pushed out.
-- Older progress samples stay for the rate chart: they thin out with age, to under 1,500 in a year.
CREATE OR REPLACE FUNCTION fanout.trim_events(p_task bigint, p_newest bigint, p_added integer) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    upto bigint := p_newest - fanout.events_kept();
BEGIN
    DELETE FROM fanout.event WHERE task_id = p_task AND number > upto - p_added AND number <= upto AND kind <> 'progress';
END $$;

-- Append events. They are numbered under the task's row lock, so they commit in order.
CREATE OR REPLACE FUNCTION fanout.add_events(p_task bigint, p_kind text, p_data json[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    newest bigint;
BEGIN
    UPDATE fanout.task SET last_event = last_event + cardinality(p_data) WHERE id = p_task RETURNING last_event INTO newest;
    INSERT INTO fanout.event (task_id, number, kind, data)
    SELECT p_task, newest - cardinality(p_data) + e.n, p_kind, e.data FROM unnest(p_data) WITH ORDINALITY e(data, n);
    IF newest > fanout.events_kept() THEN
        PERFORM fanout.trim_events(p_task, newest, cardinality(p_data));
    END IF;
END $$;

-- Put a line about a user's action in the task's log. The caller holds the task's row.
CREATE OR REPLACE FUNCTION fanout.log_action(t fanout.task, p_action text, p_message text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM fanout.add_events(t.id, 'log', ARRAY[json_build_object(
        'level', 'info', 'type', p_action, 'message', p_message, 'actor', t.job, 'key', NULL, 'attempt', NULL, 'fields', '{}'::json)]);
    PERFORM pg_notify('fanout_task', t.id::text);
END $$;

CREATE OR REPLACE FUNCTION fanout.progress_of(t fanout.task) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN t.spent IS NULL THEN
        json_build_object('state', t.state, 'total', CASE WHEN t.frozen OR t.closed_at IS NOT NULL THEN t.total END,
            'succeeded', t.succeeded, 'failed', t.failed, 'cancelled', t.cancelled, 'error', t.error)
    ELSE
        json_build_object('state', t.state, 'total', t.total,
            'succeeded', t.succeeded, 'failed', t.failed, 'cancelled', t.cancelled, 'error', t.error,
            'spent', fanout.amounts_as_text(t.spent), 'projected', coalesce(fanout.amounts_as_text(fanout.projected(t)), '{}'))
    END
$$;

-- A change of state is always announced. The update that made it has also raised `last_event` by one.
CREATE OR REPLACE FUNCTION fanout.announce_state(t fanout.task) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO fanout.event (task_id, number, kind, data) VALUES (t.id, t.last_event, 'state', fanout.progress_of(t));
    IF t.last_event > fanout.events_kept() THEN
        PERFORM fanout.trim_events(t.id, t.last_event, 1);
    END IF;
    PERFORM pg_notify('fanout_task', t.id::text);
END $$;

-- Anything else is announced at most every 100 ms, since each notifying commit takes a server-wide lock.
-- So a listener reads once more 100 ms after each notification.
CREATE OR REPLACE FUNCTION fanout.announce_progress(t fanout.task) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF t.notified_at < clock_timestamp() - interval '100 ms' THEN
        UPDATE fanout.task SET notified_at = clock_timestamp() WHERE id = t.id;
        PERFORM pg_notify('fanout_task', t.id::text);
    END IF;
END $$;

-- Store handlers' log lines, each only while its claim stands.
CREATE OR REPLACE FUNCTION fanout.record_logs(p_tasks bigint[], p_ids uuid[], p_tokens bigint[], p_lines json[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    batch record;
    t fanout.task;
BEGIN
    FOR batch IN
        SELECT l.task_id, array_agg(l.line ORDER BY l.n) AS lines
        FROM unnest(p_tasks, p_ids, p_tokens, p_lines) WITH ORDINALITY l(task_id, id, token, line, n)
        WHERE l.token = (SELECT q.token FROM fanout.queue q WHERE q.message_id = l.id)
        GROUP BY l.task_id ORDER BY l.task_id
    LOOP
        SELECT * INTO t FROM fanout.task WHERE id = batch.task_id FOR NO KEY UPDATE;
        CONTINUE WHEN NOT FOUND;
        PERFORM fanout.add_events(t.id, 'log', batch.lines);
        PERFORM fanout.announce_progress(t);
    END LOOP;
END $$;
