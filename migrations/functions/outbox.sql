-- Handing outcomes to a job's on_item. A task's message at position -3 exists while its outbox has a row to try.

-- What follows when items get an outcome. The caller holds the task's row.
CREATE OR REPLACE FUNCTION fanout.note_outcomes(p_task bigint, p_positions integer[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_task AND cardinality(p_positions) > 0;
    IF t.spent IS NOT NULL AND t.state <> 'cancelling' THEN
        PERFORM fanout.count_spending(t, p_positions);
    END IF;
    IF t.budget IS NOT NULL THEN
        PERFORM fanout.count_unmeasured(t, p_positions);
    END IF;
    IF t.has_requests THEN
        DELETE FROM fanout.request WHERE task_id = p_task AND position = ANY (p_positions) AND (order_id IS NULL) IS TRUE;
    END IF;
    IF t.has_on_item THEN
        INSERT INTO fanout.outbox (task_id, position, state, result, error, attempts, due_at)
        SELECT task_id, position, state, result, error, attempts, '-infinity' FROM fanout.item
        WHERE task_id = p_task AND position = ANY (p_positions) AND state <> 'pending' ORDER BY position;
        -- A later outcome replaces one that on_item was given up on, or a retry would write them out of order.
        DELETE FROM fanout.outbox WHERE task_id = p_task AND position = ANY (p_positions) AND hook_error IS NOT NULL AND due_at IS NULL;
        PERFORM fanout.wake_on_item(t);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION fanout.wake_on_item(t fanout.task) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT fanout.enqueue_control(t, -3) THEN
        UPDATE fanout.queue SET due_at = NULL WHERE message_id = fanout.message_id(t.id, -3) AND due_at IS NOT NULL;
        PERFORM pg_notify('fanout_work', t.queue) WHERE FOUND;
    END IF;
END $$;

-- When the next row of a task's outbox can be tried, and its id. An item's outcomes keep their order.
CREATE OR REPLACE FUNCTION fanout.outbox_rows(p_task bigint, p_limit integer) RETURNS TABLE (id bigint, due_at timestamptz)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT o.id, o.due_at FROM fanout.outbox o
    WHERE o.task_id = p_task AND o.due_at IS NOT NULL AND NOT EXISTS (
        SELECT FROM fanout.outbox e
        WHERE e.task_id = p_task AND e.position = o.position AND e.hook_error IS NOT NULL AND e.id < o.id AND e.due_at IS NOT NULL OFFSET 0)
    ORDER BY o.due_at, o.id LIMIT p_limit;
END $$;

-- Record that on_item raised. It is tried again after p_delay seconds, or given up if that is null.
CREATE OR REPLACE FUNCTION fanout.fail_on_item(p_task bigint, p_id bigint, p_error text, p_delay float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    o fanout.outbox;
BEGIN
    PERFORM FROM fanout.task WHERE id = p_task FOR NO KEY UPDATE;
    UPDATE fanout.outbox SET failures = failures + 1, hook_error = p_error, due_at = clock_timestamp() + fanout.seconds(p_delay)
    WHERE task_id = p_task AND id = p_id RETURNING * INTO o;
    IF FOUND THEN
        PERFORM fanout.add_events(p_task, 'log', ARRAY[json_build_object(
            'level', CASE WHEN p_delay IS NULL THEN 'error' ELSE 'warning' END,
            'type', CASE WHEN p_delay IS NULL THEN 'failed' ELSE 'retry' END, 'message', 'on_item: ' || p_error,
            'actor', (SELECT job || '.on_item' FROM fanout.task WHERE id = p_task),
            'key', (SELECT key FROM fanout.item WHERE task_id = p_task AND position = o.position),
            'attempt', o.failures, 'fields', json_strip_nulls(json_build_object('retry_in', round(p_delay::numeric, 3))))]);
        -- As in fanout.note_outcomes, for a later outcome that has come already.
        DELETE FROM fanout.outbox WHERE task_id = p_task AND id = p_id AND p_delay IS NULL AND (
            SELECT state <> 'pending' AND revived_at > o.noted_at FROM fanout.item WHERE task_id = p_task AND position = o.position);
    END IF;
END $$;

-- The latest error of on_item for an item whose outcome it has not taken.
CREATE OR REPLACE FUNCTION fanout.on_item_error(p_task bigint, p_position integer) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT hook_error FROM fanout.outbox
        WHERE task_id = p_task AND position = p_position AND hook_error IS NOT NULL ORDER BY id DESC LIMIT 1);
END $$;

-- For the task's `finish_error`, or null.
CREATE OR REPLACE FUNCTION fanout.on_item_failures(p_task bigint) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT format('on_item failed for %s, such as %s: %s', fanout.items_in_words(o.number),
            to_json((SELECT key FROM fanout.item WHERE task_id = p_task AND position = o.position)), o.hook_error)
        FROM (SELECT position, hook_error, count(*) OVER () AS number FROM fanout.outbox
            WHERE task_id = p_task AND hook_error IS NOT NULL ORDER BY position LIMIT 1) o);
END $$;

-- Give each outcome that on_item was given up on fresh retries. The caller holds the task's row.
CREATE OR REPLACE FUNCTION fanout.retry_on_item(t fanout.task) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE fanout.outbox SET failures = 0, hook_error = NULL, due_at = '-infinity'
    WHERE task_id = t.id AND hook_error IS NOT NULL AND due_at IS NULL;
    IF FOUND THEN
        PERFORM fanout.wake_on_item(t);
    END IF;
END $$;

-- The message comes back while a row is left. After the last, a closed task goes on to its on_finish.
CREATE OR REPLACE FUNCTION fanout.settle_on_item(m fanout.queue, p_outcome text, p_payload text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    next_due timestamptz;
BEGIN
    IF p_outcome IN ('failed', 'retry') THEN
        -- The run could not record this itself, as when it was killed. Rows are taken in order, so the first is at fault.
        PERFORM fanout.fail_on_item(m.task_id, id, p_payload, NULL) FROM fanout.outbox_rows(m.task_id, 1);
    END IF;
    IF p_outcome NOT IN ('died', 'lapsed', 'released') THEN
        m.crowd := NULL;
    END IF;
    SELECT greatest(due_at, clock_timestamp()) INTO next_due FROM fanout.outbox_rows(m.task_id, 1);
    IF FOUND THEN
        PERFORM fanout.requeue(m, 'released', CASE WHEN next_due > clock_timestamp() THEN date_part('epoch', next_due - clock_timestamp()) END);
    ELSE
        DELETE FROM fanout.queue WHERE message_id = m.message_id;
        PERFORM fanout.enqueue_control(t, -2) FROM fanout.task t WHERE id = m.task_id AND finishing AND NOT fanout.has_message(id, -6);
    END IF;
END $$;
