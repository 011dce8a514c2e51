-- Entry points that only the code of revision 0001 calls. Each keeps its arguments and its reply, and obeys today's rules.

-- One process's round trip for one limit, as line 0. It lists every permit that it holds or waits for, by its number.
-- The reply has `granted` (requests, each with the seconds until it may start), `standing` (the requests whose claim
-- stands), `rate` (a request that costs more fails), and `retry_in` (the seconds until its next turn, if that is known).
CREATE OR REPLACE FUNCTION fanout.trade_slots(
    p_limit text, p_process bigint, p_trade bigint,
    p_tickets bigint[], p_ids uuid[], p_tokens bigint[], p_costs numeric[], p_held boolean[], p_shut float8
) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz;
    most float8;
    p fanout.pace;
    w record;
    reply json;
    granted json;
    held_before bigint;
BEGIN
    PERFORM fanout.lock_limit(p_limit);
    UPDATE fanout.process SET trades = p_trade WHERE id = p_process AND trades < p_trade;
    IF NOT FOUND THEN
        RETURN '{"granted": [], "standing": [], "rate": null, "retry_in": null}';
    END IF;
    moment := clock_timestamp();
    SELECT greatest(declared_rate, rate, 1) INTO STRICT most FROM fanout.allowance WHERE kind = 'limit' AND name = p_limit;
    -- This code does not report how its calls end, so it could never end an outage or raise a pace by itself.
    p := fanout.pace_of(p_limit);
    IF NOT EXISTS (SELECT FROM fanout.limit_line WHERE limit_key = p_limit AND line > 0) THEN
        IF p.probe_at < moment THEN
            p := fanout.end_outage(p);
        END IF;
        p.found_rate := CASE WHEN p.raised_at > moment - interval '1 min' THEN p.found_rate END;
    END IF;
    p.shut_until := greatest(p.shut_until, moment + fanout.seconds(p_shut));
    PERFORM fanout.store_pace(p);

    SELECT count(*) INTO held_before FROM fanout.slot WHERE limit_name = p_limit AND owner = p_process AND held;
    DELETE FROM fanout.slot
    WHERE limit_name = p_limit AND (owner = p_process OR (SELECT id FROM fanout.process WHERE id = owner) IS NULL);
    INSERT INTO fanout.slot (limit_name, owner, ticket, message_id, token, cost, held, since, seen_at)
    SELECT p_limit, p_process, t.*, moment, moment
    FROM unnest(p_tickets, p_ids, p_tokens, p_costs, p_held) t(ticket, id, token, cost, held)
    WHERE held OR token = (SELECT q.token FROM fanout.queue q WHERE q.message_id = t.id);

    WITH waiters AS (
        SELECT *, (SELECT task_id FROM fanout.queue q WHERE q.message_id = s.message_id) AS task FROM fanout.slot s
        WHERE limit_name = p_limit AND owner = p_process AND NOT held AND cost <= most ORDER BY ticket)
    SELECT count(*)::integer AS number, array_agg(ticket) AS tickets, coalesce(array_agg(message_id), '{}') AS ids,
        array_agg(token) AS tokens, array_agg(cost) AS costs,
        (SELECT jsonb_object_agg(task, n) FROM (SELECT task, count(*) AS n FROM waiters WHERE task > 0 GROUP BY 1) t) AS tasks
    INTO w FROM waiters;
    reply := fanout.sync_line(p_process, 0, ARRAY[p_limit], 0, ARRAY[most], '{3600}', '{0}', 0, 0, w.number, w.tasks, false,
        w.ids, w.tokens, w.costs, moment);

    WITH given AS (
        UPDATE fanout.slot SET held = true FROM json_array_elements(reply -> 0) WITH ORDINALITY a(start, n)
        WHERE limit_name = p_limit AND owner = p_process AND ticket = w.tickets[a.n] AND json_typeof(a.start) = 'number'
        RETURNING ticket, a.start)
    SELECT json_agg(json_build_array(ticket, start)) INTO granted FROM given;
    UPDATE fanout.pace SET probe_at = moment + fanout.seconds(probe_gap)
    WHERE limit_name = p_limit AND granted IS NOT NULL AND outage_grant IS NOT NULL;
    IF held_before > (SELECT count(*) FROM unnest(p_held) held WHERE held) THEN
        PERFORM fanout.wake_lines(p_limit, held_before, ARRAY[p_process, 0])
        FROM fanout.allowance WHERE kind = 'limit' AND name = p_limit AND concurrency < 'infinity';
    END IF;
    RETURN json_build_object(
        'granted', coalesce(granted, '[]'), 'retry_in', reply -> 5, 'rate', nullif(most, 'infinity'),
        'standing', ARRAY(SELECT ticket FROM fanout.slot WHERE limit_name = p_limit AND owner = p_process));
