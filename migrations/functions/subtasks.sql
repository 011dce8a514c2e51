-- Subtasks. A task's row may be held while a descendant's is taken, since that has a higher id, and never the reverse.
-- So a subtask tells its parent of its end with a message, at position -4, whose settling holds the parent's row.
-- A settle may already hold later rows, so it never goes down the tree either: it leaves that to fanout.clear_task.

CREATE OR REPLACE FUNCTION fanout.root_of(t fanout.task) RETURNS fanout.task
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT root FROM fanout.task root WHERE id = t.root_id);
END $$;

-- The key of the item that a subtask serves. As a subquery it would be planned anew for every reading of a status.
CREATE OR REPLACE FUNCTION fanout.parent_item(t fanout.task) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT key FROM fanout.item WHERE task_id = t.parent_id AND position = t.ancestor_positions[cardinality(t.ancestors)]);
END $$;

-- A task's descendants that are open, or whose on_finish has not ended, in the order of locking.
CREATE OR REPLACE FUNCTION fanout.unfinished_below(t fanout.task) RETURNS SETOF fanout.task
LANGUAGE sql STABLE AS $$
    SELECT * FROM fanout.task
    WHERE root_id = coalesce(t.root_id, t.id) AND (closed_at IS NULL OR finishing) AND t.id = ANY (ancestors) ORDER BY id
$$;

-- The rank after which a subtask's children join the turns of their root's group. Subtasks of one depth go one after the
-- other, so that the first parents end while later ones have not begun.
CREATE OR REPLACE FUNCTION fanout.subtask_rank(parent fanout.task, p_job text, p_queue text, p_before bigint) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    root bigint := coalesce(parent.root_id, parent.id);
BEGIN
    RETURN greatest(fanout.joining_rank(p_job, p_queue, parent.priority, fanout.group_or_own(parent)), (
        SELECT last_rank FROM fanout.task
        WHERE root_id = root AND (closed_at IS NULL OR finishing) AND id < p_before AND queue = p_queue AND state = 'processing'
            AND cardinality(ancestors) = coalesce(cardinality(parent.ancestors), 0) + 1
        ORDER BY id DESC LIMIT 1));
END $$;

-- Record a subtask that this transaction has submitted as a step of its parent item. It raises FAN02, and so undoes the
-- submission, unless the claim stands, the parent runs, and the item has no such step yet.
CREATE OR REPLACE FUNCTION fanout.attach_subtask(p_subtask bigint, p_task bigint, p_position integer, p_token bigint, p_step text)
RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
BEGIN
    -- What depends on it commits later, and does wait for the disk. Siblings need not queue behind this commit.
    SET LOCAL synchronous_commit = off;
    SELECT * INTO t FROM fanout.task WHERE id = p_task FOR NO KEY UPDATE;
    INSERT INTO fanout.step (task_id, position, name, value)
    SELECT task_id, position, p_step, to_json(p_subtask::text) FROM fanout.queue
    WHERE message_id = fanout.message_id(p_task, p_position) AND token = p_token AND t.state = 'processing'
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RAISE SQLSTATE 'FAN02';
    END IF;
    IF NOT t.maps THEN
        UPDATE fanout.task SET maps = true WHERE id = t.id;
        -- It is paced from now on, or every item would make its subtask before the first had ended.
        PERFORM fanout.dispatch_afresh(t.id) WHERE t.total > fanout.most_waiting() AND NOT fanout.is_paced(t);
    END IF;
    RETURN p_subtask;
END $$;

-- Whether a subtask's parent item has been retried or redone since the subtask last opened.
CREATE OR REPLACE FUNCTION fanout.predates_retry(s fanout.task) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(s.reopened_at, s.created_at) < (
        SELECT revived_at FROM fanout.item WHERE task_id = s.parent_id AND position = s.ancestor_positions[cardinality(s.ancestors)]);
END $$;

