-- What tasks spend, and the budgets and samples that pause them. Amounts are objects of names and numbers.

CREATE OR REPLACE FUNCTION fanout.add_amounts(p_totals jsonb, p_more jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN p_more IS NULL THEN p_totals ELSE coalesce(p_totals, '{}') || (
        SELECT coalesce(jsonb_object_agg(key, trim_scale(value::numeric + coalesce((p_totals -> key)::numeric, 0))), '{}')
        FROM jsonb_each_text(p_more)) END
$$;

-- For JSON that is shown, whose readers would round a number.
CREATE OR REPLACE FUNCTION fanout.amounts_as_text(p_amounts jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE AS $$ SELECT jsonb_object_agg(key, value) FROM jsonb_each_text(p_amounts) $$;

-- For a message: rounded to two decimal places, or to four significant digits if that keeps more.
CREATE OR REPLACE FUNCTION fanout.readable(p_amount numeric) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$ SELECT trim_scale(round(p_amount, greatest(2, 3 - floor(log(nullif(p_amount, 0))))::integer)) $$;

-- Add to the totals of jobs, given by job and then by name. Each keeps its first 50 names.
CREATE OR REPLACE FUNCTION fanout.add_job_spending(p_amounts jsonb, p_runs jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    s record;
BEGIN
    FOR s IN SELECT j.key AS job, a.key AS name, a.value::numeric AS amount, coalesce((p_runs -> j.key -> a.key)::bigint, 0) AS runs
        FROM jsonb_each(p_amounts) j, jsonb_each_text(j.value) a ORDER BY 1, 2
    LOOP
        UPDATE fanout.job_spending SET amount = amount + s.amount, runs = runs + s.runs WHERE job = s.job AND name = s.name;
        IF NOT FOUND AND (SELECT count(*) FROM fanout.job_spending WHERE job = s.job) < 50 THEN
            INSERT INTO fanout.job_spending AS known VALUES (s.job, s.name, s.amount, s.runs)
            ON CONFLICT (job, name) DO UPDATE SET amount = known.amount + excluded.amount, runs = known.runs + excluded.runs;
        END IF;
    END LOOP;
END $$;

-- Record what runs have spent so far, for their items and for those items' ancestors.
-- It needs no standing claim, since a run that was replaced has spent too.
CREATE OR REPLACE FUNCTION fanout.record_spending(
    p_tasks bigint[], p_positions integer[], p_tokens bigint[], p_names text[], p_amounts numeric[]
) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    added jsonb;
    payers jsonb;
    job_amounts jsonb := '{}';
    job_runs jsonb := '{}';
BEGIN
    IF EXISTS (SELECT FROM fanout.task WHERE id = ANY (p_tasks) AND parent_id IS NOT NULL) THEN
        SELECT array_agg(a.task_id), array_agg(a.position), array_agg(s.token), array_agg(s.name), array_agg(s.amount)
        INTO p_tasks, p_positions, p_tokens, p_names, p_amounts
        FROM unnest(p_tasks, p_positions, p_tokens, p_names, p_amounts) s(task_id, position, token, name, amount),
            LATERAL (SELECT ancestors, ancestor_positions FROM fanout.task WHERE id = s.task_id LIMIT 1) own,
            unnest(own.ancestors || s.task_id, own.ancestor_positions || s.position) a(task_id, position);
    END IF;
    FOR t IN SELECT * FROM fanout.task WHERE id = ANY (p_tasks) ORDER BY id FOR NO KEY UPDATE LOOP
        WITH sent AS MATERIALIZED (
            SELECT s.*, (SELECT amount FROM fanout.spending
                WHERE (task_id, position, token, name) = (t.id, s.position, s.token, s.name)) AS known
            FROM unnest(p_tasks, p_positions, p_tokens, p_names, p_amounts) s(task_id, position, token, name, amount)
            WHERE s.task_id = t.id
        ), news AS (
            SELECT * FROM sent WHERE (amount <= known) IS NOT TRUE
        ), stored AS (
            INSERT INTO fanout.spending SELECT task_id, position, token, name, amount FROM news
            ON CONFLICT (task_id, position, token, name) DO UPDATE SET amount = excluded.amount
        )
        SELECT jsonb_object_agg(name, amount), jsonb_object_agg(name, runs) INTO added, payers FROM (
            SELECT name, sum(amount - coalesce(known, 0)) AS amount, count(*) FILTER (WHERE amount > 0 AND coalesce(known, 0) = 0) AS runs
            FROM news GROUP BY name) sums;
        CONTINUE WHEN added IS NULL;
        IF t.parent_id IS NULL THEN  -- Or a sum over jobs would count a subtask's spending twice.
            job_amounts := job_amounts || jsonb_build_object(t.job, fanout.add_amounts(job_amounts -> t.job, added));
            job_runs := job_runs || jsonb_build_object(t.job, fanout.add_amounts(job_runs -> t.job, payers));
        END IF;
        UPDATE fanout.task SET spent = fanout.add_amounts(spent, added) WHERE id = t.id RETURNING * INTO t;
        PERFORM fanout.announce_progress(t);
        IF t.budget IS NOT NULL THEN
            PERFORM fanout.pause_if_due(t);
        END IF;
    END LOOP;
    PERFORM fanout.add_job_spending(job_amounts, job_runs);
END $$;

-- Add what these items have spent to the task's mean. The caller holds the task's row.
CREATE OR REPLACE FUNCTION fanout.count_spending(p_task bigint, p_positions integer[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH newly AS (
        UPDATE fanout.spending SET counted = true WHERE task_id = p_task AND position = ANY (p_positions) AND NOT counted
        RETURNING position, name, amount
    ), sums AS (
        SELECT name, sum(amount) AS amount, count(DISTINCT position) FILTER (WHERE amount > 0) AS payers FROM newly GROUP BY name
    )
    UPDATE fanout.task SET finished_spent = fanout.add_amounts(finished_spent, (SELECT jsonb_object_agg(name, amount) FROM sums)),
        finished_payers = fanout.add_amounts(finished_payers, (SELECT jsonb_object_agg(name, payers) FROM sums))
    WHERE id = p_task;
END $$;

CREATE OR REPLACE FUNCTION fanout.item_spent(p_task bigint, p_position integer) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT jsonb_object_agg(name, amount) FROM (
        SELECT name, trim_scale(sum(amount)) AS amount FROM fanout.spending
        WHERE task_id = p_task AND position = p_position GROUP BY name) sums);
END $$;

-- The totals expected at the end, to four digits or as many decimals as the spending has. Null until an item has finished.
CREATE OR REPLACE FUNCTION fanout.projected(t fanout.task) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (
        SELECT jsonb_object_agg(key, greatest(value::numeric,
            trim_scale(round(expected, greatest(scale(value::numeric), 4 - length(trunc(expected)::text))))))
        FROM jsonb_each_text(t.spent), LATERAL (
            SELECT (t.finished_spent -> key)::numeric * (t.finished + t.total - t.succeeded - t.failed - t.cancelled) / nullif(t.finished, 0)
        ) e(expected)
        WHERE t.finished > 0);
END $$;

-- How many more items of mean cost the task's budget allows, and the name that allows the fewest.
CREATE OR REPLACE FUNCTION fanout.affordable(t fanout.task, OUT items numeric, OUT name text)
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN remainder <= 0 THEN 0
        ELSE coalesce(div(remainder * t.finished, nullif((t.finished_spent -> key)::numeric, 0)), 2147483647) END, key
    FROM jsonb_each_text(t.budget), LATERAL (SELECT value::numeric - coalesce((t.spent -> key)::numeric, 0)) r(remainder)
    ORDER BY 1, 2 LIMIT 1
$$;

-- How many items the budget could pay for if each of them paid, or null if that is unknown. Items from the cache lower the
-- mean, but say nothing of those that come next. Until one of the task's own has paid, the job's earlier runs give the price.
CREATE OR REPLACE FUNCTION fanout.affordable_if_all_pay(t fanout.task) RETURNS numeric
LANGUAGE sql STABLE AS $$
    SELECT min(coalesce(
        div(remainder * (t.finished_payers -> key)::numeric, nullif((t.finished_spent -> key)::numeric, 0)),
        (SELECT div(remainder * runs, nullif(amount, 0)) FROM fanout.job_spending WHERE job = t.job AND name = key)))
    FROM jsonb_each_text(t.budget), LATERAL (SELECT value::numeric - coalesce((t.spent -> key)::numeric, 0)) r(remainder)
$$;

-- How many items a budget lets be under way, each as one that pays. Its cost starts as a guess, so it is one item at
-- first, and ten more for each that has finished.
CREATE OR REPLACE FUNCTION fanout.budget_allows(t fanout.task) RETURNS numeric
LANGUAGE sql STABLE AS $$
    SELECT least((fanout.affordable(t)).items, 1 + 10 * t.finished, greatest(1, coalesce(fanout.affordable_if_all_pay(t), 2147483647)))
$$;

-- For each of a queue's tasks with a budget, how many more items may be claimed. A task that maps is held back as it is
-- dispatched instead, so that parents which have paid for their subtasks can end: see fanout.window_end.
CREATE OR REPLACE FUNCTION fanout.budget_rooms(p_queue text) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH running AS MATERIALIZED (
            SELECT jsonb_object_agg(task_id, number) AS numbers FROM (
                SELECT task_id, count(*) AS number FROM fanout.queue
                WHERE queue_name = p_queue AND owner IS NOT NULL AND position >= 0 GROUP BY task_id) counts)
        SELECT jsonb_object_agg(t.id, fanout.budget_allows(t) - coalesce((numbers -> t.id::text)::bigint, 0))
        FROM fanout.task t, running
        WHERE t.queue = p_queue AND t.budget IS NOT NULL AND t.closed_at IS NULL AND t.state = 'processing' AND NOT t.maps);
END $$;

-- Those of the chosen messages for which their tasks have room, in the same order.
CREATE OR REPLACE FUNCTION fanout.within_budgets(p_chosen tid[], p_rooms jsonb) RETURNS tid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT address FROM (
            SELECT address, n, task_id, row_number() OVER (PARTITION BY task_id ORDER BY n) AS place
            FROM unnest(p_chosen) WITH ORDINALITY c(address, n), LATERAL (SELECT task_id FROM fanout.queue WHERE ctid = address LIMIT 1) m
        ) placed
        WHERE (place > (p_rooms -> task_id::text)::numeric) IS NOT TRUE ORDER BY n);
END $$;

-- This holds for as many positions as the sample has, at even distances. A task that runs while it has cancelled items
-- was reopened for particular ones, so its sample waits for the retry that revives the rest.
CREATE OR REPLACE FUNCTION fanout.in_sample(t fanout.task, p_position integer) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT t.sample IS NULL OR t.cancelled > 0 OR p_position::bigint * t.sample % t.total < t.sample $$;

-- Pause a root for its budget. Its runs end before their next step or limit. The caller holds the root's row.
CREATE OR REPLACE FUNCTION fanout.pause_for_budget(p_root bigint, p_reason text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE fanout.task SET paused_by = 'budget' WHERE id = p_root AND state IN ('pending', 'processing', 'paused');
    PERFORM fanout.pause_task(p_root, p_reason);
    PERFORM pg_notify('fanout_stop', p_root::text);
END $$;

-- Pause a task whose sample has ended, or whose budget allows no further item. The caller holds the task's row.
CREATE OR REPLACE FUNCTION fanout.pause_if_due(t fanout.task) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    tightest record;
    spent numeric;
    budget numeric;
BEGIN
    SELECT * INTO tightest FROM fanout.affordable(t);
    spent := coalesce((t.spent -> tightest.name)::numeric, 0);
    budget := t.budget -> tightest.name;
    IF t.state NOT IN ('processing', 'paused') THEN
        RETURN;
    ELSIF t.succeeded + t.failed >= t.sample AND t.cancelled = 0 THEN
        UPDATE fanout.task SET sample = NULL, sampled = true, paused_by = coalesce(paused_by, 'sample') WHERE id = t.id;
        PERFORM fanout.pause_task(t.id, format('its sample of %s has ended; resume it to run the rest', t.sample));
    ELSIF tightest.items = 0 AND t.paused_by IS DISTINCT FROM 'budget' THEN
        -- The last items may finish, and so may parents that have begun, unless they have already passed it.
        IF spent > budget OR (CASE WHEN t.maps THEN fanout.under_way(t) = 0
            ELSE t.total - t.succeeded - t.failed - t.cancelled > cardinality(fanout.running_positions(t.id)) END)
        THEN
            PERFORM fanout.pause_for_budget(t.id, format('it has spent %s of its budget of %s %s%s; resume it with a higher budget',
                fanout.readable(spent), fanout.readable(budget), tightest.name,
                CASE WHEN spent < budget THEN ', and one more item would pass that' END));
        END IF;
    END IF;
END $$;

-- Warn once of a budget that can stop nothing, as when its name is misspelt. The caller holds the task's row.
CREATE OR REPLACE FUNCTION fanout.check_budget_names(t fanout.task) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE fanout.task SET budget_checked = true WHERE id = t.id;
    PERFORM fanout.add_events(t.id, 'log', ARRAY[json_build_object(
        'level', 'warning', 'type', 'budget', 'actor', NULL, 'key', NULL, 'attempt', NULL, 'fields', '{}'::json,
        'message', format('the budget names %s, which no item has spent so far; they have spent: %s', name,
            coalesce((SELECT string_agg(key, ', ') FROM jsonb_object_keys(t.spent) key), 'nothing')))])
    FROM jsonb_object_keys(t.budget) name WHERE (t.spent ? name) IS NOT TRUE;
END $$;

-- Replace a task's budget, which an empty one removes, and resume it. Returns what fanout.control_task does.
CREATE OR REPLACE FUNCTION fanout.resume_with_budget(p_task bigint, p_budget jsonb, OUT found_state text, OUT allowed boolean)
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE fanout.task SET budget = fanout.add_amounts(NULL, nullif(p_budget, '{}')), budget_checked = false
    WHERE id = p_task AND state <> 'cancelling';
    SELECT * INTO found_state, allowed FROM fanout.control_task(p_task, 'resume');
    IF found_state = 'processing' THEN
        PERFORM fanout.advance_task(p_task, 0, 0, 0);
    END IF;
END $$;
