-- The manager's writes. Each can be repeated after a lost reply, and returns null once its claim no longer stands.

CREATE OR REPLACE FUNCTION fanout.lock_for_manager(p_task bigint, p_token bigint) RETURNS fanout.task
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_task FOR NO KEY UPDATE;
    PERFORM FROM fanout.queue WHERE message_id = fanout.message_id(p_task, -1) AND token = p_token;
    RETURN CASE WHEN FOUND THEN t END;
END $$;

-- Delete one batch of what an earlier manager had listed. Returns whether more is left.
CREATE OR REPLACE FUNCTION fanout.restart_listing(p_task bigint, p_token bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF (fanout.lock_for_manager(p_task, p_token)).id IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN fanout.discard_listed(p_task);
END $$;

-- Store listed items from position p_start on. The last batch fixes the total, and closes an empty task.
CREATE OR REPLACE FUNCTION fanout.store_listed(
    p_task bigint, p_token bigint, p_start integer, p_keys text[], p_data json[], p_last boolean
) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task := fanout.lock_for_manager(p_task, p_token);
    upto integer := p_start + cardinality(p_keys);
BEGIN
    IF t.id IS NULL OR t.listed < p_start THEN
        RETURN NULL;
    ELSIF t.listed = p_start AND NOT t.frozen THEN
        PERFORM fanout.insert_items(t.id, p_start, p_keys, p_data);
        UPDATE fanout.task SET listed = upto, frozen = p_last, total = CASE WHEN p_last THEN upto ELSE 0 END WHERE id = t.id;
        PERFORM fanout.advance_task(t.id, 0, 0, 0);
    END IF;
    RETURN true;
END $$;

-- Enqueue a child for each pending item from p_from up to p_upto that has none. The caller holds the task's row.
-- Returns how many it enqueued, and leaves announcing them to the caller.
CREATE OR REPLACE FUNCTION fanout.enqueue_children(t fanout.task, p_from integer, p_upto integer, p_after_rank bigint) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    actor text := fanout.awaited_actor(t, t.job || '.child');
    turns_as text := fanout.group_of(t);
    ready_at timestamptz := clock_timestamp();
    added integer;
BEGIN
    INSERT INTO fanout.queue (message_id, queue_name, actor_name, task_id, position, priority, rank, due_at, attempt, deferrals, mtime,
        group_name)
    SELECT fanout.message_id(t.id, position), t.queue, actor, t.id, position, t.priority,
        p_after_rank + row_number() OVER (ORDER BY position), due_at, retries + 1, deferrals, ready_at, turns_as
    FROM fanout.item
    WHERE task_id = t.id AND position >= p_from AND position < p_upto AND state = 'pending'
        AND fanout.in_sample(t, position)
        AND position NOT IN (
            SELECT position FROM fanout.queue
            WHERE message_id >= fanout.message_id(t.id, p_from) AND message_id < fanout.message_id(t.id, p_upto));
    GET DIAGNOSTICS added = ROW_COUNT;
    RETURN added;
END $$;

-- Dispatch the next batch of a task whose row the caller holds. Returns how many positions are left to dispatch.
-- Settling waits for that row, so a batch is small. A task that maps needs no manager for the rest: each settle
-- dispatches what its window has room for.
CREATE OR REPLACE FUNCTION fanout.dispatch_batch(t fanout.task, p_size integer) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    upto integer := least(t.next_position + p_size, t.total);
    after_rank bigint;
    added integer;
    starts boolean := t.state = 'pending';
BEGIN
    IF t.state NOT IN ('pending', 'processing') OR NOT t.frozen THEN
        RETURN 0;
    END IF;
    IF t.maps THEN
        upto := fanout.window_end(t, p_size);
        IF upto = t.next_position AND NOT starts THEN
            RETURN 0;
        END IF;
    END IF;
    after_rank := greatest(t.last_rank, CASE WHEN t.parent_id IS NULL THEN fanout.joining_rank(t.job, t.queue, t.priority, t.group_name)
        ELSE (SELECT fanout.subtask_rank(parent, t.job, t.queue, t.id) FROM fanout.task parent WHERE id = t.parent_id) END);
    added := fanout.enqueue_children(t, t.next_position, upto, after_rank);
    PERFORM pg_notify('fanout_work', t.queue) WHERE added > 0;
    UPDATE fanout.task SET
        state = 'processing', next_position = upto, last_rank = after_rank + added, last_event = last_event + starts::integer,
        started_at = coalesce(started_at, clock_timestamp()), progress_at = clock_timestamp()
    WHERE id = t.id RETURNING * INTO t;
    IF starts THEN
        PERFORM fanout.announce_state(t);
    END IF;
    RETURN CASE WHEN t.maps THEN 0 ELSE t.total - upto END;
END $$;

CREATE OR REPLACE FUNCTION fanout.dispatch(p_task bigint, p_token bigint) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task := fanout.lock_for_manager(p_task, p_token);
BEGIN
    RETURN CASE WHEN t.id IS NOT NULL THEN fanout.dispatch_batch(t, 1000) END;
END $$;
