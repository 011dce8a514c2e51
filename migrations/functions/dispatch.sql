-- Dispatching gives an item its message. A task's own rules all apply here, so work that may not start is not on the queue.
-- Each function that writes expects its caller to hold the task's row.

-- A paced task is dispatched a little at a time, by each settle. Any other is dispatched whole, by its manager.
CREATE OR REPLACE FUNCTION fanout.is_paced(t fanout.task) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT t.maps OR t.budget IS NOT NULL OR (t.root_id IS NOT NULL AND (fanout.root_of(t)).budget IS NOT NULL)
        OR (t.sample IS NOT NULL AND t.cancelled > 0)
$$;

-- The most items of a paced task that wait, for a thread or for a subtask.
CREATE OR REPLACE FUNCTION fanout.most_waiting() RETURNS integer
LANGUAGE sql IMMUTABLE AS $$ SELECT 1000 $$;

-- Until the sample is full, this holds for as many positions as it has, at even distances. In a task that was reopened
-- with cancelled items, those positions may never run. There any item will do, and fanout.may_start counts them.
CREATE OR REPLACE FUNCTION fanout.in_sample(t fanout.task, p_position integer) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT t.sample IS NULL OR (t.succeeded + t.failed < t.sample AND (t.cancelled > 0 OR p_position::bigint * t.sample % t.total < t.sample))
$$;

-- How many more of a task's items may be out: null for any number, and below 0 if too many are. An item is out from its
-- dispatch to its outcome, even while it sleeps, and `under_way` counts those.
-- `rule` is what allows no more: 'sample', 'pause', 'waiting' or 'budget'. With `pauses`, only a user can change that.
CREATE OR REPLACE FUNCTION fanout.may_start(
    t fanout.task, OUT more bigint, OUT under_way bigint, OUT rule text, OUT why text, OUT pauses boolean
)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    root fanout.task := CASE WHEN t.root_id IS NULL THEN t ELSE fanout.root_of(t) END;
    economy boolean := root.has_requests AND root.full_price_at > statement_timestamp();
    budgeted boolean := root.budget IS NOT NULL;
    left_of_sample integer := CASE WHEN t.cancelled > 0 THEN t.sample - t.succeeded - t.failed END;
    affords numeric;
    most_waiting integer;
    waiting bigint;
    oldest bigint;
    budget record;
BEGIN
    IF t.succeeded + t.failed >= t.sample AND t.state IN ('processing', 'paused') THEN
        SELECT 0, 'sample', fanout.end_of_sample(t), true INTO more, rule, why, pauses;
        RETURN;
    ELSIF t.state <> 'processing' THEN
        SELECT 0, 'pause' INTO more, rule;
        RETURN;
    ELSIF NOT fanout.is_paced(t) THEN
        RETURN;
    END IF;

    most_waiting := greatest(fanout.most_waiting(), (SELECT 4 * batch FROM fanout.job WHERE name = t.job));
    IF economy AND budgeted THEN
        affords := CASE WHEN t.root_id IS NULL THEN fanout.economy_allows(root) END;
        budgeted := (affords < t.total - t.succeeded - t.failed - t.cancelled OR t.unmeasured >= 20) IS TRUE;
    END IF;
    -- Those that wait for a thread are the last. Only a budget and a sample need the others counted.
    SELECT count(*), count(*) FILTER (WHERE owner IS NULL AND due_at IS NULL), min(began_after) INTO under_way, waiting, oldest FROM (
        SELECT owner, due_at, began_after FROM fanout.queue
        WHERE message_id BETWEEN fanout.message_id(t.id, 0) AND fanout.message_id(t.id, t.total)
        ORDER BY message_id DESC LIMIT CASE WHEN NOT budgeted AND left_of_sample IS NULL THEN most_waiting END) m;
    IF economy AND under_way = most_waiting AND NOT budgeted THEN
        under_way := greatest(under_way, least(t.next_position, t.sample) - t.succeeded - t.failed - t.cancelled);
    END IF;
    -- Under economy a parent waits for hours, so ten times as many may.
    more := most_waiting - waiting - (SELECT count(*) FROM fanout.parked WHERE task_id = t.id) / CASE WHEN economy THEN 10 ELSE 1 END;
    more := CASE WHEN more < most_waiting / 10 THEN 0 ELSE more END;  -- Or every settle would dispatch.
    more := least(more, left_of_sample - under_way);
    rule := 'waiting';

    IF budgeted THEN
        -- One item that is stuck does not hold the task to its first few for ever.
        budget := fanout.budget_allows(t, root, greatest(least(oldest, t.finished), t.finished / 10), under_way);
        IF economy AND budget.items > 0 THEN
            budget.items := affords;
            budget.why := fanout.budget_is_kept(under_way);
        END IF;
        IF budget.items - under_way <= more THEN
            SELECT budget.items - under_way, 'budget', budget.why INTO more, rule, why;
            pauses := budget.passed OR (budget.items = 0 AND under_way = 0 AND t.succeeded + t.failed + t.cancelled < t.total);
        END IF;
    END IF;
