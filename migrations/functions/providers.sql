-- What a limit learns of its provider from the ends of its calls: outages, and the pace that it accepts.
-- The caller of each function holds the limit's lock.

CREATE OR REPLACE FUNCTION fanout.pace_of(p_key text) RETURNS fanout.pace
LANGUAGE plpgsql AS $$
DECLARE
    p fanout.pace;
BEGIN
    SELECT * INTO p FROM fanout.pace WHERE limit_name = p_key;
    IF NOT FOUND THEN
        INSERT INTO fanout.pace (limit_name) VALUES (p_key) RETURNING * INTO p;
    END IF;
    RETURN p;
END $$;

CREATE OR REPLACE FUNCTION fanout.store_pace(p fanout.pace) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE fanout.pace SET
        granted_at = p.granted_at, last_cost = p.last_cost, spent = p.spent, shut_until = p.shut_until,
        last_rate = p.last_rate, credit = p.credit, saved = p.saved, grants = p.grants, answered = p.answered,
        failed_grants = p.failed_grants, failed_items = p.failed_items, unanswered = p.unanswered, outage_grant = p.outage_grant,
        outage_since = p.outage_since, outage_error = p.outage_error, outage_item = p.outage_item, patient_until = p.patient_until,
        probe_at = p.probe_at, probe_gap = p.probe_gap, found_rate = p.found_rate, slowed_grant = p.slowed_grant,
        slowed_at = p.slowed_at, raised_at = p.raised_at, accepted = p.accepted, counted_from = p.counted_from,
        refused = p.refused, refused_cost = p.refused_cost, refused_at = p.refused_at, refusals = p.refusals
    WHERE limit_name = p.limit_name;
END $$;

-- Calls reach the provider a little unevenly, so a period is taken as 6% longer. That is at most 1 s, since the unevenness
-- does not grow with the period.
CREATE OR REPLACE FUNCTION fanout.window_of(a fanout.allowance) RETURNS float8
LANGUAGE sql IMMUTABLE AS $$ SELECT a.period + least(a.period * 0.06, 1) $$;

-- The seconds by which one unit of cost delays the next call.
CREATE OR REPLACE FUNCTION fanout.unit_of(a fanout.allowance, p fanout.pace) RETURNS float8
LANGUAGE sql IMMUTABLE AS $$ SELECT greatest(fanout.window_of(a) / a.rate, 1 / p.found_rate) $$;

-- When the latest call has been paid for. One that was granted under a higher rate delays the next by a period at most,
-- and none delays it by more than a period or a day.
CREATE OR REPLACE FUNCTION fanout.next_turn(a fanout.allowance, p fanout.pace) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
    SELECT p.granted_at + fanout.seconds(least(
        CASE WHEN a.rate < p.last_rate THEN least(p.last_cost, a.rate) ELSE p.last_cost END * fanout.unit_of(a, p),
        greatest(fanout.window_of(a), 86400)))
$$;

-- Credit lets the next call start sooner, and is then taken off its cost.
CREATE OR REPLACE FUNCTION fanout.next_start(a fanout.allowance, p fanout.pace) RETURNS timestamptz
LANGUAGE sql STABLE AS $$ SELECT fanout.next_turn(a, p) - fanout.seconds(least(p.credit * fanout.unit_of(a, p), 1e9)) $$;

-- The unused rate that is saved up, to at most p_most. A call that is paid from it does not delay the next.
-- A provider that has refused calls takes less than was declared, so nothing is saved until the pace has recovered.
CREATE OR REPLACE FUNCTION fanout.saved_up(a fanout.allowance, p fanout.pace, p_most numeric, moment timestamptz) RETURNS numeric
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN p_most > 0 AND p.found_rate IS NULL AND a.rate < 'infinity' THEN least(p_most, p.saved + greatest(0,
        (date_part('epoch', moment) - date_part('epoch', fanout.next_turn(a, p))) / fanout.unit_of(a, p)))::numeric ELSE 0 END
$$;

