-- Keep a failed run of a task's message, and drop what that pushes out. The caller holds the task's row.
CREATE OR REPLACE FUNCTION fanout.record_failed_run(m fanout.queue, p_error text, p_traceback text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    kept CONSTANT integer := 20;
    newest integer;
BEGIN
    INSERT INTO fanout.failed_run (task_id, position, number, attempt, worker, error, traceback)
    VALUES (m.task_id, m.position,
        coalesce((SELECT max(number) FROM fanout.failed_run WHERE task_id = m.task_id AND position = m.position), 0) + 1, m.attempt,
        (SELECT host || ':' || pid FROM fanout.worker WHERE id = (SELECT worker_id FROM fanout.process WHERE id = m.owner)),
        coalesce(p_error, ''), p_traceback)
    RETURNING number INTO newest;
    IF newest > kept THEN
        DELETE FROM fanout.failed_run WHERE task_id = m.task_id AND position = m.position AND number <= newest - kept;
    END IF;
END $$;
