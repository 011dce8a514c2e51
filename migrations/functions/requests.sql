-- Under economy, a run leaves its calls as requests, and parks. It is woken when none of them is left: each has become
-- its call's step, or a step named NAME + chr(30) + 'refused' that holds the provider's error. orders.sql has the batches.
-- Whoever adds or answers a request holds the rows of its root and its task, so a settle that parks loses no wake.

-- Whether a root's calls wait for batches. After its time they still do until its orders are in, or some would be paid twice.
CREATE OR REPLACE FUNCTION fanout.has_economy(p_root bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT full_price_at IS NOT NULL AND (full_price_at > clock_timestamp()
        OR EXISTS (SELECT FROM fanout.provider_order WHERE root_id = p_root AND NOT collected)) FROM fanout.task WHERE id = p_root);
END $$;

CREATE OR REPLACE FUNCTION fanout.end_of_economy(p_seconds float8) RETURNS timestamptz
LANGUAGE sql AS $$ SELECT CASE WHEN p_seconds = 'infinity' THEN 'infinity' ELSE clock_timestamp() + fanout.seconds(p_seconds) END $$;

-- Give a root economy for p_seconds from now, or with 0 end it. Takes the root's row itself.
CREATE OR REPLACE FUNCTION fanout.set_economy(p_root bigint, p_seconds float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
BEGIN
    UPDATE fanout.task SET economy = nullif(p_seconds, 0), full_price_at = fanout.end_of_economy(p_seconds),
        finished_dear = CASE WHEN p_seconds = 0 THEN 0 WHEN economy IS NULL THEN finished ELSE finished_dear END
    WHERE id = p_root AND (p_seconds > 0 OR economy IS NOT NULL) RETURNING * INTO t;
    PERFORM fanout.wake_collector(t) WHERE t.has_requests;
END $$;

CREATE OR REPLACE FUNCTION fanout.awaits_answers(p_task bigint, p_position integer) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM fanout.request WHERE task_id = p_task AND position = p_position);
END $$;

-- Whether an item, or an on_finish, could still use an answer.
CREATE OR REPLACE FUNCTION fanout.wants_answers(p_task bigint, p_position integer) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN p_position < 0 THEN fanout.has_message(p_task, p_position)
        ELSE EXISTS (SELECT FROM fanout.item WHERE task_id = p_task AND position = p_position AND state = 'pending') END;
END $$;

-- Store what some runs ask, in place of whatever their earlier runs left unordered. It is safe to repeat.
CREATE OR REPLACE FUNCTION fanout.leave_requests(
    p_roots bigint[], p_ids uuid[], p_tokens bigint[], p_names text[], p_kinds text[], p_about jsonb[], p_bodies text[], p_shown text[]
) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    tasks bigint[] := p_roots || ARRAY(SELECT task_id FROM fanout.queue WHERE message_id = ANY (p_ids));
BEGIN
    PERFORM FROM fanout.task WHERE id = ANY (tasks) ORDER BY id FOR NO KEY UPDATE;
    UPDATE fanout.task SET has_requests = true WHERE id = ANY (tasks) AND NOT has_requests;
    WITH asked AS MATERIALIZED (
        SELECT a.*, m.* FROM unnest(p_roots, p_ids, p_tokens, p_names, p_kinds, p_about, p_bodies, p_shown) a(root, id, token, name, kind, about, body, shown),
            LATERAL (SELECT task_id, position FROM fanout.queue WHERE message_id = a.id AND token = a.token LIMIT 1) m
    ), outdated AS (
        DELETE FROM fanout.request WHERE id = ANY (ARRAY(
            SELECT r.id FROM (SELECT task_id, position, array_agg(name) AS names FROM asked GROUP BY 1, 2) run, LATERAL (
                SELECT id, name, order_id FROM fanout.request WHERE task_id = run.task_id AND position = run.position OFFSET 0) r
            WHERE r.order_id IS NULL AND r.name <> ALL (run.names)))
    )
    INSERT INTO fanout.request (root_id, task_id, position, name, kind, bytes, weight, usd, tokens, guessed, shared_as, about, body, shown)
    SELECT root, task_id, position, name, kind, bytes, weight, usd, tokens, guessed, shared_as,
        about - '{bytes,weight,usd,tokens,guessed,shared_as}'::text[], body, shown
    FROM asked a, jsonb_to_record(about) f(bytes integer, weight integer, usd numeric, tokens numeric, guessed boolean, shared_as text)
    -- The answer may have come while the run was under way.
    WHERE NOT EXISTS (
        SELECT FROM fanout.step s WHERE s.task_id = a.task_id AND s.position = a.position AND s.name IN (a.name, a.name || chr(30) || 'refused') OFFSET 0)
    ON CONFLICT DO NOTHING;
    PERFORM fanout.enqueue_control(t, -6) FROM fanout.task t WHERE id = ANY (p_roots);
END $$;