END $$;

-- Store one step. Returns whether the claim stands.
CREATE OR REPLACE FUNCTION fanout.save_step(p_id uuid, p_token bigint, p_name text, p_value json) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    m fanout.queue;
BEGIN
    SELECT * INTO m FROM fanout.queue WHERE message_id = p_id AND token = p_token FOR SHARE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    INSERT INTO fanout.step (task_id, position, name, value) VALUES (m.task_id, m.position, p_name, p_value) ON CONFLICT DO NOTHING;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION fanout.create_task(
    p_job text, p_queue text, p_key text, p_priority integer, p_params json, p_remote boolean,
    p_max_failed integer, p_max_failed_percent numeric, p_has_finish boolean, p_total integer, p_keys text[], p_data json[],
    OUT task_id bigint, OUT first_params text
)
LANGUAGE plpgsql AS $$
BEGIN
    SELECT * INTO task_id, first_params FROM fanout.submit_task(p_job, p_queue, p_key, p_priority, p_params, p_remote,
        p_max_failed, p_max_failed_percent, p_has_finish, p_total, p_keys, p_data, '{}');
END $$;

-- fanout.settle_and_claim, with a report for each dry queue too, and seven fields in each report and task.
CREATE OR REPLACE PROCEDURE fanout.exchange(
    p_worker bigint, p_process bigint, p_epoch bigint,
    p_ids uuid[], p_tokens bigint[], p_tasks bigint[], p_positions integer[], p_verdicts text[], p_payloads text[], p_delays float8[],
    p_queues text[], p_spares integer[], p_freed integer[], p_control text[], p_work text[], p_slots integer,
    INOUT reply json DEFAULT NULL
)
LANGUAGE plpgsql AS $$
DECLARE
    reports json;
    dry json;
    claims json;
    tasks json;
BEGIN
    CALL fanout.settle_and_claim(p_worker, p_process, p_epoch, p_ids, p_tokens, p_tasks, p_positions, p_verdicts, p_payloads, p_delays,
        p_queues, p_spares, p_freed, '{}', '{}', p_control, p_work, p_slots, '{}', reports, dry, claims, tasks);
    reply := json_build_array(
        ARRAY(SELECT json_build_array(r -> 0, r -> 1, r -> 2, r -> 3, r -> 4, r -> 5, r -> 6) FROM json_array_elements(reports) r)
            || ARRAY(SELECT json_build_array(name, false, NULL, false, NULL, false, reports -> 0 -> 6) FROM json_array_elements(dry) name),
        claims,
        (SELECT json_agg(json_build_array(t -> 0, t -> 1, t -> 2, t -> 3, t -> 4, t -> 5, t -> 6)) FROM json_array_elements(tasks) t));
END $$;

-- The prefix makes a regular expression match the text as it is.
CREATE OR REPLACE FUNCTION fanout.find_items(
    p_task bigint, p_after integer, p_limit integer, p_state text, p_group text, p_text text, p_json_text text,
    OUT positions integer[], OUT upto integer
)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT * INTO positions, upto
    FROM fanout.search_items(p_task, p_after, p_limit, p_state, p_group, '***=' || p_text, '***=' || p_json_text);
END $$;
