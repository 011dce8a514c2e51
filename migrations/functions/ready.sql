-- What is ready on a queue.

-- Make messages ready whose delay has passed. They rank from the clock, unless they were sent to the back of their task,
-- or have a group. The caller holds the queue's lock. Returns when the next one is due.
CREATE OR REPLACE FUNCTION fanout.promote_due(p_queue text) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    UPDATE fanout.queue q SET
        due_at = NULL, mtime = q.due_at,
        rank = CASE WHEN q.position < 0 OR q.group_name <> '' THEN q.rank
            ELSE greatest(fanout.queue_clock(p_queue, q.priority) + d.n, CASE WHEN q.position >= 0 THEN q.rank END) END
    FROM (
        SELECT address, row_number() OVER (PARTITION BY task_id ORDER BY due_at) AS n FROM (
            SELECT ctid AS address, task_id, due_at FROM fanout.queue WHERE queue_name = p_queue AND due_at <= moment
            ORDER BY due_at LIMIT 1000 FOR UPDATE SKIP LOCKED
        ) due
    ) d
    WHERE q.ctid = d.address;
    PERFORM pg_notify('fanout_work', p_queue);
    RETURN (SELECT min(due_at) FROM fanout.queue WHERE queue_name = p_queue AND due_at IS NOT NULL);
END $$;

-- The actors that have a ready message on a queue. Each step skips to the next name in an index.
CREATE OR REPLACE FUNCTION fanout.ready_actors(p_queue text) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE actors(name) AS (
        SELECT '' UNION ALL
        SELECT (SELECT actor_name FROM fanout.queue
                WHERE queue_name = p_queue AND actor_name > name AND state = 'queued' AND due_at IS NULL
                ORDER BY actor_name LIMIT 1)
        FROM actors WHERE name IS NOT NULL
    )
    SELECT name FROM actors WHERE name <> ''
$$;

-- Whether a claim could find anything on a queue. This look costs a tenth of trying.
CREATE OR REPLACE FUNCTION fanout.queue_has_messages(p_queue text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM fanout.queue WHERE queue_name = p_queue AND state = 'queued' AND due_at IS NULL)
        OR EXISTS (SELECT FROM fanout.queue WHERE queue_name = p_queue AND due_at IS NOT NULL);
END $$;

-- The tasks that have been paused or cancelled, or whose ancestor has, and that may still have messages on a queue.
CREATE OR REPLACE FUNCTION fanout.halted_tasks(p_queue text) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT unnest(CASE WHEN maps THEN id || ARRAY(SELECT s.id FROM fanout.unfinished_below(t) s) ELSE ARRAY[id] END)
        FROM fanout.task t WHERE clearing AND (queue = p_queue OR maps));
END $$;
