-- Granting limits. What they learn from the ends of calls is in providers.sql.

-- Tell the first p_count lines that wait for a key, or all with null, to ask again. p_but is an owner and a line.
CREATE OR REPLACE FUNCTION fanout.wake_lines(p_key text, p_count bigint, p_but bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('fanout_limit', concat_ws(' ', owner, line)) FROM (
        SELECT owner, line FROM fanout.limit_line
        WHERE limit_key = p_key AND next_cost IS NOT NULL AND ARRAY[owner, line] IS DISTINCT FROM p_but
            AND (p_count IS NULL OR seen_at > clock_timestamp() - interval '3 s')
        ORDER BY since, owner, line LIMIT p_count) front;
END $$;

-- How a key stands for one line. Its rivals are the other lines that keep a turn there, and some are `ahead` of it.
-- A line that has not asked for 3 s is frozen or cut off, and is passed over.
CREATE OR REPLACE FUNCTION fanout.key_state(
    p_key text, p_process bigint, p_line bigint, moment timestamptz,
    OUT a fanout.allowance, OUT p fanout.pace, OUT mine fanout.limit_line,
    OUT in_use bigint, OUT probing bigint, OUT rivals bigint, OUT ahead bigint, OUT waiting bigint, OUT rival_cost numeric
)
LANGUAGE plpgsql AS $$
BEGIN
    SELECT * INTO STRICT a FROM fanout.allowance WHERE kind = 'limit' AND name = split_part(p_key, '/', 1);
    p := fanout.pace_of(p_key);
    SELECT * INTO mine FROM fanout.limit_line WHERE limit_key = p_key AND owner = p_process AND line = p_line;
    SELECT coalesce(sum(l.in_use), 0), coalesce(sum(l.probing), 0), count(*) FILTER (WHERE rival),
        count(*) FILTER (WHERE rival AND (since, owner, line) < (coalesce(mine.since, moment), p_process, p_line)),
        coalesce(sum(l.waiting) FILTER (WHERE rival), 0), coalesce(max(next_cost) FILTER (WHERE rival), 0)
    INTO in_use, probing, rivals, ahead, waiting, rival_cost
    FROM (SELECT *, next_cost IS NOT NULL AND seen_at > moment - interval '3 s' AS rival FROM fanout.limit_line
          WHERE limit_key = p_key AND (owner, line) <> (p_process, p_line)) l;
END $$;

-- Bring a key's pace up to this moment, before calls are granted. p_idle says that no earlier call uses it or waits for it.
CREATE OR REPLACE FUNCTION fanout.pace_now(a fanout.allowance, p fanout.pace, p_patience float8, p_idle boolean, moment timestamptz)
RETURNS fanout.pace
LANGUAGE plpgsql AS $$
BEGIN
    IF p.refused_at IS NOT NULL AND p.shut_until <= moment + interval '50 ms' THEN
        p := fanout.slow_down(a, p, moment);
    END IF;
    -- A pace that was found with light calls may be far too low for heavy ones, so none delays the next by over a minute.
    IF p.found_rate < p.last_cost / 60 THEN
        p.found_rate := CASE WHEN p.last_cost / 60 < a.rate / fanout.window_of(a) THEN p.last_cost / 60 END;
    END IF;
    IF p.refused_at IS NULL AND (p.counted_from IS NULL OR fanout.next_turn(a, p) < moment - interval '10 s') THEN
        p.counted_from := moment;
        p.accepted := 0;
    ELSIF p.refused_at IS NULL AND p.counted_from < moment - interval '2 min' THEN
        p.counted_from := moment - (moment - p.counted_from) / 2;
        p.accepted := p.accepted / 2;
    END IF;
    -- Rate that nobody used is lost, and credit with it.
    IF p.credit > 0 THEN
        p.credit := greatest(0, p.credit - greatest(0, coalesce(
            extract(epoch FROM moment - fanout.next_turn(a, p)) / nullif(fanout.unit_of(a, p), 0), p.credit))::numeric);
    END IF;
    -- An outage that nobody has probed for a while was left by an earlier task, and must not have used up the patience.
    IF p_idle AND p.outage_grant IS NOT NULL AND greatest(p.probe_at, p.granted_at) + fanout.seconds(greatest(p.probe_gap, 60)) < moment THEN
        p.patient_until := moment + fanout.seconds(p_patience);
    END IF;
    RETURN p;
END $$;

-- Record one line's counts, and grant as many as may be of the calls at its head, each all its keys at one instant.
-- store/permits.py describes the arguments, and the reply.
CREATE OR REPLACE FUNCTION fanout.sync_line(
    p_process bigint, p_line bigint, p_keys text[], p_retaken integer, p_most float8[], p_patience float8[], p_bursts numeric[],
    p_in_use integer, p_probing integer, p_waiting integer, p_tasks jsonb, p_insist boolean,
    p_ids uuid[], p_tokens bigint[], p_costs numeric[], moment timestamptz
) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    -- A start is granted at most this far ahead: enough to hide a round trip, and too little to outrun a 429.
    horizon CONSTANT timestamptz := moment + interval '50 ms';
    size CONSTANT integer := cardinality(p_keys);
    s record;
    p fanout.pace;
    -- For each key.
    bounds fanout.allowance[]; paces fanout.pace[]; rows fanout.limit_line[]; free float8[]; units float8[]; saved numeric[];
    turns timestamptz[]; rivals bigint[]; ahead bigint[]; waiting bigint[]; rival_costs numeric[];
    first_grants bigint[]; probed boolean[]; probes_out bigint[];
    -- For the line.
    claimed_at timestamptz[];
    answers json[] := '{}';
    granted integer := 0;
    blocker integer;
    blocked_until timestamptz;
    -- For one call.
    cost numeric; charged numeric; kept bigint; start timestamptz; turn timestamptz; latest timestamptz;
    own_turns timestamptz[];
BEGIN
    FOR k IN 1..size LOOP
        s := fanout.key_state(p_keys[k], p_process, p_line, moment);
        p := CASE WHEN p_waiting > 0 THEN fanout.pace_now(
            s.a, s.p, p_patience[k], (s.mine).line IS NULL AND s.in_use + s.rivals = 0, moment) ELSE s.p END;
        bounds[k] := s.a; paces[k] := p; rows[k] := s.mine; units[k] := fanout.unit_of(s.a, p);
        turns[k] := greatest(moment, p.shut_until, fanout.next_start(s.a, p));
        -- One call goes at its turn anyway, and counts towards the burst.
        saved[k] := fanout.saved_up(s.a, p, p_bursts[k] - p_costs[k], moment);
        first_grants[k] := p.grants + 1;
        -- A retaken key gives its rate alone, and before any rival, which may be waiting for this line's permits.
        free[k] := CASE WHEN k > p_retaken THEN (s.a).concurrency - s.in_use - p_in_use ELSE 'infinity' END;
        probed[k] := k > p_retaken AND p_patience[k] > 0 AND (p.patient_until > moment) IS TRUE;
        probes_out[k] := s.probing + p_probing;
        waiting[k] := CASE WHEN k > p_retaken AND NOT probed[k] THEN s.waiting ELSE 0 END;
        rivals[k] := s.rivals; ahead[k] := s.ahead; rival_costs[k] := s.rival_cost;
    END LOOP;
    IF p_waiting > 0 THEN
        claimed_at := ARRAY(
            SELECT (SELECT q.claimed_at FROM fanout.queue q WHERE q.message_id = r.id AND q.token = r.token)
            FROM unnest(p_ids, p_tokens) WITH ORDINALITY r(id, token, n) ORDER BY n);
    END IF;

    <<calls>>
    FOR n IN 1..cardinality(p_ids) LOOP
        IF claimed_at[n] IS NULL THEN
            answers := answers || 'null'::json;
            CONTINUE;
        END IF;
        start := moment;
        latest := horizon;
        FOR k IN 1..size LOOP
            cost := p_costs[(n - 1) * size + k];
            IF cost > greatest(p_most[k], (bounds[k]).rate, 1) THEN
                answers := answers || json_build_array(k - 1, (bounds[k]).rate);
                blocker := NULL;
                CONTINUE calls;
            END IF;
            -- Rivals keep a turn each if they are ahead, and one more for each call that this line has just been given.
            kept := least(waiting[k], ahead[k] + granted * rivals[k]);
            turn := turns[k];
            IF (bounds[k]).rate < 'infinity' THEN
                -- Even spacing alone would let one heavy call follow a period of light ones, so the window is checked too.
                turn := greatest(turn, (
                    SELECT at + fanout.seconds(fanout.window_of(bounds[k])) FROM fanout.spend
                    WHERE limit_name = p_keys[k] AND spent_before < (paces[k]).spent
                        + least(cost - (paces[k]).credit - ceil((bounds[k]).rate)::numeric, 0)
                    ORDER BY spent_before DESC LIMIT 1));
            END IF;
            IF probed[k] THEN
                turn := greatest(turn, least((paces[k]).probe_at, (paces[k]).patient_until));
            END IF;
            own_turns[k] := turn;
            start := greatest(start, turn);
            -- What is saved up pays for no rival that is ahead, since that one may be waiting for room in the window.
            turn := greatest(turn, turns[k] + fanout.seconds(least(86400,
                greatest(kept * rival_costs[k] - saved[k], least(kept, ahead[k]) * rival_costs[k]) * units[k])));
            IF free[k] < 1 + kept OR (probed[k] AND probes_out[k] + granted > 0) THEN
                turn := 'infinity';
            END IF;
            IF turn > latest THEN
                latest := turn;
                blocker := k;
            END IF;
        END LOOP;
        IF blocker IS NOT NULL THEN
            blocked_until := nullif(latest, 'infinity');
            EXIT;
        END IF;

        FOR k IN 1..size LOOP
            p := paces[k];
            cost := p_costs[(n - 1) * size + k];
            charged := CASE WHEN units[k] > 0 THEN greatest(cost - p.credit, 0) ELSE 0 END;
            IF charged > 0 THEN
                INSERT INTO fanout.spend VALUES (p_keys[k], p.spent, start);
            END IF;
            -- A call that starts early on credit, or late for another key, leaves the later turns where they were.
            p.granted_at := greatest(own_turns[k], CASE WHEN p.credit > 0 THEN fanout.next_turn(bounds[k], p) END);
            p.credit := greatest(p.credit - cost, 0);
            p.spent := p.spent + charged;
            p.last_cost := greatest(charged - saved[k], 0);
            p.saved := greatest(saved[k] - charged, 0);
            saved[k] := p.saved;
            p.last_rate := (bounds[k]).rate;
            IF k > p_retaken THEN
                p.grants := p.grants + 1;
                p.accepted := p.accepted + cost;
            END IF;
            paces[k] := p;
            turns[k] := CASE WHEN units[k] > 0 THEN greatest(own_turns[k], fanout.next_start(bounds[k], p)) ELSE start END;
            free[k] := free[k] - 1;
        END LOOP;
        granted := granted + 1;
        answers := answers || to_json(date_part('epoch', start - moment));
        -- A wait stops the timeout, so the sweeper counts that from the run's latest grant.
        IF claimed_at[n] < moment - interval '10 s' THEN
            UPDATE fanout.queue SET claimed_at = moment WHERE ctid = (
                SELECT ctid FROM fanout.queue WHERE message_id = p_ids[n] AND token = p_tokens[n] FOR NO KEY UPDATE SKIP LOCKED);
        END IF;
    END LOOP;

    FOR k IN 1..size LOOP
        p := paces[k];
        IF p_waiting > 0 THEN
            PERFORM fanout.store_pace(p);
        END IF;
        IF granted > 0 AND units[k] > 0 THEN
            DELETE FROM fanout.spend WHERE limit_name = p_keys[k] AND spent_before < (
                SELECT spent_before FROM fanout.spend
                WHERE limit_name = p_keys[k] AND at > moment - fanout.seconds(fanout.window_of(bounds[k]))
                ORDER BY spent_before LIMIT 1);
        END IF;
        PERFORM fanout.store_line(ROW(p_keys[k], p_process, p_line,
            CASE WHEN k > p_retaken THEN p_in_use + granted ELSE 0 END,
            CASE WHEN probed[k] THEN p_probing + granted ELSE 0 END,
            p_waiting - cardinality(answers),
            -- Never a later key: whoever holds the blocker may need that one before it can let go.
            CASE WHEN k = blocker OR (k < blocker AND p_insist) THEN p_costs[cardinality(answers) * size + k] END,
            CASE WHEN k = blocker THEN p_tasks END,
            CASE WHEN granted = 0 AND (rows[k]).waiting > 0 THEN (rows[k]).since ELSE moment END, moment));
        IF rivals[k] > 0 AND free[k] >= 1 AND free[k] < 'infinity'
            AND (granted > 0 OR p_in_use < (rows[k]).in_use OR ((rows[k]).next_cost IS NOT NULL AND k IS DISTINCT FROM blocker))
        THEN
            PERFORM fanout.wake_lines(p_keys[k], free[k]::bigint, ARRAY[p_process, p_line]);
        END IF;
    END LOOP;

    RETURN json_build_array(answers, first_grants, true = ANY (probed), 0 < ANY (units), blocker - 1,
        date_part('epoch', blocked_until - moment) - 0.025,
        (probed[blocker] OR (paces[blocker]).shut_until > moment + interval '1 s') IS TRUE,
        units[blocker] * p_costs[cardinality(answers) * size + blocker]);
END $$;

CREATE OR REPLACE FUNCTION fanout.store_line(l fanout.limit_line) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF l.in_use = 0 AND l.waiting = 0 THEN
        DELETE FROM fanout.limit_line WHERE limit_key = l.limit_key AND owner = l.owner AND line = l.line;
    ELSE
        INSERT INTO fanout.limit_line VALUES (l.*) ON CONFLICT (limit_key, owner, line) DO UPDATE SET
            in_use = l.in_use, probing = l.probing, waiting = l.waiting, next_cost = l.next_cost, tasks = l.tasks,
            since = l.since, seen_at = l.seen_at;
    END IF;
END $$;

-- A process's one round trip for its limits: news of its calls, by key, and its lines that have changed or are due.
-- Counts are absolute, so a repeat is harmless. Returns null if the process is unknown, or has sent a later number.
-- Otherwise it returns the number that came before, and a reply for each line. With p_keep, it drops the other lines.
CREATE OR REPLACE FUNCTION fanout.sync_limits(p_names text[], p_process bigint, p_number bigint, p_news jsonb, p_lines json, p_keep bigint[])
RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    previous bigint;
    moment timestamptz;
    l record;
    replies json[] := '{}';
BEGIN
    PERFORM fanout.lock_limit(name) FROM (SELECT name FROM unnest(p_names) name ORDER BY hashtext(name)) ordered;
    SELECT trades INTO previous FROM fanout.process WHERE id = p_process AND trades < p_number FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    UPDATE fanout.process SET trades = p_number WHERE id = p_process;
    IF p_keep IS NOT NULL THEN
        DELETE FROM fanout.limit_line WHERE owner = p_process AND line <> ALL (p_keep);
    END IF;
    moment := clock_timestamp();
    PERFORM fanout.learn(key, value, moment) FROM jsonb_each(p_news);
    FOR l IN
        SELECT * FROM json_to_recordset(p_lines) r(number bigint, keys text[], retaken integer, most float8[], patience float8[],
            bursts numeric[], in_use integer, probing integer, waiting integer, tasks jsonb, insist boolean,
            ids uuid[], tokens bigint[], costs numeric[])
    LOOP
        replies := replies || fanout.sync_line(p_process, l.number, l.keys, l.retaken, l.most, l.patience, l.bursts,
            l.in_use, l.probing, l.waiting, l.tasks, l.insist, l.ids, l.tokens, l.costs, moment);
    END LOOP;
    RETURN json_build_array(previous, replies);
END $$;

-- Store an operator's values, where null keeps one as it is, or with p_reset drop them. Then wake whoever waits.
CREATE OR REPLACE FUNCTION fanout.operate(p_kind text, p_name text, p_reset boolean, p_concurrency float8, p_rate float8, p_period float8)
RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- Waits out a claim or a grant that is under way, so that none can commit under the old value after this returns.
    IF p_kind = 'queue' THEN
        PERFORM fanout.lock_queue(p_name);
        PERFORM pg_notify('fanout_work', p_name);
    ELSIF p_reset THEN
        PERFORM fanout.reopen_limit(p_name, NULL);
    ELSE
        PERFORM fanout.lock_limit(p_name);
        PERFORM fanout.wake_lines(limit_key, NULL, NULL)
        FROM (SELECT DISTINCT limit_key FROM fanout.limit_line WHERE split_part(limit_key, '/', 1) = p_name) keys;
    END IF;
    UPDATE fanout.allowance SET
        operator_concurrency = CASE WHEN NOT p_reset THEN coalesce(p_concurrency, operator_concurrency) END,
        operator_rate = CASE WHEN NOT p_reset THEN coalesce(p_rate, operator_rate) END,
        operator_period = CASE WHEN NOT p_reset THEN coalesce(p_period, operator_period) END
    WHERE kind = p_kind AND name = p_name;
END $$;