-- Take the rows of these requests' tasks, and of all above them.
CREATE OR REPLACE FUNCTION fanout.lock_askers(p_requests bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM fanout.task WHERE id = ANY (ARRAY(
        SELECT unnest(ancestors || id) FROM fanout.task WHERE id = ANY (ARRAY(SELECT task_id FROM fanout.request WHERE id = ANY (p_requests)))))
    ORDER BY id FOR NO KEY UPDATE;
END $$;

-- Delete requests, and wake the items that waited only for those. The caller has called fanout.lock_askers.
CREATE OR REPLACE FUNCTION fanout.remove_requests(p_requests bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    asker record;
    free integer[];
BEGIN
    FOR asker IN
        WITH gone AS (DELETE FROM fanout.request WHERE id = ANY (p_requests) RETURNING root_id, task_id, position)
        -- A root's on_finish goes on only once its collector has nothing left to do: see fanout.settle_collector.
        SELECT task_id, array_agg(DISTINCT position) AS positions FROM gone WHERE position >= 0 OR task_id <> root_id GROUP BY task_id
    LOOP
        free := ARRAY(
            SELECT p FROM unnest(asker.positions) p WHERE NOT fanout.awaits_answers(asker.task_id, p)
                AND (SELECT sleeping FROM fanout.item WHERE task_id = asker.task_id AND position = p) IS NOT TRUE
                AND (SELECT subtask_id FROM fanout.parked WHERE task_id = asker.task_id AND position = p) IS NULL);
        UPDATE fanout.queue SET due_at = clock_timestamp()
        WHERE message_id = ANY (ARRAY(SELECT fanout.message_id(asker.task_id, p) FROM unnest(free) p)) AND (due_at IS NOT NULL) IS TRUE;
        UPDATE fanout.item SET due_at = NULL WHERE task_id = asker.task_id AND position = ANY (free);
        UPDATE fanout.task SET progress_at = clock_timestamp() WHERE id = asker.task_id;
        PERFORM pg_notify('fanout_work', queue) FROM fanout.task WHERE id = asker.task_id;
    END LOOP;
END $$;

-- Store what came of some of an order's requests, with what they spent, and return those that the order still had.
-- A verdict is 'answered', 'refused', or for one that is to be ordered again 'fault' or 'again'. With no call, it has no record.
CREATE OR REPLACE FUNCTION fanout.answer_requests(
    p_order bigint, p_requests bigint[], p_verdicts text[], p_values text[], p_calls jsonb[], p_amounts jsonb[]
) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    open bigint[];
    twins bigint[];
    firsts bigint[];
    spent record;
BEGIN
    -- The root first, so that no twin is added meanwhile.
    PERFORM FROM fanout.task WHERE id = (SELECT root_id FROM fanout.provider_order WHERE id = p_order) FOR NO KEY UPDATE;
    open := ARRAY(SELECT id FROM fanout.request WHERE id = ANY (p_requests) AND (order_id = p_order) IS TRUE);
    SELECT coalesce(array_agg(twin.id), '{}'), array_agg(r.id) INTO twins, firsts FROM fanout.request r, LATERAL (
        SELECT id FROM fanout.request WHERE root_id = r.root_id AND shared_as = r.shared_as AND (order_id IS NULL) IS TRUE OFFSET 0) twin
    WHERE r.id = ANY (open) AND r.shared_as IS NOT NULL AND p_verdicts[array_position(p_requests, r.id)] IN ('answered', 'refused');
    PERFORM fanout.lock_askers(open || twins);

    WITH came AS MATERIALIZED (
        SELECT * FROM unnest(p_requests, p_verdicts, p_values, p_calls) c(id, verdict, value, call) WHERE id = ANY (open) AND call IS NOT NULL
    ), given AS (
        SELECT id, verdict, value, call, true AS paid FROM came
        UNION ALL
        SELECT twin, verdict, value, call || '{"reused": true, "usd": "0", "tokens": 0}', false FROM unnest(twins, firsts) t(twin, id) JOIN came USING (id)
    )
    INSERT INTO fanout.step (task_id, position, name, value, cached_at, cache, call, request, refreshed_by)
    SELECT r.task_id, r.position, s.name, s.value::json, CASE WHEN s.cache IS NOT NULL THEN clock_timestamp() END, s.cache, s.call,
        CASE WHEN NOT s.call ? 'private' THEN coalesce(r.shown, r.body)::json END, ARRAY(SELECT jsonb_array_elements_text(r.about -> 'refreshed_by'))
    FROM given g, LATERAL (SELECT * FROM fanout.request WHERE id = g.id LIMIT 1) r, LATERAL (
        SELECT r.name, g.value, CASE WHEN paid THEN (r.about ->> 'cache')::float8 END, g.call WHERE verdict = 'answered'
        UNION ALL SELECT fanout.off_replay(r.name), CASE WHEN g.call ? 'private' THEN 'null' ELSE g.value END, NULL, g.call WHERE verdict <> 'answered'
        UNION ALL SELECT r.name || chr(30) || 'refused', g.value, NULL, NULL WHERE verdict = 'refused') s(name, value, cache, call)
    ON CONFLICT DO NOTHING;

    -- In the ledger, each try of a request stands as a run of its own.
    SELECT array_agg(task_id) AS tasks, array_agg(position) AS positions, array_agg(token) AS tokens, array_agg(key) AS names,
        array_agg(value::numeric) AS amounts INTO spent
    FROM (SELECT *, nextval('fanout.claim_token') AS token FROM unnest(p_requests, p_amounts) c(id, amounts) WHERE id = ANY (open)) c,
        LATERAL (SELECT task_id, position FROM fanout.request WHERE id = c.id LIMIT 1) r, jsonb_each_text(c.amounts);

    PERFORM fanout.remove_requests(twins || ARRAY(
        SELECT id FROM fanout.request WHERE id = ANY (open)
            AND (p_verdicts[array_position(p_requests, id)] IN ('answered', 'refused') OR NOT fanout.wants_answers(task_id, position))));
    UPDATE fanout.request SET order_id = NULL, faults = faults + (p_verdicts[array_position(p_requests, id)] = 'fault')::integer WHERE id = ANY (open);
    PERFORM fanout.record_spending(spent.tasks, spent.positions, spent.tokens, spent.names, spent.amounts) WHERE spent.tasks IS NOT NULL;
    RETURN open;
END $$;

-- How many of a root's items its budget lets be out under economy, where a round takes hours and each call is held to the
-- budget as it is ordered. That is as many as it pays for at the mean cost. Until one has ended, their first calls may
-- take a quarter of it, which leaves room for later ones, or a twelfth while every estimate is a guess. Null is any number.
CREATE OR REPLACE FUNCTION fanout.economy_allows(root fanout.task) RETURNS numeric
LANGUAGE plpgsql STABLE AS $$
DECLARE
    expected jsonb;
    times integer := CASE WHEN root.spent IS NULL THEN 12 ELSE 4 END;
BEGIN
    IF root.finished_spent IS NULL THEN
        SELECT jsonb_strip_nulls(jsonb_build_object('usd', times * sum(usd) / count(DISTINCT asker), 'tokens', times * sum(tokens) / count(DISTINCT asker)))
        INTO expected FROM (
            SELECT usd, tokens, CASE WHEN task_id = root.id THEN position ELSE -task_id END AS asker FROM (
                SELECT * FROM fanout.request WHERE root_id = root.id AND order_id IS NULL
                UNION ALL SELECT r.* FROM fanout.provider_order o, LATERAL (SELECT * FROM fanout.request WHERE order_id = o.id LIMIT 200) r
                WHERE o.root_id = root.id) asked
            LIMIT 200) r;
        IF expected = '{}' THEN
            RETURN 1;
        END IF;
    END IF;
    RETURN (
        SELECT min(greatest(1, floor((value::numeric - coalesce((root.spent -> key)::numeric, 0)) / cost)))
        FROM jsonb_each(root.budget), coalesce((expected -> key)::numeric, fanout.mean_cost(root, key)) cost
        WHERE cost > 0);
END $$;

-- What a task's tree has asked of providers and not yet got, or null. Orders that it waits to inherit count too.
CREATE OR REPLACE FUNCTION fanout.economy_facts(t fanout.task) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    root bigint := coalesce(t.root_id, t.id);
BEGIN
    IF NOT t.has_requests OR (t.root_id IS NOT NULL AND NOT EXISTS (SELECT FROM fanout.request WHERE task_id = t.id)) THEN
        RETURN NULL;
    END IF;
    RETURN (
        SELECT json_build_object('trouble', q.message ->> 'trouble',
            'unordered', (SELECT count(*) FROM fanout.request WHERE root_id = root AND order_id IS NULL),
            'batches', ARRAY(
                SELECT json_build_object('provider', kind::json ->> 'provider', 'id', batch, 'calls', calls, 'since', created_at)
                FROM fanout.provider_order WHERE root_id = root OR heir_id = root ORDER BY id))
        FROM (SELECT) one LEFT JOIN fanout.queue q ON q.message_id = fanout.message_id(root, -6));
END $$;

-- What a sample that paid providers their full price would cost in all, were the rest run with economy. Otherwise null.
CREATE OR REPLACE FUNCTION fanout.projected_with_economy(t fanout.task) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    projected jsonb := fanout.projected(t);
    calls numeric := (
        SELECT sum((call ->> 'usd')::numeric) FROM fanout.step
        WHERE task_id = ANY (t.id || ARRAY(SELECT id FROM fanout.task WHERE parent_id = t.id)) AND call ? 'could_wait');
    usd numeric := (projected -> 'usd')::numeric;
    spent numeric := (t.spent -> 'usd')::numeric;
BEGIN
    RETURN CASE WHEN calls > 0 AND spent > 0 THEN
        projected || jsonb_build_object('usd', trim_scale(round(usd - (usd - spent) * least(calls / spent, 1) / 2, scale(usd) + 1))) END;
END $$;