-- Whether a subtask has ended, or null if there is none. One that did not succeed is retried first, if it predates a
-- retry: it may have been cancelling still at that moment.
CREATE OR REPLACE FUNCTION fanout.subtask_ended(p_subtask bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    s fanout.task;
BEGIN
    SELECT * INTO s FROM fanout.task WHERE id = p_subtask;
    IF s.closed_at IS NOT NULL AND fanout.predates_retry(s) THEN
        PERFORM fanout.lock_edits(s.id);
        PERFORM FROM fanout.task WHERE id = s.parent_id AND state = 'processing' FOR NO KEY UPDATE;
        IF NOT FOUND THEN
            RAISE SQLSTATE 'FAN02';
        END IF;
        UPDATE fanout.task SET script_only = false WHERE id = s.id AND NOT (SELECT script_only FROM fanout.task WHERE id = s.parent_id);
        PERFORM fanout.control_task(s.id, 'retry');
        SELECT * INTO s FROM fanout.task WHERE id = p_subtask;
    END IF;
    RETURN CASE WHEN s.id IS NOT NULL THEN s.closed_at IS NOT NULL AND NOT s.finishing END;
END $$;

-- Have an item wait for its subtask, unless that has ended. Returns whether it waits. The caller holds the task's row.
CREATE OR REPLACE FUNCTION fanout.park(m fanout.queue, p_subtask bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO fanout.parked SELECT m.task_id, m.position, id FROM fanout.task WHERE id = p_subtask AND (closed_at IS NULL OR finishing)
    ON CONFLICT (task_id, position) DO UPDATE SET subtask_id = excluded.subtask_id;
    RETURN FOUND;
END $$;

-- Tell a subtask's parent that it has ended, or that it has paused for a reason. Each call makes a message of its own.
CREATE OR REPLACE FUNCTION fanout.tell_parent(s fanout.task) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    queue text;
BEGIN
    INSERT INTO fanout.queue (message_id, queue_name, actor_name, task_id, position, priority, rank, message)
    SELECT fanout.wake_id(p.id, nextval('fanout.claim_token')), p.queue, fanout.awaited_actor(p, p.job || '.wake'),
        p.id, -4, p.priority, p.id, to_json(s.id)
    FROM fanout.task p WHERE p.id = s.parent_id RETURNING queue_name INTO queue;
    PERFORM pg_notify('fanout_work', queue) WHERE queue IS NOT NULL;
END $$;

-- It lies among the task's other control messages.
CREATE OR REPLACE FUNCTION fanout.wake_id(p_task bigint, p_number bigint) RETURNS uuid
LANGUAGE sql IMMUTABLE AS $$ SELECT fanout.message_id(p_task, (-10 - p_number % 2000000000)::integer) $$;

-- Let an item go on whose subtask has ended, or cancel it if its task is cancelling. Returns 'cancelled' if it did that.
-- The caller holds the task's row.
CREATE OR REPLACE FUNCTION fanout.unpark(p_task bigint, p_position integer, p_subtask bigint) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    id uuid := fanout.message_id(p_task, p_position);
    queue text;
BEGIN
    DELETE FROM fanout.parked WHERE task_id = p_task AND position = p_position AND subtask_id = p_subtask;
    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF (SELECT state FROM fanout.task t WHERE t.id = p_task) = 'cancelling' THEN
        DELETE FROM fanout.queue WHERE message_id = id AND owner IS NULL;
        UPDATE fanout.item SET state = 'cancelled', due_at = NULL
        WHERE task_id = p_task AND position = p_position AND state = 'pending' AND NOT fanout.has_message(p_task, p_position);
        IF FOUND THEN
            PERFORM fanout.note_outcomes(p_task, ARRAY[p_position]);
            RETURN 'cancelled';
        END IF;
    ELSE
        UPDATE fanout.item SET due_at = NULL WHERE task_id = p_task AND position = p_position;
        UPDATE fanout.queue SET due_at = clock_timestamp() WHERE message_id = id AND due_at IS NOT NULL RETURNING queue_name INTO queue;
        PERFORM pg_notify('fanout_work', queue) WHERE queue IS NOT NULL;
    END IF;
    RETURN NULL;
END $$;

-- However its run ended, the message has done its work by being settled. Returns the new state of the parent item.
CREATE OR REPLACE FUNCTION fanout.settle_wake(m fanout.queue) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    s fanout.task;
BEGIN
    DELETE FROM fanout.queue WHERE message_id = m.message_id;
    SELECT * INTO s FROM fanout.task WHERE id = m.message::text::bigint;
    IF s.state = 'paused' AND s.paused_by = 'budget' THEN
        PERFORM fanout.pause_for_budget(m.task_id, s.error);
    ELSIF s.state = 'paused' AND s.error IS NOT NULL THEN
        PERFORM fanout.pause_task(m.task_id, s.error);
    ELSIF s.closed_at IS NOT NULL AND NOT s.finishing THEN
        RETURN fanout.unpark(m.task_id, s.ancestor_positions[cardinality(s.ancestors)], s.id);
    END IF;
    RETURN NULL;
END $$;

-- The items of a task that wait for a subtask which has ended, while no message says so.
CREATE OR REPLACE FUNCTION fanout.unwoken(p_task bigint) RETURNS SETOF fanout.parked
LANGUAGE sql STABLE AS $$
    SELECT * FROM fanout.parked p WHERE task_id = p_task
        AND (SELECT closed_at IS NULL OR finishing FROM fanout.task WHERE id = p.subtask_id) IS NOT TRUE
        AND subtask_id <> ALL (ARRAY(
            SELECT message::text::bigint FROM fanout.queue
            WHERE message_id BETWEEN fanout.message_id(p_task, -2147483647) AND fanout.message_id(p_task, -4) AND position = -4))
$$;

-- Pause or cancel some of the descendants of a task that is paused, cancelling or closed. Returns whether there were any.
-- The caller holds the task's row, and no later one.
CREATE OR REPLACE FUNCTION fanout.halt_below(t fanout.task) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    below bigint;
BEGIN
    FOR below IN
        SELECT id FROM fanout.unfinished_below(t)
        WHERE state IN ('pending', 'processing') OR (state = 'paused' AND t.state <> 'paused') ORDER BY id LIMIT 100
    LOOP
        IF t.state = 'paused' THEN
            PERFORM fanout.pause_task(below, NULL);
        ELSE
            PERFORM fanout.stop_task(below, 'cancelled', NULL);
        END IF;
        -- This task sees to every level. Each claim reads the descendants of each task that is clearing.
        UPDATE fanout.task SET clearing = false WHERE id = below AND maps AND next_position = total;
    END LOOP;
    RETURN FOUND;
END $$;