END $$;

-- Do as fanout.may_start says: take waiting items back, pause the task, or dispatch more.
CREATE OR REPLACE FUNCTION fanout.keep_pace(t fanout.task) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    allowed record := fanout.may_start(t);
BEGIN
    IF allowed.more < 0 THEN
        t := fanout.recall(t, -allowed.more);
        allowed := fanout.may_start(t);
    END IF;
    IF allowed.rule = 'sample' THEN
        UPDATE fanout.task SET sample = NULL, sampled = true, paused_by = coalesce(paused_by, 'sample') WHERE id = t.id;
        PERFORM fanout.pause_task(t.id, allowed.why);
    ELSIF (t.next_position = 0 OR NOT t.relisting) AND fanout.has_message(t.id, -1) THEN
        RETURN;  -- Its manager has yet to bring back the items that have begun, which count first.
    ELSIF allowed.pauses THEN
        PERFORM fanout.pause_for_budget(t.id, allowed.why);
    ELSIF allowed.more > 0 AND t.next_position < t.total THEN
        PERFORM fanout.dispatch_more(t, allowed.more, t.finished + allowed.under_way, allowed.rule = 'budget');
    END IF;
END $$;

-- A task's pending items from p_from up to p_upto, in order. The scan ends once it has found as many as the task has, so
-- an item that is redone does not cost a read of all those after it.
CREATE OR REPLACE FUNCTION fanout.pending_items(t fanout.task, p_from integer, p_upto integer) RETURNS SETOF fanout.item
LANGUAGE sql STABLE AS $$
    SELECT * FROM fanout.item WHERE task_id = t.id AND position >= p_from AND position < p_upto AND state = 'pending'
    ORDER BY position LIMIT t.total - t.succeeded - t.failed - t.cancelled
$$;

-- Enqueue a child for each pending item from p_from up to p_upto that has none or, with p_begun, for those that have run.
-- p_before is how many of the task's items have gone before. Returns how many it enqueued, and does not announce them.
CREATE OR REPLACE FUNCTION fanout.enqueue_children(
    t fanout.task, p_from integer, p_upto integer, p_after_rank bigint, p_before bigint DEFAULT NULL, p_begun boolean DEFAULT false
) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    actor text := fanout.awaited_actor(t, t.job || '.child');
    turns_as text := fanout.group_of(t);
    ready_at timestamptz := clock_timestamp();
    added integer;
BEGIN
    INSERT INTO fanout.queue (message_id, queue_name, actor_name, task_id, position, priority, rank, due_at, attempt, deferrals, mtime,
        group_name, began_after)
    SELECT fanout.message_id(t.id, position), t.queue, actor, t.id, position, t.priority,
        p_after_rank + row_number() OVER in_order, due_at, retries + 1, deferrals, ready_at, turns_as, p_before + row_number() OVER in_order - 1
    FROM fanout.pending_items(t, p_from, p_upto)
    WHERE fanout.in_sample(t, position) AND (attempts > 0 OR NOT p_begun)
        AND position NOT IN (
            SELECT position FROM fanout.queue
            WHERE message_id >= fanout.message_id(t.id, p_from) AND message_id < fanout.message_id(t.id, p_upto))
    WINDOW in_order AS (ORDER BY position);
    GET DIAGNOSTICS added = ROW_COUNT;
    RETURN added;
END $$;

-- The manager's part: start the task, and dispatch its next p_size positions, which are few because settling waits for the
-- task's row. Returns how many are left. Of a paced task it dispatches only what has begun, and so may have been paid for.
-- Such items lose their messages only when dispatching starts over, so an edit does not cost a search for them.
CREATE OR REPLACE FUNCTION fanout.dispatch_batch(t fanout.task, p_size integer) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    paced boolean := fanout.is_paced(t);
    starts boolean := t.state = 'pending';
    upto integer := CASE WHEN paced THEN t.next_position ELSE least(t.next_position + p_size, t.total) END;
    after_rank bigint := fanout.next_rank(t);
    added integer;