CREATE OR REPLACE FUNCTION fanout.end_outage(p fanout.pace) RETURNS fanout.pace
LANGUAGE plpgsql AS $$
BEGIN
    p.outage_grant := NULL;
    p.outage_since := NULL;
    p.outage_error := NULL;
    p.outage_item := NULL;
    p.patient_until := NULL;
    p.probe_at := NULL;
    p.probe_gap := NULL;
    PERFORM fanout.wake_lines(p.limit_name, NULL, NULL);
    RETURN p;
END $$;

-- Count failed calls, each a grant's number and its message. Five in a row, of three items or more, are an outage.
-- They are taken in the order of their grants: errors often come back sooner than answers, and would look like a row.
CREATE OR REPLACE FUNCTION fanout.note_failures(p fanout.pace, p_news jsonb, moment timestamptz) RETURNS fanout.pace
LANGUAGE plpgsql AS $$
DECLARE
    backoff float8 := p_news -> 'backoff';
BEGIN
    WITH failed(number, item) AS (
        SELECT * FROM unnest(p.failed_grants, p.failed_items)
        UNION SELECT (f ->> 0)::bigint, (f ->> 1)::uuid FROM jsonb_array_elements(p_news -> 'failed') f
    ), latest AS (
        -- One item's many calls must not crowd the other items out.
        SELECT * FROM (SELECT *, row_number() OVER (PARTITION BY item ORDER BY number DESC) AS place FROM failed) f
        WHERE number > p.answered AND place <= 5 ORDER BY number DESC LIMIT 100
    )
    SELECT coalesce(array_agg(number), '{}'), coalesce(array_agg(item), '{}') INTO p.failed_grants, p.failed_items FROM latest;

    IF p.outage_grant IS NULL THEN
        SELECT max(number) INTO p.outage_grant
        FROM unnest(p.failed_grants, p.failed_items) f(number, item) JOIN unnest(p.unanswered) streak ON number <@ streak
        GROUP BY streak HAVING count(*) >= 5 AND count(DISTINCT item) >= 3 ORDER BY 1 LIMIT 1;
        IF p.outage_grant IS NULL THEN
            RETURN p;
        END IF;
        p.outage_since := moment;
        p.patient_until := moment + fanout.seconds((p_news -> 'patience')::float8);
        p.probe_gap := backoff;
    ELSIF (p_news -> 'probe_failed')::boolean OR moment >= p.patient_until THEN
        -- The provider may be back for a whole gap before anyone knows. So gaps grow by a tenth while there are items
        -- that have not failed yet, and double once probes spend the retries of those that have.
        p.probe_gap := p.probe_gap * CASE WHEN (p_news -> 'first_attempt')::boolean THEN 1.1 ELSE 2 END;
        p.probe_gap := least(greatest(p.probe_gap, backoff), 6 * backoff);
    ELSE
        RETURN p;
    END IF;
    p.outage_error := p_news ->> 'error';
    p.outage_item := p_news -> 'failed' -> -1 ->> 1;
    p.probe_at := moment + fanout.seconds(greatest(p.probe_gap, (p_news -> 'retry_after')::float8));
    RETURN p;
END $$;

-- Lower the pace to what the provider has accepted. This waits for the end of a 429's hold, when the calls that were
-- granted with it have been refused too.
CREATE OR REPLACE FUNCTION fanout.slow_down(a fanout.allowance, p fanout.pace, moment timestamptz) RETURNS fanout.pace
LANGUAGE plpgsql AS $$
DECLARE
    -- A long hold is left out. A guess that is too high is soon corrected, and one that is too low takes many slow calls.
    measured float8 := p.accepted / greatest(
        extract(epoch FROM least(moment, p.refused_at + interval '1 s') - p.counted_from), 0.01);
    -- If everything is refused, that says nothing of a pace. Fractional costs then leave a rounding error.
    some_accepted boolean := p.accepted > p.refused_cost * 1e-9;
