-- The sweeper's first look, at many tasks in one statement. It waits for no lock, and its repairs look again under one.

-- Whether a pending item from p_from up to p_upto has no message and waits for no subtask.
CREATE OR REPLACE FUNCTION fanout.lacks_children(p_task bigint, p_from integer, p_upto integer) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT position FROM fanout.item WHERE task_id = p_task AND position >= p_from AND position < p_upto AND state = 'pending'
        EXCEPT SELECT position FROM fanout.parked WHERE task_id = p_task
        EXCEPT
        SELECT position FROM fanout.queue
        WHERE message_id >= fanout.message_id(p_task, p_from) AND message_id < fanout.message_id(p_task, p_upto));
END $$;

-- Those of the tasks that have had neither progress nor a good reason to wait since p_cutoff.
-- A reason may be gone by the next sweep, so it is noted on the tasks that have one.
CREATE OR REPLACE FUNCTION fanout.stuck_among(p_tasks bigint[], p_cutoff timestamptz) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    ids bigint[];
    untils timestamptz[];
BEGIN
    SELECT array_agg(t.id), array_agg(r.until) INTO ids, untils
    FROM (
        SELECT t.id, t AS task FROM fanout.task t
        WHERE id = ANY (p_tasks) AND (closed_at IS NULL OR finishing) AND state <> 'paused' AND NOT clearing AND progress_at < p_cutoff
            -- Its subtasks are judged themselves.
            AND NOT EXISTS (SELECT FROM fanout.parked WHERE task_id = t.id)
        OFFSET 0) t, fanout.reason_to_wait(t.task) r;
    -- A backoff can take a read of all a task's messages to find, so that is done before any row is held.
    p_tasks := ARRAY(
        SELECT j.id FROM unnest(ids, untils) j(id, until)
        WHERE j.until < p_cutoff AND (SELECT waited_at >= p_cutoff FROM fanout.task WHERE id = j.id) IS NOT TRUE AND NOT EXISTS (
            SELECT FROM fanout.queue
            WHERE message_id >= fanout.message_id(j.id, 0) AND message_id <= fanout.message_id(j.id, -1)
                AND coalesce(due_at, mtime) >= p_cutoff));
    UPDATE fanout.task SET waited_at = greatest(waited_at, least(untils[array_position(ids, id)], moment))
    WHERE id = ANY (ARRAY(
        SELECT id FROM fanout.task WHERE id = ANY (ids) AND untils[array_position(ids, id)] >= p_cutoff FOR NO KEY UPDATE SKIP LOCKED));
    RETURN p_tasks;
END $$;

-- Those of the tasks that lack something or seem stuck, and those that have more than p_most items to look through.
CREATE OR REPLACE FUNCTION fanout.in_doubt(p_tasks bigint[], p_most integer, p_stuck_after float8) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    lacking bigint[] := ARRAY(
        SELECT id FROM fanout.task t
        WHERE id = ANY (p_tasks) AND (fanout.lack_of(t) IS NOT NULL OR CASE WHEN state IN ('processing', 'cancelling')
            THEN next_position > p_most OR fanout.lacks_children(id, 0, next_position) END));
BEGIN
    RETURN lacking || fanout.stuck_among(p_tasks, clock_timestamp() - fanout.seconds(p_stuck_after));
END $$;
