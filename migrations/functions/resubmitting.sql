-- A submission whose key is known gives its options to the task that has the key.

-- Rank the waiting items of a task and its descendants afresh, at another priority. The caller holds the task's row.
CREATE OR REPLACE FUNCTION fanout.set_priority(root fanout.task, p_priority integer) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    next_id bigint;
BEGIN
    FOR next_id IN SELECT id FROM fanout.tasks_of(root.id) ORDER BY id LOOP
        UPDATE fanout.task SET priority = p_priority WHERE id = next_id;
        PERFORM fanout.dispatch_afresh(next_id);
    END LOOP;
END $$;

-- A null leaves a bound as it is, and an empty budget removes the budget. A plain repeat takes no lock.
CREATE OR REPLACE FUNCTION fanout.resubmit_task(
    p_task bigint, p_priority integer, p_max_failed integer, p_max_failed_percent numeric, p_budget jsonb
) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    wanted jsonb := fanout.add_amounts(NULL, nullif(p_budget, '{}'));
    new_budget boolean;
    new_bound boolean;
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_task;
    new_budget := p_budget IS NOT NULL AND wanted IS DISTINCT FROM CASE WHEN wanted IS NULL THEN t.budget ELSE t.submitted_budget END;
    new_bound := num_nonnulls(p_max_failed, p_max_failed_percent) > 0
        AND (p_max_failed, p_max_failed_percent) IS DISTINCT FROM (t.max_failed, t.max_failed_percent);
    IF NOT FOUND OR NOT (new_budget OR new_bound OR p_priority <> t.priority) THEN
        RETURN;
    END IF;

    SELECT * INTO t FROM fanout.task WHERE id = p_task FOR NO KEY UPDATE;
    PERFORM fanout.log_action(t, 'submit', 'the task was submitted again, with another ' || concat_ws(', ',
        CASE WHEN new_budget THEN 'budget' END, CASE WHEN new_bound THEN 'max_failed' END, CASE WHEN p_priority <> t.priority THEN 'priority' END));
    UPDATE fanout.task SET max_failed = p_max_failed, max_failed_percent = p_max_failed_percent WHERE id = t.id AND new_bound;
    UPDATE fanout.task SET submitted_budget = wanted WHERE id = t.id AND new_budget;
    PERFORM fanout.set_budget(t.id, wanted) WHERE new_budget;
    PERFORM fanout.set_priority(t, p_priority) WHERE p_priority <> t.priority;
    -- A root that still runs may be about to hear that the old budget has paused a subtask.
    PERFORM fanout.restart_task(t.id) WHERE new_budget AND (t.state = 'processing' OR t.paused_by = 'budget')
        AND EXISTS (SELECT FROM fanout.tasks_of(t.id) WHERE state = 'paused' AND paused_by = 'budget');
    -- The new bounds may stop it at once.
    PERFORM fanout.advance_task(t.id, 0, 0, 0) WHERE t.closed_at IS NULL;
END $$;
