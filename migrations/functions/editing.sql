-- Changing a task after its submission. Each entry point takes its own locks, and replies with a `refusal` (see
-- fanout.edit_refusal) or else with how many items it `changed`.
--
-- An edit may write millions of rows, and settling must not wait for that. So it first writes, under the task's edit lock
-- alone, rows that nothing else writes: new items, and items that have an outcome. It takes the task's row only to count them.
-- If it must refuse by then, it undoes those rows by raising FAN01 and catching it.

-- Why a task cannot be edited now: it is 'missing', 'cancelling' or still 'listing'. Null if it can.
CREATE OR REPLACE FUNCTION fanout.edit_refusal(t fanout.task) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN t.id IS NULL THEN 'missing' WHEN t.state = 'cancelling' THEN 'cancelling'
        WHEN NOT t.frozen AND t.closed_at IS NULL THEN 'listing' END
$$;

-- Count p_added new items, and the outcomes that have been taken back, and see that the pending items from position
-- p_from on get to run. A closed task reopens, and a paused one stays paused. The caller holds the task's row.
CREATE OR REPLACE FUNCTION fanout.count_edit(
    p_task bigint, p_from integer, p_added integer, p_succeeded integer, p_failed integer, p_cancelled integer
) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    closed boolean := (SELECT closed_at IS NOT NULL FROM fanout.task WHERE id = p_task);
BEGIN
    UPDATE fanout.task SET
        total = total + p_added, listed = listed + p_added, added_items = added_items + p_added, frozen = frozen OR p_added > 0,
        succeeded = succeeded - p_succeeded, failed = failed - p_failed, cancelled = cancelled - p_cancelled,
        failed_before = CASE WHEN closed THEN failed - p_failed ELSE greatest(failed_before - p_failed, 0) END,
        -- A closed task becomes a paused one, and is resumed below.
        state = CASE WHEN closed THEN 'paused' ELSE state END, stopped_at = coalesce(stopped_at, closed_at), closed_at = NULL,
        reopened_at = CASE WHEN closed THEN clock_timestamp() ELSE reopened_at END,
        queue = CASE WHEN closed THEN fanout.queue_for(job, queue) ELSE queue END,
        progress_at = clock_timestamp()
    WHERE id = p_task RETURNING * INTO t;
    PERFORM fanout.list_earlier_subtasks(t.id) WHERE t.maps AND p_succeeded + p_failed + p_cancelled > 0;
    IF closed THEN
        DELETE FROM fanout.queue WHERE message_id = fanout.message_id(t.id, -2);
        PERFORM fanout.restart_task(t.id);
    ELSIF t.state = 'paused' THEN
        RETURN;
    END IF;
    -- Which items are in a sample depends on the total.
    UPDATE fanout.task SET next_position = CASE WHEN sample IS NOT NULL THEN 0 WHEN closed THEN p_from ELSE least(next_position, p_from) END
    WHERE id = t.id;
    PERFORM fanout.enqueue_control(t, -1);
END $$;

-- Make the items at p_positions pending, with fresh retries, if they have an outcome. Returns those, and what they had.
CREATE OR REPLACE FUNCTION fanout.take_back(
    p_task bigint, p_positions integer[], OUT positions integer[], OUT succeeded integer, OUT failed integer, OUT cancelled integer
)
LANGUAGE plpgsql AS $$
BEGIN
    WITH ended AS MATERIALIZED (
        SELECT i.* FROM unnest(p_positions) p, LATERAL (
            SELECT ctid AS address, position, state FROM fanout.item WHERE task_id = p_task AND position = p LIMIT 1) i
        WHERE i.state <> 'pending'
    ), reset AS (
        UPDATE fanout.item SET
            state = 'pending', result = NULL, previous_result = coalesce(result, previous_result), error = NULL,
            attempts = 0, retries = 0, deferrals = 0, due_at = NULL, refresh = NULL, revived_at = clock_timestamp()
        FROM ended WHERE ctid = ended.address
    )
    SELECT coalesce(array_agg(position ORDER BY position), '{}'), count(*) FILTER (WHERE state = 'succeeded'),
        count(*) FILTER (WHERE state = 'failed'), count(*) FILTER (WHERE state = 'cancelled')
    INTO positions, succeeded, failed, cancelled FROM ended;
END $$;

