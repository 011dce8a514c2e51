-- Recording how runs ended. Every write needs the claim's token, so a late or repeated outcome does nothing.
-- The outcomes are those of fanout_core.model.states.Outcome, and 'lapsed': the claim's whole worker was lost.

-- Put a claimed message back. It keeps its rank, unless a delay makes it rank afresh when it is due: see promote_due.
CREATE OR REPLACE FUNCTION fanout.requeue(m fanout.queue, p_outcome text, p_delay float8) RETURNS fanout.queue
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE fanout.queue SET
        state = 'queued', owner = NULL, token = NULL, claimed_at = NULL, reserved = false, mtime = clock_timestamp(),
        due_at = clock_timestamp() + fanout.seconds(p_delay), message = m.message,
        actor_name = coalesce((SELECT fanout.awaited_actor(t, m.actor_name) FROM fanout.task t WHERE id = m.task_id), m.actor_name),
        batch_size = NULL, leader = NULL, batch_most = m.batch_most,
        rank = m.rank, crowd = m.crowd, lapsed = m.lapsed AND m.crowd IS NOT NULL,
        attempt = attempt + (p_outcome = 'retry')::integer, deferrals = deferrals + (p_outcome = 'deferred')::integer
    WHERE message_id = m.message_id RETURNING * INTO m;
    PERFORM pg_notify('fanout_work', m.queue_name);
    RETURN m;
END $$;

-- An ordinary actor's message. The payload is the message as Dramatiq's middleware left it, if that changed it.
CREATE OR REPLACE FUNCTION fanout.settle_actor(m fanout.queue, p_outcome text, p_payload text, p_delay float8) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    m.message := coalesce(p_payload::json, m.message);
    IF p_outcome IN ('succeeded', 'failed') THEN
        UPDATE fanout.queue SET
            state = CASE p_outcome WHEN 'succeeded' THEN 'done' ELSE 'rejected' END::fanout.state,
            owner = NULL, token = NULL, reserved = false, crowd = NULL, message = m.message, mtime = clock_timestamp()
        WHERE message_id = m.message_id;
    ELSE
        PERFORM fanout.requeue(m, p_outcome, p_delay);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION fanout.settle_finish(m fanout.queue, p_outcome text, p_payload text, p_delay float8) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF p_outcome IN ('succeeded', 'failed') THEN
        DELETE FROM fanout.queue WHERE message_id = m.message_id;
        UPDATE fanout.task SET
            finishing = false,
            result = CASE p_outcome WHEN 'succeeded' THEN p_payload END::json,
            finish_error = nullif(concat_ws('; ', CASE p_outcome WHEN 'failed' THEN p_payload END,
                CASE WHEN has_on_item THEN fanout.on_item_failures(id) END), '')
        WHERE id = m.task_id;
        PERFORM fanout.drop_steps(m.task_id, '{-2}') WHERE p_outcome = 'succeeded';
        PERFORM fanout.tell_parent(t) FROM fanout.task t WHERE id = m.task_id AND parent_id IS NOT NULL;
        PERFORM pg_notify('fanout_task', m.task_id::text);
    ELSE
        PERFORM fanout.requeue(m, p_outcome, CASE WHEN p_outcome <> 'parked' OR fanout.awaits_answers(m.task_id, -2) THEN p_delay END);
    END IF;
END $$;

