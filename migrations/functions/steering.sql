-- Pausing, stopping and restarting a task. Unless it says otherwise, each function expects its caller to hold the task's row.

-- Delete one batch of an unfinished listing. Returns whether more is left.
CREATE OR REPLACE FUNCTION fanout.discard_listed(p_task bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    kept integer;
BEGIN
    UPDATE fanout.task SET listed = greatest(listed - 5000, 0) WHERE id = p_task AND NOT frozen RETURNING listed INTO kept;
    DELETE FROM fanout.item WHERE task_id = p_task AND position >= kept AND position < kept + 5000;
    RETURN coalesce(kept > 0, false);
END $$;

-- Remove one batch of a paused or cancelling task's waiting messages, and cancel their items if it is cancelling.
-- An item that waits for a subtask is cancelled once that has ended. Takes the task's row itself.
-- Returns whether more is left. A task that maps stays `clearing`, for the sake of its descendants.
CREATE OR REPLACE FUNCTION fanout.clear_batch(p_task bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    upto integer;
    more boolean := false;
    stopped integer[] := '{}';
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_task FOR NO KEY UPDATE;
    IF NOT FOUND OR NOT t.clearing THEN
        RETURN false;
    END IF;
    upto := least(t.next_position + 5000, t.total);
    IF t.frozen THEN
        more := upto < t.total;
        DELETE FROM fanout.queue
        WHERE message_id >= fanout.message_id(t.id, t.next_position) AND message_id < fanout.message_id(t.id, upto)
            AND (owner IS NULL OR reserved);
        IF t.state = 'cancelling' THEN
            WITH cancelled AS (
                UPDATE fanout.item SET state = 'cancelled', due_at = NULL
                WHERE task_id = t.id AND position >= t.next_position AND position < upto AND state = 'pending'
                    AND position NOT IN (SELECT position FROM fanout.parked WHERE task_id = t.id)
                    AND position NOT IN (
                        SELECT position FROM fanout.queue
                        WHERE message_id >= fanout.message_id(t.id, t.next_position) AND message_id < fanout.message_id(t.id, upto))
                RETURNING position)
            SELECT ARRAY(SELECT position FROM cancelled) INTO stopped;
            PERFORM fanout.note_outcomes(t.id, stopped);
        END IF;
    ELSIF t.state = 'cancelling' THEN
        more := fanout.discard_listed(t.id);
    END IF;
    UPDATE fanout.task SET next_position = upto, clearing = more OR maps WHERE id = t.id;
    PERFORM fanout.advance_task(t.id, 0, 0, cardinality(stopped));
    RETURN more;
END $$;

-- Carry on with a pause or a cancel, in a transaction of its own: first the task's messages, and then its descendants.
-- Returns whether more is left.
CREATE OR REPLACE FUNCTION fanout.clear_task(p_task bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
BEGIN
    IF fanout.clear_batch(p_task) THEN
        RETURN true;
    END IF;
    SELECT * INTO t FROM fanout.task WHERE id = p_task AND clearing;
    IF NOT FOUND THEN
        RETURN false;
    ELSIF fanout.halt_below(t) THEN
        RETURN true;
    END IF;
    UPDATE fanout.task SET clearing = false WHERE id = t.id;
    RETURN false;
END $$;

-- Start to end an open task as 'failed' or 'cancelled'. Its manager is revoked, and its running items finish.
CREATE OR REPLACE FUNCTION fanout.stop_task(p_task bigint, p_ending text, p_error text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
BEGIN
    UPDATE fanout.task SET
        state = 'cancelling', ending = p_ending, error = p_error, relisting = false,
        clearing = true, next_position = 0, last_event = last_event + 1
    WHERE id = p_task AND state IN ('pending', 'processing', 'paused') RETURNING * INTO t;
    IF FOUND THEN
        DELETE FROM fanout.queue WHERE message_id = fanout.message_id(t.id, -1);
        PERFORM fanout.announce_state(t);
        PERFORM pg_notify('fanout_stop', t.id::text);
        PERFORM fanout.wake_collector(t) WHERE t.has_requests;
        PERFORM fanout.clear_batch(t.id);
    END IF;
END $$;

-- A paused task has no waiting messages: resuming dispatches them again, ranked afresh.
-- A pause with a reason is the task's own doing, unless p_asked.
CREATE OR REPLACE FUNCTION fanout.pause_task(p_task bigint, p_reason text, p_asked boolean DEFAULT false) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
BEGIN
    UPDATE fanout.task SET
        state = 'paused', stopped_at = clock_timestamp(), error = p_reason, clearing = true, next_position = 0, last_event = last_event + 1
    WHERE id = p_task AND state IN ('pending', 'processing') RETURNING * INTO t;
    IF FOUND THEN
        DELETE FROM fanout.queue WHERE message_id = fanout.message_id(t.id, -1) AND (owner IS NULL OR reserved);
        PERFORM fanout.announce_state(t);
        -- What paused one subtask, such as a revoked key, would pause the others one by one.
        PERFORM fanout.tell_parent(t) WHERE t.parent_id IS NOT NULL AND p_reason IS NOT NULL;
        IF p_reason IS NOT NULL AND NOT p_asked AND t.parent_id IS NULL
            AND (t.has_on_pause OR EXISTS (SELECT FROM fanout.job WHERE name = t.job AND has_on_pause))
        THEN
            UPDATE fanout.task SET pauses = pauses + 1 WHERE id = t.id RETURNING * INTO t;
            PERFORM fanout.enqueue_control(t, -5);
        END IF;
        PERFORM fanout.clear_batch(t.id);
    END IF;
END $$;

-- Hand a paused task to a manager, which dispatches every pending item. A closed one comes through fanout.count_edit.
-- A sample that has ended holds again, unless the caller has cleared `sampled`, as only a user's resume does.
CREATE OR REPLACE FUNCTION fanout.restart_one(p_task bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
BEGIN
    UPDATE fanout.task SET
        state = CASE WHEN frozen AND started_at IS NOT NULL THEN 'processing' ELSE 'pending' END,
        error = NULL, result = NULL, finish_error = NULL, finishing = false, paused_by = NULL, stopped_at = NULL,
        sample = CASE WHEN sampled THEN first_sample ELSE sample END, sampled = false,
        stopped_for = stopped_for + CASE WHEN started_at IS NULL OR stopped_at IS NULL THEN interval '0'
            ELSE clock_timestamp() - greatest(stopped_at, started_at) END,
        clearing = false, next_position = 0, last_rank = 0, progress_at = clock_timestamp(), last_event = last_event + 1
    WHERE id = p_task RETURNING * INTO t;
    PERFORM fanout.enqueue_control(t, -1);
    PERFORM fanout.wake_collector(t) WHERE t.has_requests;
    PERFORM fanout.announce_state(t);
END $$;

-- The same for a task and its paused descendants. The caller holds the task's row, and no later one.
CREATE OR REPLACE FUNCTION fanout.restart_task(p_task bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    root bigint := (SELECT coalesce(root_id, id) FROM fanout.task WHERE id = p_task AND maps);
    next_id bigint := p_task;
BEGIN
    -- Each is looked for afresh: until a task is locked, it may be pausing those below it.
    WHILE next_id IS NOT NULL LOOP
        PERFORM FROM fanout.task WHERE id = next_id AND state = 'paused' FOR NO KEY UPDATE;
        IF FOUND THEN
            PERFORM fanout.restart_one(next_id);
        END IF;
        next_id := (
            SELECT id FROM fanout.task
            WHERE root_id = root AND (closed_at IS NULL OR finishing) AND id > next_id AND p_task = ANY (ancestors) AND state = 'paused'
            ORDER BY id LIMIT 1);
    END LOOP;
END $$;

-- A user's pause, resume, cancel, retry, or retry_failures, which leaves cancelled items alone. Takes the task's row itself.
-- Returns the state that it found (null for no such task) and whether that state allows the action.
-- An action whose aim already holds is allowed, and does nothing. p_refresh is for a retry.
CREATE OR REPLACE FUNCTION fanout.control_task(
    p_task bigint, p_action text, p_refresh text[] DEFAULT NULL, OUT found_state text, OUT allowed boolean
)
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    retrying boolean := p_action IN ('retry', 'retry_failures');
BEGIN
    PERFORM fanout.lock_edits(p_task) WHERE retrying;
    SELECT * INTO t FROM fanout.task WHERE id = p_task FOR NO KEY UPDATE;
    found_state := t.state;
    allowed := CASE WHEN retrying THEN t.closed_at IS NOT NULL ELSE p_action = 'cancel' OR t.state <> 'cancelling' END;
    IF NOT FOUND OR NOT allowed THEN
        RETURN;
    END IF;
    IF p_action IN ('pause', 'cancel') THEN
        -- Waits out a claim that is under way, so that none can commit after this returns.
        PERFORM fanout.lock_queue(t.queue);
    END IF;
    IF p_action = 'pause' AND t.state IN ('pending', 'processing') THEN
        PERFORM fanout.log_action(t, 'pause', 'the task was paused');
        PERFORM fanout.pause_task(t.id, NULL);
    ELSIF p_action = 'cancel' AND t.state IN ('pending', 'processing', 'paused') THEN
        PERFORM fanout.log_action(t, 'cancel', 'the task was cancelled');
        PERFORM fanout.stop_task(t.id, 'cancelled', NULL);
    ELSIF p_action = 'resume' AND t.closed_at IS NULL THEN
        PERFORM fanout.log_action(t, 'resume', 'the task was resumed') WHERE t.state = 'paused';
        UPDATE fanout.task SET sampled = false WHERE id = t.id AND sampled;
        PERFORM fanout.restart_task(t.id);
    ELSIF retrying THEN
        PERFORM fanout.retry_task(t, p_action = 'retry', p_refresh);
    END IF;
END $$;
