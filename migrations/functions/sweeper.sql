-- The sweeper's repairs and its retention. Its judgement of stuck tasks is in stuck.sql.

-- What a task as a whole lacks: a 'wake', its 'manager', its 'collector', its 'on_item', its 'on_finish', its 'close', or nothing.
CREATE OR REPLACE FUNCTION fanout.lack_of(t fanout.task) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN t.maps AND EXISTS (SELECT FROM fanout.unwoken(t.id)) THEN 'wake'
        WHEN t.has_on_item AND NOT fanout.has_message(t.id, -3) AND EXISTS (SELECT FROM fanout.outbox_rows(t.id, 1)) THEN 'on_item'
        WHEN t.has_requests AND NOT fanout.has_message(t.id, -6) AND fanout.needs_collector(t) THEN 'collector'
        WHEN t.finishing AND NOT (fanout.has_message(t.id, -2) OR fanout.has_message(t.id, -3) OR fanout.has_message(t.id, -6)) THEN 'on_finish'
        WHEN t.closed_at IS NOT NULL OR t.clearing OR fanout.has_message(t.id, -1) THEN NULL
        WHEN t.relisting THEN CASE WHEN t.state <> 'paused' THEN 'manager' END
        WHEN t.succeeded + t.failed + t.cancelled = t.total AND (t.frozen OR t.ending IS NOT NULL) THEN 'close'
        WHEN t.state = 'pending' OR (t.state = 'processing' AND t.next_position < t.total AND ((fanout.may_start(t)).under_way > 0) IS NOT TRUE)
            THEN 'manager'
    END
$$;

-- Make good what the task lacks, and return what that was. Like each repair, it locks only once it has seen a fault.
CREATE OR REPLACE FUNCTION fanout.repair_task(p_task bigint) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    lack text;
BEGIN
    IF (SELECT fanout.lack_of(task) FROM fanout.task WHERE id = p_task) IS NULL THEN
        RETURN NULL;
    END IF;
    SELECT * INTO t FROM fanout.task WHERE id = p_task FOR NO KEY UPDATE;
    lack := fanout.lack_of(t);
    IF lack IN ('manager', 'on_finish', 'on_item') THEN
        PERFORM fanout.enqueue_control(t, -array_position(ARRAY['manager', 'on_finish', 'on_item'], lack));
    ELSIF lack = 'collector' THEN
        PERFORM fanout.wake_collector(t);
    END IF;
    IF lack IS NOT NULL THEN
        PERFORM fanout.advance_task(t.id, 0, 0, (SELECT count(fanout.unpark(task_id, position, subtask_id))::integer FROM fanout.unwoken(t.id)));
    END IF;
    RETURN lack;
END $$;

-- Give a child to each pending item from p_from up to p_upto that has been dispatched and has none. Returns how many.
-- A cancelling task is sent back to clearing instead, which cancels those items.
CREATE OR REPLACE FUNCTION fanout.restore_children(p_task bigint, p_from integer, p_upto integer) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    added integer := 0;
BEGIN
    IF NOT fanout.lacks_children(p_task, p_from, p_upto) THEN
        RETURN 0;
    END IF;
    SELECT * INTO t FROM fanout.task WHERE id = p_task FOR NO KEY UPDATE;
    IF t.state = 'processing' THEN
        added := fanout.enqueue_children(t, p_from, least(p_upto, t.next_position),
            fanout.joining_rank(t.job, t.queue, t.priority, t.group_name));
        UPDATE fanout.task SET progress_at = clock_timestamp() WHERE id = t.id AND added > 0;
        PERFORM pg_notify('fanout_work', t.queue) WHERE added > 0;
    ELSIF t.state = 'cancelling' AND NOT t.clearing THEN
        UPDATE fanout.task SET clearing = true, next_position = p_from WHERE id = t.id;
    END IF;
    RETURN added;
END $$;

-- Put a failed item wherever an open task has lost a row, since it could never close without. Returns how many.
CREATE OR REPLACE FUNCTION fanout.replace_lost_items(p_task bigint, p_from integer, p_upto integer) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    added integer;
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_task AND frozen AND closed_at IS NULL FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN 0;
    END IF;
    INSERT INTO fanout.item (task_id, position, key, data, state, error)
    SELECT t.id, n, 'lost-' || n, 'null', 'failed', 'its row was deleted from the database'
    FROM generate_series(p_from, least(p_upto, t.total) - 1) n
    ON CONFLICT DO NOTHING;
    GET DIAGNOSTICS added = ROW_COUNT;
    RETURN added;
END $$;

-- Store counts that were taken from the rows with no lock. Every outcome moves `progress_at`, so they are still right
-- if that is as it was. Returns whether it stored them.
CREATE OR REPLACE FUNCTION fanout.store_counts(
    p_task bigint, p_progress_at timestamptz, p_succeeded integer, p_failed integer, p_cancelled integer
) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE fanout.task SET succeeded = p_succeeded, failed = p_failed, cancelled = p_cancelled
    WHERE id = p_task AND progress_at = p_progress_at AND (closed_at IS NULL OR p_succeeded + p_failed + p_cancelled = total);
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM fanout.advance_task(p_task, 0, 0, 0);
    RETURN true;