-- The message holds the number of the pause that it tells of, and comes back if there has been another since.
CREATE OR REPLACE FUNCTION fanout.settle_on_pause(m fanout.queue, p_outcome text, p_delay float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    told integer := m.message::text;
BEGIN
    IF p_outcome NOT IN ('succeeded', 'failed') THEN
        PERFORM fanout.requeue(m, p_outcome, p_delay);
        RETURN;
    END IF;
    DELETE FROM fanout.queue WHERE message_id = m.message_id;
    PERFORM fanout.drop_steps(m.task_id, '{-5}');
    SELECT * INTO t FROM fanout.task WHERE id = m.task_id AND pauses > told;
    IF FOUND THEN
        t.pauses := told + 1;
        PERFORM fanout.enqueue_control(t, -5);
    END IF;
    PERFORM pg_notify('fanout_task', m.task_id::text);
END $$;

-- A manager's last batch is dispatched here, so a small task needs no round trip of its own for that.
CREATE OR REPLACE FUNCTION fanout.settle_manager(m fanout.queue, p_outcome text, p_payload text, p_delay float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    again boolean := true;
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = m.task_id;
    IF p_outcome = 'failed' AND t.relisting THEN
        PERFORM fanout.fail_relisting(t.id, p_payload);
        RETURN;
    ELSIF p_outcome = 'failed' THEN
        PERFORM fanout.stop_task(t.id, 'failed', p_payload);
    ELSIF p_outcome = 'succeeded' THEN
        -- More is left if the task was resumed while this manager ran.
        again := fanout.dispatch_batch(t, 1000) > 0 OR NOT t.frozen;
    END IF;
    IF again AND p_outcome <> 'failed' AND t.state IN ('pending', 'processing') THEN
        PERFORM fanout.requeue(m, p_outcome, p_delay);
    ELSE
        DELETE FROM fanout.queue WHERE message_id = m.message_id;
    END IF;
END $$;

-- Any end of a child but success. Returns the item's new state, or null if it already had an outcome.
CREATE OR REPLACE FUNCTION fanout.settle_child(m fanout.queue, p_task_state text, p_outcome text, p_payload text, p_delay float8)
RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    new_state text;
    waits boolean := false;
BEGIN
    IF p_outcome = 'parked' AND p_payload = 'economy' THEN
        p_delay := CASE WHEN fanout.awaits_answers(m.task_id, m.position) THEN p_delay END;
    ELSIF p_outcome = 'parked' AND p_payload IS NOT NULL THEN
        waits := fanout.park(m, p_payload::bigint);
        p_delay := CASE WHEN waits THEN p_delay END;
    END IF;
    UPDATE fanout.item SET
        state = CASE WHEN p_outcome = 'failed' THEN 'failed' WHEN p_task_state = 'cancelling' AND NOT waits THEN 'cancelled' ELSE state END,
        sleeping = p_outcome = 'parked' AND p_payload IS NULL,
        error = CASE WHEN p_outcome IN ('failed', 'retry') THEN p_payload ELSE error END,
        attempts = CASE WHEN p_outcome = 'released' THEN attempts ELSE retries + 1 END,
        retries = retries + (p_outcome = 'retry')::integer,
        deferrals = deferrals + (p_outcome = 'deferred')::integer,
        due_at = clock_timestamp() + fanout.seconds(p_delay)
    WHERE task_id = m.task_id AND position = m.position AND state = 'pending'
    RETURNING state INTO new_state;
    IF new_state = 'pending' AND p_task_state <> 'paused' THEN
        PERFORM fanout.requeue(m, p_outcome, p_delay);
    ELSE
        DELETE FROM fanout.queue WHERE message_id = m.message_id;
    END IF;
    IF new_state <> 'pending' THEN
        PERFORM fanout.note_outcomes(m.task_id, ARRAY[m.position]);
    END IF;
    RETURN new_state;
END $$;

-- Settle one message of any kind, where p_died messages have died together.
-- Returns the new state of its item, and a log event if there is something to tell.
CREATE OR REPLACE FUNCTION fanout.settle_one(
    p_id uuid, p_token bigint, p_outcome text, p_payload text, p_delay float8, p_died integer, OUT item_state text, OUT event json
)
LANGUAGE plpgsql AS $$
DECLARE
    m fanout.queue;
    traceback text;
BEGIN
    SELECT * INTO m FROM fanout.queue WHERE message_id = p_id AND token = p_token FOR UPDATE;
    IF NOT FOUND THEN
        RETURN;
    END IF;

    -- A traceback rides behind its error's text, so that the outcomes that have none pay nothing for it.
    IF p_outcome IN ('failed', 'retry', 'probed', 'progressed') AND m.task_id IS NOT NULL THEN
        traceback := nullif(split_part(p_payload, E'\x1etraceback\x1e', 2), '');
        p_payload := split_part(p_payload, E'\x1etraceback\x1e', 1);
    END IF;

    IF p_outcome IN ('died', 'lapsed') AND m.reserved THEN
        p_outcome := 'released';
    ELSIF p_outcome IN ('died', 'lapsed') THEN
        m.crowd := fanout.crowd_after_death(m, p_died, p_outcome = 'lapsed');
        m.lapsed := m.lapsed OR p_outcome = 'lapsed';
        IF m.crowd < 0 THEN
            p_outcome := 'failed';
            p_payload := p_payload || '; this happened at least 4 times, twice while it ran alone';
        END IF;
        IF m.task_id IS NULL THEN
            p_payload := NULL;
        END IF;
    ELSIF p_outcome = 'probed' THEN
        -- Or the same few items would come due, probe and fail until their retries were spent.
        p_outcome := 'retry';
        m.rank := greatest(m.rank, (SELECT last_rank + 1 FROM fanout.task WHERE id = m.task_id AND m.position >= 0));
    ELSIF p_outcome = 'progressed' THEN
        -- It is a retry in all but its cost.
        p_outcome := 'retry';
        UPDATE fanout.queue SET attempt = attempt - 1 WHERE message_id = m.message_id;
        UPDATE fanout.item SET retries = retries - 1 WHERE task_id = m.task_id AND position = m.position;
    ELSIF p_outcome = 'split' THEN
        m.batch_most := (m.batch_size + 1) / 2;
        p_outcome := 'released';
    ELSIF p_outcome = 'parked' THEN
        -- It got as far as it could, so it is no suspect. Or an item that polls for days would run alone at each waking.
        m.crowd := NULL;
    ELSIF p_outcome = 'paused' THEN
        PERFORM fanout.pause_task(m.task_id, p_payload);
    END IF;

    IF p_outcome IN ('failed', 'retry', 'died', 'lapsed') AND m.position NOT IN (-3, -4, -6) THEN
        PERFORM fanout.record_failed_run(m, p_payload, traceback);
    END IF;
    IF m.task_id IS NULL THEN
        PERFORM fanout.settle_actor(m, p_outcome, p_payload, p_delay);
        RETURN;
    ELSIF m.position = -4 THEN
        item_state := fanout.settle_wake(m);
        RETURN;
    ELSIF m.position = -6 THEN
        PERFORM fanout.settle_collector(m, p_outcome, p_payload, p_delay);
    ELSIF m.position = -5 THEN
        PERFORM fanout.settle_on_pause(m, p_outcome, p_delay);
    ELSIF m.position = -3 THEN
        PERFORM fanout.settle_on_item(m, p_outcome, p_payload);
    ELSIF m.position = -2 THEN
        PERFORM fanout.settle_finish(m, p_outcome, p_payload, p_delay);
    ELSIF m.position = -1 THEN
        PERFORM fanout.settle_manager(m, p_outcome, p_payload, p_delay);
    ELSE
        item_state := fanout.settle_child(m, (SELECT state FROM fanout.task WHERE id = m.task_id), p_outcome, p_payload, p_delay);
    END IF;

    IF p_outcome NOT IN ('succeeded', 'released', 'dropped', 'parked') THEN
        event := json_build_object(
            'level', CASE p_outcome WHEN 'failed' THEN 'error' ELSE 'warning' END, 'type', p_outcome, 'message', p_payload,
            'actor', m.actor_name, 'key', (SELECT key FROM fanout.item WHERE task_id = m.task_id AND position = m.position),
            'attempt', m.attempt, 'fields', json_strip_nulls(json_build_object('retry_in', round(p_delay::numeric, 3))));
    END IF;
END $$;

-- Record a set of successful children of one task. Returns how many counted.
CREATE OR REPLACE FUNCTION fanout.settle_successes(p_task bigint, p_ids uuid[], p_tokens bigint[], p_positions integer[], p_results text[])
RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    standing bigint[];
    counted integer;
BEGIN
    -- No two claims share a token, so the two lists need no pairing. In this form the tokens are hashed.
    WITH gone AS (DELETE FROM fanout.queue WHERE message_id = ANY (p_ids) AND (token IN (SELECT unnest(p_tokens))) IS TRUE RETURNING token)
    SELECT array_agg(token) INTO standing FROM gone;

    -- A plain join on the position was rejected: with statistics from when the table was small, it scans the whole task.
    UPDATE fanout.item i SET
        state = 'succeeded', result = o.result::json, result_bytes = octet_length(o.result), error = NULL, previous_result = NULL,
        warned = fanout.warned(o.result),
        attempts = i.retries + 1, due_at = NULL
    FROM (
        SELECT r.result, (SELECT ctid FROM fanout.item WHERE task_id = p_task AND position = r.position) AS address
        FROM unnest(p_tokens, p_positions, p_results) r(token, position, result)
        WHERE cardinality(standing) = cardinality(p_tokens) OR r.token = ANY (standing)
        OFFSET 0
    ) o
    WHERE i.ctid = o.address AND i.state = 'pending';
    GET DIAGNOSTICS counted = ROW_COUNT;

    IF (SELECT spent IS NOT NULL OR budget IS NOT NULL OR has_on_item FROM fanout.task WHERE id = p_task) THEN
        PERFORM fanout.note_outcomes(p_task, CASE WHEN cardinality(standing) = cardinality(p_tokens) THEN p_positions
            ELSE ARRAY(SELECT position FROM unnest(p_tokens, p_positions) r(token, position) WHERE token = ANY (standing)) END);
    END IF;

    -- Steps only serve a later run, and an item that succeeded has none.
    IF EXISTS (SELECT FROM fanout.step WHERE task_id = p_task) THEN
        PERFORM fanout.drop_steps(p_task, ARRAY(
            SELECT position FROM fanout.item WHERE task_id = p_task AND position = ANY (p_positions) AND state = 'succeeded'));
    END IF;
    RETURN counted;
END $$;

-- Record outcomes, count them, and close each task that they complete, all in the caller's one transaction.
CREATE OR REPLACE FUNCTION fanout.settle(
    p_ids uuid[], p_tokens bigint[], p_tasks bigint[], p_positions integer[], p_outcomes text[], p_payloads text[], p_delays float8[]
) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    batch record;
    one record;
    n integer;
    succeeded integer;
    failed integer;
    cancelled integer;
    events json[];
    died integer := cardinality(array_positions(p_outcomes, 'died') || array_positions(p_outcomes, 'lapsed'));
BEGIN
    FOR batch IN
        SELECT o.task_id,
            array_agg(o.id) FILTER (WHERE o.plain) AS ids,
            array_agg(o.token) FILTER (WHERE o.plain) AS tokens,
            array_agg(o.position) FILTER (WHERE o.plain) AS positions,
            array_agg(o.payload) FILTER (WHERE o.plain) AS results,
            -- Tokens rise with time, so two reclaimers lock ordinary messages in the same order.
            coalesce(array_agg(o.n ORDER BY o.token) FILTER (WHERE NOT o.plain), '{}') AS others
        FROM (
            SELECT *, (outcome = 'succeeded' AND position >= 0) IS TRUE AS plain
            FROM unnest(p_ids, p_tokens, p_tasks, p_positions, p_outcomes, p_payloads)
                WITH ORDINALITY u(id, token, task_id, position, outcome, payload, n)
        ) o
        GROUP BY o.task_id ORDER BY o.task_id
    LOOP
        PERFORM FROM fanout.task WHERE id = batch.task_id FOR NO KEY UPDATE;
        succeeded := 0;
        failed := 0;
        cancelled := 0;
        events := '{}';
        FOREACH n IN ARRAY batch.others LOOP
            one := fanout.settle_one(p_ids[n], p_tokens[n], p_outcomes[n], p_payloads[n], p_delays[n], died);
            failed := failed + (one.item_state IS NOT DISTINCT FROM 'failed')::integer;
            cancelled := cancelled + (one.item_state IS NOT DISTINCT FROM 'cancelled')::integer;
            IF one.event IS NOT NULL THEN
                events := array_append(events, one.event);
            END IF;
        END LOOP;
        CONTINUE WHEN batch.task_id IS NULL;
        IF batch.ids IS NOT NULL THEN
            succeeded := fanout.settle_successes(batch.task_id, batch.ids, batch.tokens, batch.positions, batch.results);
        END IF;
        IF cardinality(events) > 0 THEN
            PERFORM fanout.add_events(batch.task_id, 'log', events);
        END IF;
        PERFORM fanout.advance_task(batch.task_id, succeeded, failed, cancelled);
    END LOOP;
END $$;
