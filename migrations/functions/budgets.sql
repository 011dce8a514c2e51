-- What a budget allows. It belongs to a root, and holds for every task of that tree: see fanout.may_start.

-- The reason for a pause. p_next is what no longer fits: an 'item' or a 'call'.
CREATE OR REPLACE FUNCTION fanout.budget_is_spent(root fanout.task, p_name text, p_next text) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT format('it has spent %s of its budget of %s %s%s; resume it with a higher budget',
        fanout.readable(spent), fanout.readable(budget), p_name,
        CASE WHEN spent < budget OR p_next = 'call' THEN format(', and one more %s would pass that', p_next) END)
    FROM (SELECT coalesce((root.spent -> p_name)::numeric, 0), (root.budget -> p_name)::numeric) amounts(spent, budget)
$$;

CREATE OR REPLACE FUNCTION fanout.budget_is_kept(p_items bigint) RETURNS text
LANGUAGE sql STABLE AS $$ SELECT format('what is left of its budget is kept for the %s now under way', fanout.items_in_words(p_items)) $$;

-- How many of a task's items its root's budget lets be out, why no more, and whether the budget has been passed.
-- Cheap items end first, so only p_judged are trusted to show the cost: those that began first and have all ended.
-- One more than those may be out, and the cost of the dearest item so far is set aside for each.
CREATE OR REPLACE FUNCTION fanout.budget_allows(
    t fanout.task, root fanout.task, p_judged bigint, p_under_way bigint, OUT items numeric, OUT why text, OUT passed boolean
)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- A subtask cannot lock the others, so each keeps to an even share. The root's other items may be about to make theirs.
    sharers bigint := CASE WHEN t.root_id IS NULL THEN 1 ELSE greatest(
        (SELECT count(*) FROM fanout.task WHERE root_id = root.id AND (closed_at IS NULL OR finishing)),
        (SELECT count(*) FROM fanout.queue WHERE message_id BETWEEN fanout.message_id(root.id, 0) AND fanout.message_id(root.id, root.total))) END;
    cost record;
    allows numeric;
BEGIN
    FOR cost IN
        WITH shown AS (
            SELECT p_judged AS judged, t.finished, t.finished_spent, t.dearest
            UNION ALL  -- A subtask also learns from its eldest siblings, so that not every one starts with a single item.
            SELECT finished, finished, finished_spent, dearest
            FROM (SELECT * FROM fanout.task WHERE parent_id = t.parent_id ORDER BY id LIMIT 20) eldest WHERE job = t.job AND closed_at IS NOT NULL)
        SELECT key AS name, value::numeric - coalesce((root.spent -> key)::numeric, 0) AS remainder,
            sum(judged) AS judged, sum(finished) AS finished, sum((finished_spent -> key)::numeric) AS paid, max((dearest -> key)::numeric) AS dearest,
            -- Items from the cache cost nothing. Until one has paid, the job's earlier runs give the price.
            (SELECT nullif(amount, 0) / nullif(runs, 0) FROM fanout.job_spending WHERE job = t.job AND name = key) AS earlier
        FROM jsonb_each(root.budget), shown GROUP BY key, value ORDER BY remainder
    LOOP
        passed := cost.remainder < 0;
        IF cost.remainder <= 0 OR cost.remainder * cost.finished < cost.paid THEN
            SELECT 0, fanout.budget_is_spent(root, cost.name, 'item') INTO items, why;
            RETURN;
        ELSIF t.unmeasured >= 20 AND (root.spent ? cost.name) IS NOT TRUE THEN
            items := 0;
            why := format('its budget names %s, but its items have spent %s; resume it with another budget, or have them spend %1$s',
                cost.name, coalesce((SELECT 'only ' || string_agg(key, ', ') FROM jsonb_object_keys(root.spent) key), 'nothing'));
            RETURN;
        END IF;
        allows := least(1 + cost.judged, CASE WHEN cost.dearest IS NULL THEN greatest(20 - t.unmeasured, 1) END);
        IF (allows >= items) IS NOT TRUE THEN
            items := allows;
            why := format('its budget lets only %s run until more have finished and shown their cost', fanout.items_in_words(items::bigint));
        END IF;
        allows := div(cost.remainder, sharers * coalesce(nullif(cost.dearest, 0), cost.earlier));
        IF allows < items THEN
            items := greatest(allows, 1);
            why := fanout.budget_is_kept(p_under_way);
        END IF;
    END LOOP;
END $$;

-- Count items that have ended while a name of the budget has never been spent. At 20 the task pauses. A run that spent under
-- other names counts for 7. A success that spent nothing counts for 1, unless it may have come from the cache, or from
-- a provider's earlier answers. The caller holds the task's row.
CREATE OR REPLACE FUNCTION fanout.count_unmeasured(t fanout.task, p_positions integer[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    names text[] := ARRAY(SELECT jsonb_object_keys(t.budget));
    may_be_cached boolean;
BEGIN
    IF t.spent ?& names THEN
        RETURN;
    END IF;
    may_be_cached := (t.maps OR EXISTS (SELECT FROM fanout.cache WHERE job = t.job)
            OR EXISTS (SELECT FROM fanout.step WHERE task_id = t.id AND position = ANY (p_positions) AND call IS NOT NULL))
        AND names <@ ARRAY(SELECT name FROM fanout.job_spending WHERE job = t.job);
    UPDATE fanout.task SET unmeasured = least(20, unmeasured
        + (SELECT 7 * count(DISTINCT token) FROM fanout.spending WHERE task_id = t.id AND position = ANY (p_positions) AND amount > 0)
        + (SELECT count(*) FROM fanout.item WHERE task_id = t.id AND position = ANY (p_positions) AND state = 'succeeded' AND NOT may_be_cached))
    WHERE id = t.id;
END $$;

-- Pause a root for its budget. Its runs end before their next step or limit. The caller holds the root's row.
-- A subtask pauses itself in this way, and its root follows: see fanout.settle_wake.
CREATE OR REPLACE FUNCTION fanout.pause_for_budget(p_root bigint, p_reason text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE fanout.task SET paused_by = 'budget', unmeasured = 0 WHERE id = p_root AND state IN ('pending', 'processing', 'paused');
    PERFORM fanout.pause_task(p_root, p_reason);
    PERFORM pg_notify('fanout_stop', p_root::text);
END $$;

-- Replace a root's budget, which an empty one removes.
CREATE OR REPLACE FUNCTION fanout.set_budget(p_root bigint, p_budget jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    next_id bigint := p_root;
BEGIN
    UPDATE fanout.task SET budget = fanout.add_amounts(NULL, nullif(p_budget, '{}')), unmeasured = 0 WHERE id = p_root AND state <> 'cancelling';
    -- Each is looked for afresh: until a task is locked, it may be making subtasks.
    WHILE next_id IS NOT NULL LOOP
        PERFORM fanout.dispatch_afresh(next_id);
        next_id := (SELECT min(id) FROM fanout.task WHERE root_id = p_root AND (closed_at IS NULL OR finishing) AND id > next_id);
    END LOOP;
END $$;

-- Returns what fanout.control_task does.
CREATE OR REPLACE FUNCTION fanout.resume_with_budget(p_task bigint, p_budget jsonb, OUT found_state text, OUT allowed boolean)
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM fanout.set_budget(p_task, p_budget);
    SELECT * INTO found_state, allowed FROM fanout.control_task(p_task, 'resume');
END $$;
