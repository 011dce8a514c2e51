-- The state that all workers share for each key of a limit. They report how calls ended, learn the pace and the outage from
-- those reports in runtime/limits, and store what they have learned.

-- Store what a worker has learned from a key's first reports, unless another has got there before it.
CREATE OR REPLACE FUNCTION fanout.store_lesson(p_key text, lesson jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE fanout.limit_state SET
        version = version + 1, memory = nullif(lesson -> 'memory', 'null'),
        reports = jsonb_path_query_array(reports, '$[$read to last]', jsonb_build_object('read', lesson -> 'read')),
        found_rate = (lesson ->> 'rate')::float8, probe_gap = (lesson ->> 'gap')::float8,
        outage_since = to_timestamp((lesson ->> 'since')::float8), probe_at = to_timestamp((lesson ->> 'probe_at')::float8),
        patient_until = to_timestamp((lesson ->> 'patient_until')::float8)
    WHERE limit_key = p_key AND version = (lesson ->> 'version')::bigint;
    IF FOUND AND (lesson ->> 'wakes')::boolean THEN
        PERFORM fanout.wake_lines(p_key, NULL, NULL);
    END IF;
END $$;

-- Apply one process's news of a key. store/run/permits.py describes that, and the reply. The caller holds the limit's lock.
CREATE OR REPLACE FUNCTION fanout.hear(p_key text, news jsonb, moment timestamptz) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    a fanout.allowance := fanout.bounds_of(p_key);
    p fanout.limit_state;
    owed numeric := coalesce((news -> 'owed')::numeric, 0);
    before json;
    calm boolean;
BEGIN
    IF news ? 'lesson' THEN
        PERFORM fanout.store_lesson(p_key, news -> 'lesson');
    END IF;
    SELECT * INTO p FROM fanout.limit_state WHERE limit_key = p_key;
    IF NOT FOUND THEN
        INSERT INTO fanout.limit_state (limit_key) VALUES (p_key) RETURNING * INTO p;
    END IF;
    before := json_build_array(p.grants, p.granted_cost, date_part('epoch', moment));
    calm := num_nonnulls(p.memory, p.found_rate, p.outage_since) = 0 AND p.reports = '[]' AND NOT news ? 'ends';
    IF calm AND news = '{}' THEN
        RETURN json_build_array(before, NULL);
    END IF;

    p.grants := p.grants + coalesce((news -> 'started')::bigint, 0);
    p.granted_cost := p.granted_cost + owed;
    -- A failover can take the count of grants back.
    p.answered := least(greatest(p.answered, (news -> 'answered')::bigint), p.grants);
    IF news ? 'hold' THEN
        p.shut_until := greatest(p.shut_until, moment + fanout.seconds((news -> 'hold')::float8));
        PERFORM fanout.recall_rooms(p_key);
    END IF;
    IF news ? 'error' THEN
        p.outage_error := news ->> 'error';
        p.outage_item := news ->> 'item';
    END IF;
    IF owed < 0 AND fanout.unit_of(a, p) > 0 THEN
        p.credit := least(p.credit - owed, a.rate::numeric);
    ELSIF owed > 0 AND fanout.unit_of(a, p) > 0 THEN
        -- A debt takes the next turn, as a call would.
        p.saved := fanout.saved_up(a, p, a.rate::numeric, moment);
        p.granted_at := greatest(moment, fanout.next_turn(a, p));
        INSERT INTO fanout.limit_window VALUES (p_key, p.charged, p.granted_at);
        p.charged := p.charged + owed;
        p.last_cost := owed;
        p.last_rate := a.rate;
    ELSIF news ? 'started' THEN
        p.granted_at := greatest(p.granted_at, moment);
    END IF;
    IF NOT calm THEN
        p.reports := p.reports || jsonb_build_array(jsonb_build_array(
            jsonb_build_array(p.grants, p.granted_cost, before -> 2), p.answered, news ? 'answered', coalesce(news -> 'ends', '[]')));
    END IF;
    PERFORM fanout.store_state(p);
    RETURN json_build_array(before, CASE WHEN NOT calm THEN json_build_array(
        p.version, p.reports, p.memory, p.reopened_after, nullif(a.rate, 'infinity') / fanout.window_of(a), p.found_rate,
        date_part('epoch', p.outage_since), date_part('epoch', p.patient_until), date_part('epoch', p.probe_at), p.probe_gap) END);
END $$;

CREATE OR REPLACE FUNCTION fanout.store_state(p fanout.limit_state) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE fanout.limit_state SET
        granted_at = p.granted_at, last_cost = p.last_cost, last_rate = p.last_rate, charged = p.charged, credit = p.credit,
        saved = p.saved, shut_until = p.shut_until, grants = p.grants, granted_cost = p.granted_cost, answered = p.answered,
        reports = p.reports, outage_error = p.outage_error, outage_item = p.outage_item
    WHERE limit_key = p.limit_key;
END $$;

-- End the holds of a limit, for every group or for the one given, and forget the pace that was found.
CREATE OR REPLACE FUNCTION fanout.reopen_limit(p_name text, p_group text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    key text;
BEGIN
    PERFORM fanout.lock_limit(p_name);
    FOR key IN
        UPDATE fanout.limit_state SET
            shut_until = '-infinity', granted_at = least(granted_at, clock_timestamp() + interval '50 ms'), reopened_after = grants,
            version = version + 1, reports = '[]', memory = NULL, found_rate = NULL,
            outage_since = NULL, patient_until = NULL, probe_at = NULL, probe_gap = NULL
        WHERE split_part(limit_key, '/', 1) = p_name AND (p_group IS NULL OR limit_key = p_name || '/' || p_group)
        RETURNING limit_key
    LOOP
        PERFORM fanout.wake_lines(key, NULL, NULL);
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
        SELECT limit_key FROM fanout.limit_state p JOIN fanout.allowance a ON a.kind = 'limit' AND a.name = p_name
        WHERE starts_with(limit_key, p_name || '/')
            AND greatest(granted_at, shut_until) < clock_timestamp() - interval '1 day' - fanout.seconds(a.period)
            AND NOT EXISTS (SELECT FROM fanout.limit_line WHERE limit_key = p.limit_key)
        LIMIT 1000);
    DELETE FROM fanout.limit_window WHERE limit_key = ANY (keys);
    WITH forgotten AS (DELETE FROM fanout.limit_state WHERE limit_key = ANY (keys) RETURNING charged)
    UPDATE fanout.allowance SET forgotten_spent = forgotten_spent + (SELECT sum(charged) FROM forgotten)
    WHERE kind = 'limit' AND name = p_name AND cardinality(keys) > 0;
    RETURN cardinality(keys);
END $$;

-- An error may quote an item's data, so it goes when its task is deleted. Takes the limits' locks itself.
CREATE OR REPLACE FUNCTION fanout.forget_errors_of(p_task bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    keys text[] := ARRAY(
        SELECT limit_key FROM fanout.limit_state WHERE outage_item BETWEEN fanout.message_id(p_task, 0) AND fanout.message_id(p_task, -1));
BEGIN
    PERFORM fanout.lock_limit(name) FROM (SELECT split_part(key, '/', 1) FROM unnest(keys) key ORDER BY hashtext(split_part(key, '/', 1))) l(name);
    UPDATE fanout.limit_state SET outage_error = 'its task has been deleted', outage_item = NULL
    WHERE limit_key = ANY (keys) AND outage_item BETWEEN fanout.message_id(p_task, 0) AND fanout.message_id(p_task, -1);
END $$;
