-- Replace an item's correction, unless that or its data has changed since the caller read them. Returns whether it did.
CREATE OR REPLACE FUNCTION fanout.correct_item(
    p_task bigint, p_position integer, p_version integer, p_before text, p_after json, p_line text
) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
BEGIN
    PERFORM fanout.lock_edits(p_task);
    SELECT * INTO t FROM fanout.task WHERE id = p_task FOR NO KEY UPDATE;
    UPDATE fanout.item SET correction = p_after
    WHERE task_id = t.id AND position = p_position AND version = p_version AND correction::text IS NOT DISTINCT FROM p_before;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM fanout.log_action(t, 'correct', p_line);
    RETURN true;
END $$;