-- Refresh steps in the parts that these items of a root will run again: those of its subtasks that have not succeeded.
-- The caller holds the root's row.
CREATE OR REPLACE FUNCTION fanout.refresh_parts(t fanout.task, p_positions integer[], p_refresh text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    subtask bigint;
BEGIN
    FOR subtask IN
        WITH RECURSIVE below(id) AS (
            SELECT id FROM fanout.task
            WHERE t.maps AND p_refresh IS NOT NULL AND parent_id = t.id AND (ancestor_positions[1] IN (SELECT unnest(p_positions))) IS TRUE
            UNION ALL SELECT s.id FROM below JOIN fanout.task s ON s.parent_id = below.id)
        SELECT id FROM below ORDER BY id
    LOOP
        PERFORM FROM fanout.task WHERE id = subtask AND succeeded < total FOR NO KEY UPDATE;
        CONTINUE WHEN NOT FOUND;
        PERFORM fanout.refresh_steps(subtask, ARRAY(SELECT position FROM fanout.item WHERE task_id = subtask AND state <> 'succeeded'), p_refresh);
    END LOOP;
END $$;

-- Take back the outcomes of the items at p_positions. Each of them is to compute the steps in p_refresh afresh.
CREATE OR REPLACE FUNCTION fanout.redo_items(p_task bigint, p_positions integer[], p_refresh text[], OUT refusal text, OUT changed integer)
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    undone record;
BEGIN
    PERFORM fanout.lock_edits(p_task);
    undone := fanout.take_back(p_task, p_positions);
    PERFORM fanout.refresh_steps(p_task, undone.positions, p_refresh);

    SELECT * INTO t FROM fanout.task WHERE id = p_task FOR NO KEY UPDATE;
    refusal := fanout.edit_refusal(t);
    IF refusal IS NOT NULL THEN
        RAISE SQLSTATE 'FAN01';
    END IF;
    PERFORM fanout.refresh_parts(t, p_positions, p_refresh);
    PERFORM fanout.refresh_steps(p_task, ARRAY(SELECT unnest(p_positions) EXCEPT SELECT unnest(undone.positions)), p_refresh)
    WHERE p_refresh IS NOT NULL;
    changed := cardinality(undone.positions);
    PERFORM fanout.log_action(t, 'redo', fanout.will_run_again(changed, p_refresh));
    IF changed > 0 THEN
        PERFORM fanout.count_edit(t.id, undone.positions[1], 0, undone.succeeded, undone.failed, undone.cancelled);
    END IF;
EXCEPTION WHEN SQLSTATE 'FAN01' THEN
END $$;

CREATE OR REPLACE FUNCTION fanout.will_run_again(p_items integer, p_refresh text[]) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT fanout.items_in_words(p_items) || ' will run again' || coalesce(', refreshing ' || left(array_to_string(p_refresh, ', '), 1000), '')
$$;

-- Reopen a closed task for its failed items, a failed listing or on_finish, and with p_cancelled for its cancelled items.
-- They compute the steps in p_refresh afresh. The caller holds the task's edit lock and its row.
CREATE OR REPLACE FUNCTION fanout.retry_task(t fanout.task, p_cancelled boolean, p_refresh text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    revived integer := CASE WHEN p_cancelled THEN t.cancelled ELSE 0 END;
    positions integer[];
BEGIN
    IF t.failed + revived = 0 AND t.finish_error IS NULL AND t.relist_error IS NULL
        AND (t.state = 'completed' OR (NOT p_cancelled AND (t.frozen OR t.state = 'cancelled')))
    THEN
        RETURN;
    END IF;
    PERFORM fanout.log_action(t, 'retry', fanout.will_run_again(t.failed + revived, p_refresh));
    PERFORM fanout.retry_on_item(t);
    WITH reset AS (
        UPDATE fanout.item SET state = 'pending', error = NULL, attempts = 0, retries = 0, deferrals = 0, due_at = NULL, revived_at = clock_timestamp()
        WHERE task_id = t.id AND state <> 'succeeded' AND (p_cancelled OR state <> 'cancelled') RETURNING position)
    SELECT array_agg(position) INTO positions FROM reset WHERE p_refresh IS NOT NULL;
    PERFORM fanout.refresh_parts(t, positions, p_refresh);
    -- With the steps of its on_finish.
    PERFORM fanout.refresh_steps(t.id, positions || -2, p_refresh);
    UPDATE fanout.task SET relisting = true, relist_error = NULL WHERE id = t.id AND relist_error IS NOT NULL;
    PERFORM fanout.count_edit(t.id, 0, 0, 0, t.failed, revived);
END $$;

-- Remove a task that has ended from view, and leave its rows to fanout.purge_discarded.
-- `refusal` is 'missing', 'subtask', 'finishing' or the state of an open task.
CREATE OR REPLACE FUNCTION fanout.delete_task(p_task bigint, OUT refusal text, OUT changed integer)
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
BEGIN
    PERFORM fanout.lock_edits(p_task);
    SELECT * INTO t FROM fanout.task WHERE id = p_task FOR UPDATE;
    refusal := CASE WHEN NOT FOUND THEN 'missing' WHEN t.parent_id IS NOT NULL THEN 'subtask' WHEN t.closed_at IS NULL THEN t.state
        WHEN t.finishing OR EXISTS (SELECT FROM fanout.unfinished_below(t)) THEN 'finishing' END;
    IF refusal IS NULL THEN
        DELETE FROM fanout.task WHERE id = t.id;
        INSERT INTO fanout.discarded VALUES (t.id, t.listed);
        PERFORM pg_notify('fanout_task', t.id::text);
        changed := t.total;
    END IF;
END $$;

-- Give a new task another's items from position p_from up to p_upto, with no outcomes. They end early with the one
-- that passes 64 MiB. Returns how many there were, or 0 if some are gone.
CREATE OR REPLACE FUNCTION fanout.copy_items(p_task bigint, p_source bigint, p_from integer, p_upto integer) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    copied integer;
BEGIN
    WITH made AS (
        INSERT INTO fanout.item (task_id, position, key, data, data_bytes)
        SELECT p_task, position, key, data, data_bytes FROM (
            SELECT position, key, data, data_bytes,
                sum(data_bytes) OVER (ORDER BY position ROWS UNBOUNDED PRECEDING) - coalesce(data_bytes, 0) AS bytes_before
            FROM fanout.item WHERE task_id = p_source AND position >= p_from AND position < p_upto) sized
        WHERE coalesce(bytes_before, 0) < 64 * 1024 * 1024 ORDER BY position
        RETURNING position)
    SELECT CASE WHEN max(position) = p_from + count(*) - 1 THEN count(*) ELSE 0 END INTO copied FROM made;
    RETURN copied;
END $$;