BEGIN
    p.slowed_at := moment;
    IF some_accepted AND p.found_rate IS NULL THEN
        p.slowed_at := NULL;
        p.found_rate := least(greatest(measured, p.refused_cost / p.refused), 0.9 * a.rate / fanout.window_of(a));
    ELSIF some_accepted THEN
        p.found_rate := least(greatest(measured, p.found_rate * 0.75 ^ least(p.refused, 100)), 0.9 * p.found_rate);
    END IF;
    p.slowed_grant := p.grants;
    p.raised_at := moment;
    p.accepted := 0;
    p.counted_from := NULL;
    p.refused := 0;
    p.refused_cost := 0;
    p.refused_at := NULL;
    RETURN p;
END $$;

-- Raise a pace that holds calls back: gently just after a 429, since the provider's bound is near, and then faster.
-- A first guess has no `slowed_at`. It is rough, and rises quickly until the next 429.
CREATE OR REPLACE FUNCTION fanout.speed_up(a fanout.allowance, p fanout.pace, p_answers integer, moment timestamptz)
RETURNS fanout.pace
LANGUAGE plpgsql AS $$
DECLARE
    calm float8 := coalesce(extract(epoch FROM moment - p.slowed_at), 1000);
BEGIN
    IF EXISTS (SELECT FROM fanout.limit_line WHERE limit_key = p.limit_name AND waiting > 0) OR calm > 60 THEN
        p.found_rate := p.found_rate * (1 + least(
            0.2, p_answers * 0.02 * (1 + calm / 300), extract(epoch FROM moment - p.raised_at) * (0.005 + calm / 1000)));
    END IF;
    p.raised_at := moment;
    IF p.found_rate >= least(a.rate / fanout.window_of(a), 1e18) THEN
        p.found_rate := NULL;
    END IF;
    RETURN p;
END $$;

