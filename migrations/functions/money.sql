-- What tasks spend. Amounts are objects of names and numbers.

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
        IF t.budget IS NOT NULL AND t.paused_by IS DISTINCT FROM 'budget' THEN
            PERFORM fanout.pause_for_budget(t.id, fanout.budget_is_spent(t, key, 'item'))
            FROM (SELECT key FROM jsonb_each(t.budget) WHERE t.spent -> key > value LIMIT 1) passed;
        END IF;
    END LOOP;
    PERFORM fanout.add_job_spending(job_amounts, job_runs);
END $$;

-- Add what these items have spent to what is known of an item's cost. The caller holds the task's row.
CREATE OR REPLACE FUNCTION fanout.count_spending(t fanout.task, p_positions integer[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH newly AS (
        UPDATE fanout.spending SET counted = true WHERE task_id = t.id AND position = ANY (p_positions) AND NOT counted
        RETURNING position, name, amount
    ), sums AS (
        SELECT name, sum(amount) AS amount, greatest(max(amount), (t.dearest -> name)::numeric) AS most
        FROM (SELECT name, sum(amount) AS amount FROM newly GROUP BY name, position) items GROUP BY name
    )
    UPDATE fanout.task SET finished_spent = fanout.add_amounts(finished_spent, (SELECT jsonb_object_agg(name, amount) FROM sums)),
        dearest = coalesce(dearest, '{}') || (SELECT coalesce(jsonb_object_agg(name, most), '{}') FROM sums)
    WHERE id = t.id;
END $$;

CREATE OR REPLACE FUNCTION fanout.item_spent(p_task bigint, p_position integer) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT jsonb_object_agg(name, amount) FROM (
        SELECT name, trim_scale(sum(amount)) AS amount FROM fanout.spending
        WHERE task_id = p_task AND position = p_position GROUP BY name) sums);
END $$;

-- What one more item is expected to spend under a name. Under economy, each that paid the full price counts as two.
CREATE OR REPLACE FUNCTION fanout.mean_cost(t fanout.task, p_name text) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$
    SELECT (t.finished_spent -> p_name)::numeric / nullif(t.finished + CASE WHEN p_name = 'usd' AND t.has_requests THEN t.finished_dear ELSE 0 END, 0)
$$;

-- The totals expected at the end, to four digits or as many decimals as the spending has. Null until an item has finished.
CREATE OR REPLACE FUNCTION fanout.projected(t fanout.task) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (
        SELECT jsonb_object_agg(key, greatest(value::numeric,
            trim_scale(round(expected, greatest(scale(value::numeric), 4 - length(trunc(expected)::text))))))
        FROM jsonb_each_text(t.spent), LATERAL (
            SELECT (t.finished_spent -> key)::numeric + fanout.mean_cost(t, key) * (t.total - t.succeeded - t.failed - t.cancelled)
        ) e(expected)
        WHERE t.finished > 0);
END $$;

-- Why a task pauses after its sample. One that came from the cache says nothing of a job that is known to spend.
CREATE OR REPLACE FUNCTION fanout.end_of_sample(t fanout.task) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT format('its sample of %s has ended%s; resume it to run the rest', t.sample,
        CASE WHEN t.spent IS NULL AND EXISTS (SELECT FROM fanout.job_spending WHERE job = t.job)
            THEN ' and spent nothing, so the cost of the rest is unknown' END)
$$;
