-- Telling a stuck task from one that waits. Each good reason gives the last moment at which it held, and a task is
-- stuck once that moment and its last progress are both too old.

CREATE OR REPLACE FUNCTION fanout.alive_until(w fanout.worker) RETURNS timestamptz
LANGUAGE sql AS $$
    SELECT CASE WHEN w.expires_at > clock_timestamp() THEN 'infinity' ELSE w.expires_at - w.lease END
$$;

-- Until when any of these claims is sound: within its timeout on a live worker, or waiting for a limit that moves.
-- Waiters are known by their process and task, and holders by their process, so this errs towards a claim being sound.
CREATE OR REPLACE FUNCTION fanout.sound_until(p_ids uuid[]) RETURNS timestamptz
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        -- Limits nest, so a holder may itself be waiting for another.
        WITH RECURSIVE waits AS (
            SELECT limit_key, owner, tasks FROM fanout.limit_line WHERE tasks IS NOT NULL
        ), holders AS (
            SELECT DISTINCT limit_key, owner FROM fanout.limit_line WHERE in_use > 0
        ), awaited(limit_key, owner) AS (
            SELECT limit_key, owner FROM waits w WHERE EXISTS (
                SELECT FROM fanout.queue q WHERE q.message_id = ANY (p_ids) AND q.owner = w.owner AND w.tasks ? q.task_id::text)
            UNION
            SELECT w.limit_key, w.owner FROM awaited JOIN holders h USING (limit_key) JOIN waits w ON w.owner = h.owner
        ), sound(owner, until) AS (
            SELECT q.owner, coalesce(fanout.seconds((w.actors ->> q.actor_name)::float8) + q.claimed_at, 'infinity')
            FROM fanout.queue q JOIN fanout.process p ON p.id = q.owner JOIN fanout.worker w ON w.id = p.worker_id
            WHERE q.message_id = ANY (p_ids || ARRAY(
                SELECT message_id FROM fanout.queue
                WHERE owner = ANY (ARRAY(SELECT h.owner FROM awaited JOIN holders h USING (limit_key)))))
            UNION ALL
            SELECT owner, CASE WHEN a.concurrency = 0 THEN 'infinity' ELSE greatest(
                c.shut_until, c.probe_at, fanout.next_turn(a, c), c.granted_at + fanout.seconds(a.period)) END
            FROM awaited JOIN fanout.limit_state c USING (limit_key)
                JOIN fanout.allowance a ON a.kind = 'limit' AND a.name = split_part(limit_key, '/', 1)
        )
        SELECT max(least(fanout.alive_until(w), until))
        FROM sound JOIN fanout.process p ON p.id = sound.owner JOIN fanout.worker w ON w.id = p.worker_id);
END $$;

-- Until when the task has a good reason to wait, other than a pause or a backoff, and what is wrong if it has none.
CREATE OR REPLACE FUNCTION fanout.reason_to_wait(t fanout.task, OUT until timestamptz, OUT trouble text)
LANGUAGE plpgsql AS $$
DECLARE
    running uuid[] := ARRAY(SELECT message_id FROM fanout.queue WHERE queue_name = t.queue AND owner IS NOT NULL AND task_id = t.id);
    moved_at timestamptz := (SELECT max(c.moved_at) FROM fanout.clock c WHERE queue = t.queue);
    -- The range of a task's ids ends with its manager's.
    actor text := (
        SELECT ltrim(actor_name, '~') FROM fanout.queue
        WHERE message_id >= fanout.message_id(t.id, 0) AND message_id <= fanout.message_id(t.id, -1) AND (owner IS NULL OR reserved)
        ORDER BY message_id LIMIT 1);
    able record;