-- Apply what one process has seen of a key's calls. store/permits.py describes the news.
CREATE OR REPLACE FUNCTION fanout.learn(p_key text, p_news jsonb, moment timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    a fanout.allowance;
    p fanout.pace := fanout.pace_of(p_key);
    owed numeric := p_news -> 'owed';
BEGIN
    IF p.found_rate IS NOT NULL OR owed <> 0 THEN
        SELECT * INTO STRICT a FROM fanout.allowance WHERE kind = 'limit' AND name = split_part(p_key, '/', 1);
    END IF;
    p.shut_until := greatest(p.shut_until, moment + fanout.seconds((p_news -> 'hold')::float8));

    IF p_news ? 'answered' THEN
        -- A failover can take the count of grants back.
        p.answered := least(greatest(p.answered, (p_news -> 'answered')::bigint), p.grants);
        IF p.answered > p.outage_grant THEN
            p := fanout.end_outage(p);
        END IF;
        IF p.answered > p.slowed_grant THEN
            p.refusals := 0;
        END IF;
        IF p.found_rate IS NOT NULL AND p.refused_at IS NULL THEN
            p := fanout.speed_up(a, p, (p_news -> 'answers')::integer, moment);
        END IF;
    END IF;
    IF p_news ?| '{failed, unused}' THEN
        SELECT range_agg(streak) INTO p.unanswered FROM (
            SELECT unnest(p.unanswered + range_agg(int8range(number, number + 1))) AS streak FROM (
                SELECT (f ->> 0)::bigint FROM jsonb_array_elements(p_news -> 'failed') f
                UNION ALL SELECT number::bigint FROM jsonb_array_elements(p_news -> 'unused') number) ended(number)
            ORDER BY 1 DESC LIMIT 100) latest;
    END IF;
    IF upper(p.unanswered) <= p.answered THEN
        p.unanswered := '{}';
        p.failed_grants := '{}';
        p.failed_items := '{}';
    ELSIF p_news ? 'failed' THEN
        p := fanout.note_failures(p, p_news, moment);
    END IF;

    -- Calls that were granted before the pace was last lowered do not lower it again.
    IF (p_news -> 'refused')::bigint > p.slowed_grant THEN
        IF p.refused_at IS NULL THEN
            p.refused_at := moment;
            p.refusals := p.refusals + 1;
        END IF;
        p.refused := p.refused + (p_news -> 'refusals')::integer;
        p.refused_cost := p.refused_cost + (p_news -> 'refused_cost')::float8;
        p.accepted := p.accepted - (p_news -> 'refused_cost')::float8;
        IF NOT p_news ? 'hold' THEN
            p.shut_until := greatest(p.shut_until, p.refused_at + fanout.seconds(least(5,
                CASE WHEN p.found_rate IS NULL THEN 1 ELSE 0.25 END * 2 ^ least(p.refusals - 1, 5))));
        END IF;
    END IF;

    IF owed <> 0 THEN
        p.accepted := p.accepted + owed;
    END IF;
    IF owed < 0 AND fanout.unit_of(a, p) > 0 THEN
        p.credit := least(p.credit - owed, a.rate::numeric);
    ELSIF owed > 0 AND fanout.unit_of(a, p) > 0 THEN
        -- A debt takes the next turn, as a call would.
        p.saved := fanout.saved_up(a, p, a.rate::numeric, moment);
        p.granted_at := greatest(moment, fanout.next_turn(a, p));
        INSERT INTO fanout.spend VALUES (p_key, p.spent, p.granted_at);
        p.spent := p.spent + owed;
        p.last_cost := owed;
        p.last_rate := a.rate;
    END IF;
    PERFORM fanout.store_pace(p);
END $$;

-- End the holds of a limit, for every group or for the one given, and forget the pace that was found.
CREATE OR REPLACE FUNCTION fanout.reopen_limit(p_name text, p_group text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    p fanout.pace;
BEGIN
    PERFORM fanout.lock_limit(p_name);
    FOR p IN
        SELECT * FROM fanout.pace
        WHERE split_part(limit_name, '/', 1) = p_name AND (p_group IS NULL OR limit_name = p_name || '/' || p_group)
    LOOP
        p := fanout.end_outage(p);
        p.shut_until := '-infinity';
        p.granted_at := least(p.granted_at, clock_timestamp() + interval '50 ms');
        p.answered := p.grants;
        p.slowed_grant := p.grants;
        p.found_rate := NULL;
        p.refused := 0;
        p.refused_cost := 0;
        p.refused_at := NULL;
        p.refusals := 0;
        PERFORM fanout.store_pace(p);
    END LOOP;
END $$;

-- Forget up to 1,000 groups of a limit that have not used it for a day and a period. Returns how many.
CREATE OR REPLACE FUNCTION fanout.forget_idle_groups(p_name text) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    keys text[];
BEGIN
    PERFORM fanout.lock_limit(p_name);
    keys := ARRAY(
        SELECT limit_name FROM fanout.pace p JOIN fanout.allowance a ON a.kind = 'limit' AND a.name = p_name
        WHERE starts_with(limit_name, p_name || '/')
            AND greatest(granted_at, shut_until) < clock_timestamp() - interval '1 day' - fanout.seconds(a.period)
            AND NOT EXISTS (SELECT FROM fanout.limit_line WHERE limit_key = p.limit_name)
        LIMIT 1000);
    DELETE FROM fanout.spend WHERE limit_name = ANY (keys);
    WITH forgotten AS (DELETE FROM fanout.pace WHERE limit_name = ANY (keys) RETURNING spent)
    UPDATE fanout.allowance SET forgotten_spent = forgotten_spent + (SELECT sum(spent) FROM forgotten)
    WHERE kind = 'limit' AND name = p_name AND cardinality(keys) > 0;
    RETURN cardinality(keys);
END $$;

-- An error may quote an item's data, so it goes when its task is deleted. Takes the limits' locks itself.
CREATE OR REPLACE FUNCTION fanout.forget_errors_of(p_task bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    keys text[] := ARRAY(
        SELECT limit_name FROM fanout.pace WHERE outage_item BETWEEN fanout.message_id(p_task, 0) AND fanout.message_id(p_task, -1));
BEGIN
    PERFORM fanout.lock_limit(name) FROM (SELECT split_part(key, '/', 1) FROM unnest(keys) key ORDER BY hashtext(split_part(key, '/', 1))) l(name);
    UPDATE fanout.pace SET outage_error = 'its task has been deleted', outage_item = NULL
    WHERE limit_name = ANY (keys) AND outage_item BETWEEN fanout.message_id(p_task, 0) AND fanout.message_id(p_task, -1);
END $$;