BEGIN
    IF t.state NOT IN ('pending', 'processing') OR NOT t.frozen THEN
        RETURN 0;
    END IF;
    added := fanout.enqueue_children(t, t.next_position, CASE WHEN paced AND NOT starts AND t.next_position = 0 THEN t.total ELSE upto END,
        after_rank, p_begun => paced);
    upto := CASE WHEN added = t.total - t.succeeded - t.failed - t.cancelled THEN t.total ELSE upto END;
    PERFORM pg_notify('fanout_work', t.queue) WHERE added > 0;
    UPDATE fanout.task SET
        state = 'processing', next_position = upto, last_rank = after_rank + added, last_event = last_event + starts::integer,
        started_at = coalesce(started_at, clock_timestamp()), progress_at = clock_timestamp()
    WHERE id = t.id RETURNING * INTO t;
    IF starts THEN
        PERFORM fanout.announce_state(t);
    END IF;
    RETURN CASE WHEN paced THEN 0 ELSE t.total - upto END;
END $$;

-- Dispatch p_count more of a paced task's items, after p_before others. Inputs are often sorted, so with p_spread the first
-- 20 come from all over the task, or its sample. Steps of the golden ratio cover it evenly, however few are taken.
CREATE OR REPLACE FUNCTION fanout.dispatch_more(t fanout.task, p_count bigint, p_before bigint, p_spread boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    after_rank bigint := fanout.next_rank(t);
    places integer := least(t.sample, t.total);
    added integer := 0;
    place integer;
    upto integer;
BEGIN
    FOR step IN 0..19 LOOP
        EXIT WHEN added = p_count OR p_before >= 20 OR NOT p_spread;
        place := ceil(floor(step * 0.618034 % 1 * places) * t.total / places);
        added := added + fanout.enqueue_children(t, place, place + 1, after_rank + added, p_before + added);
    END LOOP;
    upto := coalesce((
        SELECT position FROM fanout.pending_items(t, t.next_position, t.total) i
        WHERE fanout.in_sample(t, position)
            AND NOT EXISTS (SELECT FROM fanout.queue WHERE message_id = fanout.message_id(t.id, i.position))
        ORDER BY position OFFSET p_count - added LIMIT 1), t.total);
    added := added + fanout.enqueue_children(t, t.next_position, upto, after_rank + added, p_before + added);
    UPDATE fanout.task SET next_position = upto, last_rank = after_rank + added WHERE id = t.id;
    PERFORM pg_notify('fanout_work', t.queue) WHERE added > 0;
END $$;

-- Take back the last p_count of a task's waiting items that have not begun. Returns the task as that leaves it.
CREATE OR REPLACE FUNCTION fanout.recall(t fanout.task, p_count bigint) RETURNS fanout.task
LANGUAGE plpgsql AS $$
BEGIN
    WITH gone AS (
        DELETE FROM fanout.queue WHERE owner IS NULL AND message_id = ANY (ARRAY(
            SELECT message_id FROM fanout.queue q
            WHERE message_id BETWEEN fanout.message_id(t.id, 0) AND fanout.message_id(t.id, t.total) AND (owner IS NULL AND due_at IS NULL) IS TRUE
                AND (SELECT attempts FROM fanout.item WHERE task_id = t.id AND position = q.position) = 0
            ORDER BY message_id DESC LIMIT p_count))
        RETURNING position)
    UPDATE fanout.task SET next_position = least(next_position, (SELECT min(position) FROM gone)) WHERE id = t.id RETURNING * INTO t;
    RETURN t;
END $$;

-- Have a manager dispatch a task's waiting items anew, since its rules have changed. It takes the task's row itself, in any
-- state: the task may be starting under the old rules, or the caller may go on to resume it after taking later rows.
CREATE OR REPLACE FUNCTION fanout.dispatch_afresh(p_task bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_task FOR NO KEY UPDATE;
    IF t.state IN ('processing', 'paused') THEN  -- A pause may not have removed them all yet.
        DELETE FROM fanout.queue
        WHERE message_id BETWEEN fanout.message_id(t.id, 0) AND fanout.message_id(t.id, t.total) AND (owner IS NULL AND crowd IS NULL) IS TRUE;
    END IF;
    IF t.state = 'processing' THEN
        UPDATE fanout.task SET next_position = 0, last_rank = 0 WHERE id = t.id;
        PERFORM fanout.enqueue_control(t, -1);
    END IF;
END $$;