END $$;

-- Delete the next tasks past id p_after that ended before the cut-off, and return their ids.
-- The task's row goes first, so nobody can see or retry a task that has lost some of its items.
CREATE OR REPLACE FUNCTION fanout.discard_tasks(p_after bigint, p_cutoff timestamptz) RETURNS SETOF bigint
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    WITH gone AS (
        DELETE FROM fanout.task WHERE id = ANY (ARRAY(
            SELECT id FROM fanout.task t WHERE id > p_after AND parent_id IS NULL AND closed_at < p_cutoff AND NOT finishing
                AND NOT (maps AND EXISTS (SELECT FROM fanout.unfinished_below(t)))
            ORDER BY id LIMIT 100 FOR UPDATE SKIP LOCKED))
        RETURNING id, listed
    )
    INSERT INTO fanout.discarded SELECT id, listed FROM gone RETURNING task_id;
END $$;

-- Delete one batch of what discarded tasks left behind. Returns whether there was any.
CREATE OR REPLACE FUNCTION fanout.purge_discarded() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    d fanout.discarded;
    kept integer;
BEGIN
    -- The newest first, so that a task goes after its subtasks.
    SELECT * INTO d FROM fanout.discarded ORDER BY task_id DESC LIMIT 1 FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    WITH gone AS (
        DELETE FROM fanout.task WHERE id = ANY (ARRAY(SELECT id FROM fanout.task WHERE parent_id = d.task_id ORDER BY id LIMIT 1000 FOR UPDATE))
        RETURNING id, listed
    )
    INSERT INTO fanout.discarded SELECT id, listed FROM gone;
    IF FOUND THEN
        RETURN true;
    END IF;
    DELETE FROM fanout.cache WHERE ctid = ANY (ARRAY(SELECT ctid FROM fanout.cache WHERE task_id = d.task_id LIMIT 1000 FOR UPDATE SKIP LOCKED));
    IF EXISTS (SELECT FROM fanout.cache WHERE task_id = d.task_id) THEN
        RETURN true;
    END IF;
    -- Fewer than other batches, since a result can be megabytes.
    kept := greatest(d.remaining - 1000, 0);
    DELETE FROM fanout.item WHERE task_id = d.task_id AND position >= kept AND position < d.remaining;
    DELETE FROM fanout.step WHERE task_id = d.task_id AND position >= kept AND position < d.remaining;
    DELETE FROM fanout.request WHERE task_id = d.task_id AND position >= kept AND position < d.remaining;
    DELETE FROM fanout.spending WHERE task_id = d.task_id AND position >= kept AND position < d.remaining;
    DELETE FROM fanout.failed_run WHERE task_id = d.task_id AND position >= kept AND position < d.remaining;
    IF kept > 0 THEN
        UPDATE fanout.discarded SET remaining = kept WHERE task_id = d.task_id;
    ELSE
        DELETE FROM fanout.step WHERE task_id = d.task_id;
        DELETE FROM fanout.spending WHERE task_id = d.task_id;
        DELETE FROM fanout.reservation WHERE root_id = d.task_id;
        DELETE FROM fanout.request WHERE task_id = d.task_id;
        DELETE FROM fanout.provider_order WHERE root_id = d.task_id;
        DELETE FROM fanout.outbox WHERE task_id = d.task_id;
        DELETE FROM fanout.parked WHERE task_id = d.task_id;
        DELETE FROM fanout.queue WHERE message_id BETWEEN fanout.message_id(d.task_id, 0) AND fanout.message_id(d.task_id, -1);
        DELETE FROM fanout.failed_run WHERE task_id = d.task_id;
        DELETE FROM fanout.event WHERE task_id = d.task_id;
        DELETE FROM fanout.discarded WHERE task_id = d.task_id;
        PERFORM fanout.forget_errors_of(d.task_id);
    END IF;
    RETURN true;
END $$;

-- Delete the next ordinary messages from id p_from on that ended before the cut-off and hold no live result.
CREATE OR REPLACE FUNCTION fanout.discard_messages(p_from uuid, p_cutoff timestamptz, OUT deleted integer, OUT last_id uuid)
LANGUAGE plpgsql AS $$
DECLARE
    ids uuid[] := ARRAY(
        SELECT message_id FROM fanout.queue
        WHERE message_id >= p_from AND state IN ('done', 'rejected') AND mtime < p_cutoff
            AND (result_ttl > clock_timestamp()) IS NOT TRUE
        ORDER BY message_id LIMIT 1000 FOR UPDATE SKIP LOCKED);
BEGIN
    DELETE FROM fanout.queue WHERE message_id = ANY (ids);
    deleted := cardinality(ids);
    last_id := ids[deleted];
END $$;