BEGIN
    until := coalesce(fanout.sound_until(running), '-infinity');
    trouble := 'its running work passed its timeout or lost its worker';
    IF actor IS NULL OR until > clock_timestamp() THEN
        RETURN;
    ELSIF NOT t.finishing AND (SELECT concurrency FROM fanout.allowance WHERE kind = 'queue' AND name = t.queue) = 0 THEN
        until := 'infinity';
        RETURN;
    END IF;

    SELECT array_agg(id) AS ids, max(fanout.alive_until(w)) AS alive_until, max(started_at + lease) AS started_at INTO able
    FROM fanout.worker w WHERE fanout.serves(w, t) AND actors ? actor;
    IF able.ids IS NOT NULL THEN
        -- It waits for a place under its queue's cap, or for a thread of a worker that also serves other queues.
        until := greatest(until, least(able.alive_until, greatest(moved_at, able.started_at, fanout.sound_until(ARRAY(
            SELECT message_id FROM fanout.queue
            WHERE owner IS NOT NULL AND NOT reserved
                AND (queue_name = t.queue OR owner = ANY (ARRAY(SELECT id FROM fanout.process WHERE worker_id = ANY (able.ids)))))))));
    ELSIF NOT EXISTS (SELECT FROM fanout.worker WHERE t.queue = ANY (queues)) THEN
        -- The workers that moved the queue have left, and may have known the job.
        until := greatest(until, moved_at);
    END IF;
    trouble := CASE WHEN able.alive_until = 'infinity' THEN format('the queue %s is not moving', t.queue)
        ELSE format('no live worker runs %s on the queue %s', actor, t.queue) END;
END $$;

-- Revoke an open task's claims and start to end it. Clearing then cancels every item that has no outcome.
-- The caller holds the task's row and its queue's lock.
CREATE OR REPLACE FUNCTION fanout.force_close(t fanout.task, p_why text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM fanout.queue WHERE queue_name = t.queue AND owner IS NOT NULL AND task_id = t.id AND position <> -3;
    PERFORM pg_notify('fanout_work', t.queue);
    IF t.state = 'cancelling' THEN
        -- It keeps the ending that it was on its way to.
        UPDATE fanout.task SET error = concat_ws('; ', error, p_why), clearing = true, next_position = 0 WHERE id = t.id;
        PERFORM pg_notify('fanout_stop', t.id::text);
    ELSE
        PERFORM fanout.stop_task(t.id, 'failed', p_why);
    END IF;
END $$;

-- End a task, or its on_finish, if it has been stuck for p_stuck_after seconds. Returns why, or null if it was not.
CREATE OR REPLACE FUNCTION fanout.end_if_stuck(p_task bigint, p_stuck_after float8) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    cutoff timestamptz := moment - fanout.seconds(p_stuck_after);
    seen fanout.task;
    t fanout.task;
    reason record;
    why text;
BEGIN
    SELECT * INTO seen FROM fanout.task WHERE id = p_task;
    IF cardinality(fanout.stuck_among(ARRAY[p_task], cutoff)) = 0 THEN
        RETURN NULL;
    END IF;

    SELECT * INTO t FROM fanout.task WHERE id = p_task FOR NO KEY UPDATE;
    IF (t.progress_at, t.state, t.finishing) IS DISTINCT FROM (seen.progress_at, seen.state, seen.finishing) THEN
        RETURN NULL;
    END IF;
    -- A claim does not touch the task's row, so look again once none can be under way.
    PERFORM fanout.lock_queue(t.queue);
    reason := fanout.reason_to_wait(t);
    IF reason.until >= cutoff THEN
        RETURN NULL;
    END IF;
    why := format('ended by the sweeper after no progress for %s s: %s', round(extract(epoch FROM moment - t.progress_at)), reason.trouble);
    IF t.finishing THEN
        DELETE FROM fanout.queue WHERE message_id IN (fanout.message_id(t.id, -2), fanout.message_id(t.id, -3));
        -- A retry hands these to on_item again.
        UPDATE fanout.outbox SET hook_error = why, due_at = NULL WHERE task_id = t.id AND due_at IS NOT NULL;
        UPDATE fanout.task SET finishing = false, finish_error = why WHERE id = t.id;
        PERFORM fanout.tell_parent(t) WHERE t.parent_id IS NOT NULL;
        PERFORM pg_notify('fanout_task', t.id::text);
    ELSE
        PERFORM fanout.force_close(t, why);
    END IF;
    RETURN why;
END $$;
