-- Granting limits. A call may start when each of its keys has a permit free, its turn in rates.sql, and no hold.

-- Tell the first p_count lines that wait for a key to ask again. With null, tell all, and those that have a room too.
-- p_but is an owner and a line.
CREATE OR REPLACE FUNCTION fanout.wake_lines(p_key text, p_count bigint, p_but bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('fanout_limit', concat_ws(' ', owner, line)) FROM (
        SELECT owner, line FROM fanout.limit_line
        WHERE limit_key = p_key AND next_cost IS NOT NULL AND ARRAY[owner, line] IS DISTINCT FROM p_but
            AND (p_count IS NULL OR seen_at > clock_timestamp() - interval '3 s')
        ORDER BY since, owner, line LIMIT p_count) front;
    IF p_count IS NULL THEN
        PERFORM fanout.recall_rooms(p_key);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION fanout.recall_rooms(p_key text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('fanout_limit', concat_ws(' ', owner, line)) FROM fanout.limit_line WHERE limit_key = p_key AND spare IS NOT NULL;
END $$;

-- How a key stands for one line. Its rivals are the other lines that keep a turn there, and some are `ahead` of it.
-- A line that has not asked for 3 s is frozen or cut off, and is passed over.
CREATE OR REPLACE FUNCTION fanout.key_state(
    p_key text, p_process bigint, p_line bigint, moment timestamptz,
    OUT a fanout.allowance, OUT p fanout.limit_state, OUT mine fanout.limit_line,
    OUT in_use bigint, OUT probing bigint, OUT rooms bigint, OUT rivals bigint, OUT ahead bigint, OUT waiting bigint,
    OUT rival_cost numeric
)
LANGUAGE plpgsql AS $$
BEGIN
    a := fanout.bounds_of(p_key);
    SELECT * INTO STRICT p FROM fanout.limit_state WHERE limit_key = p_key;
    -- Rate that nobody used is lost, and credit with it.
    IF p.credit > 0 THEN
        p.credit := greatest(0, p.credit - greatest(0, coalesce(
            extract(epoch FROM moment - fanout.next_turn(a, p)) / nullif(fanout.unit_of(a, p), 0), p.credit))::numeric);
    END IF;
    SELECT * INTO mine FROM fanout.limit_line WHERE limit_key = p_key AND owner = p_process AND line = p_line;
    SELECT coalesce(sum(l.in_use + coalesce(spare, 0)), 0), coalesce(sum(l.probing), 0), count(spare), count(*) FILTER (WHERE rival),
        count(*) FILTER (WHERE rival AND (since, owner, line) < (coalesce(mine.since, moment), p_process, p_line)),
        coalesce(sum(l.waiting) FILTER (WHERE rival), 0), coalesce(max(next_cost) FILTER (WHERE rival), 0)
    INTO in_use, probing, rooms, rivals, ahead, waiting, rival_cost
    FROM (SELECT *, next_cost IS NOT NULL AND seen_at > moment - interval '3 s' AS rival FROM fanout.limit_line
          WHERE limit_key = p_key AND (owner, line) <> (p_process, p_line)) l;
END $$;

-- Record one line's counts, and grant as many as may be of the calls at its head, each all its keys at one instant.
-- store/run/permits.py describes the request, and the reply.
CREATE OR REPLACE FUNCTION fanout.sync_line(p_process bigint, p_request json, moment timestamptz) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    -- A start is granted at most this far ahead: enough to hide a round trip, and too little to outrun a 429.
    horizon CONSTANT timestamptz := moment + interval '50 ms';
    l record;
    size integer;
    s record;
    p fanout.limit_state;
    -- For each key.
    bounds fanout.allowance[]; states fanout.limit_state[]; rows fanout.limit_line[]; free float8[]; units float8[]; saved numeric[];
    turns timestamptz[]; rivals bigint[]; ahead bigint[]; waiting bigint[]; rival_costs numeric[];
    firsts json[]; probed boolean[]; may_probe boolean[]; reserved numeric[]; room_costs numeric[];
    -- For the line.
    claimed_at timestamptz[];
    answers json[] := '{}';
    granted integer := 0;
    blocker integer;
    blocked_until timestamptz;
    room integer;
    -- For one call.
    cost numeric; charged numeric; kept bigint; start timestamptz; turn timestamptz; latest timestamptz;
    own_turns timestamptz[];
BEGIN
    SELECT * INTO l FROM json_to_record(p_request) r(number bigint, keys text[], retaken integer, most float8[], patience float8[],
        bursts numeric[], in_use integer, probing integer, waiting integer, tasks jsonb, insist boolean,
        ids uuid[], tokens bigint[], costs numeric[], spare integer, room integer);
    size := cardinality(l.keys);
    room := l.room;
    FOR k IN 1..size LOOP
        s := fanout.key_state(l.keys[k], p_process, l.number, moment);
        p := s.p;
        bounds[k] := s.a; states[k] := p; rows[k] := s.mine; units[k] := fanout.unit_of(s.a, p);
        turns[k] := greatest(moment, p.shut_until, fanout.next_start(s.a, p));
        -- One call goes at its turn anyway, and counts towards the burst.
        saved[k] := fanout.saved_up(s.a, p, l.bursts[k] - l.costs[k], moment);
        firsts[k] := json_build_array(p.grants, p.granted_cost);
        -- A retaken key gives its rate alone, and before any rival, which may be waiting for this line's permits.
        free[k] := CASE WHEN k > l.retaken THEN (s.a).concurrency - s.in_use - l.in_use - coalesce(l.spare, 0) ELSE 'infinity' END;
        probed[k] := k > l.retaken AND l.patience[k] > 0 AND (p.patient_until > moment) IS TRUE;
        -- The time of the next probe is not known until a worker has learned from the end of the last.
        may_probe[k] := probed[k] AND s.probing + l.probing = 0 AND NOT p.reports @? '$[*][3][0]';
        waiting[k] := CASE WHEN k > l.retaken AND NOT probed[k] THEN s.waiting ELSE 0 END;
        rivals[k] := s.rivals; ahead[k] := s.ahead; rival_costs[k] := s.rival_cost;
        room_costs[k] := fanout.room_cost(s.a);
        reserved[k] := coalesce((s.rooms + num_nonnulls(l.spare)) * room_costs[k], 0);
    END LOOP;
    IF l.waiting > 0 THEN
        claimed_at := ARRAY(
            SELECT (SELECT q.claimed_at FROM fanout.queue q WHERE q.message_id = r.id AND q.token = r.token)
            FROM unnest(l.ids, l.tokens) WITH ORDINALITY r(id, token, n) ORDER BY n);
    END IF;

    <<calls>>
    FOR n IN 1..cardinality(l.ids) LOOP
        IF claimed_at[n] IS NULL THEN
            answers := answers || 'null'::json;
            CONTINUE;
        END IF;
        start := moment;
        latest := horizon;
        FOR k IN 1..size LOOP
            cost := l.costs[(n - 1) * size + k];
            IF cost > greatest(l.most[k], (bounds[k]).rate, 1) THEN
                answers := answers || json_build_array(k - 1, (bounds[k]).rate);
                blocker := NULL;
                CONTINUE calls;
            END IF;
            -- Rivals keep a turn each if they are ahead, and one more for each call that this line has just been given.
            kept := least(waiting[k], ahead[k] + granted * rivals[k]);
            turn := turns[k];
            IF (bounds[k]).rate < 'infinity' THEN
                turn := greatest(turn, fanout.fits_at(bounds[k], states[k], cost + reserved[k]));
            END IF;
            IF probed[k] THEN
                turn := greatest(turn, least((states[k]).probe_at, (states[k]).patient_until));
            END IF;
            own_turns[k] := turn;
            start := greatest(start, turn);
            -- What is saved up pays for no rival that is ahead, since that one may be waiting for room in the window.
            turn := greatest(turn, turns[k] + fanout.seconds(least(86400,
                greatest(kept * rival_costs[k] - saved[k], least(kept, ahead[k]) * rival_costs[k]) * units[k])));
            IF free[k] < 1 + kept OR (probed[k] AND (granted > 0 OR NOT may_probe[k]))
                OR (reserved[k] > 0 AND cost + reserved[k] > (bounds[k]).rate)
            THEN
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
            p := states[k];
            cost := l.costs[(n - 1) * size + k];
            charged := CASE WHEN units[k] > 0 THEN greatest(cost - p.credit, 0) ELSE 0 END;
            IF charged > 0 THEN
                INSERT INTO fanout.limit_window VALUES (l.keys[k], p.charged, start);
            END IF;
            -- A call that starts early on credit, or late for another key, leaves the later turns where they were.
            p.granted_at := greatest(own_turns[k], CASE WHEN p.credit > 0 THEN fanout.next_turn(bounds[k], p) END);
            p.credit := greatest(p.credit - cost, 0);
            p.charged := p.charged + charged;
            p.last_cost := greatest(charged - saved[k], 0);
            p.saved := greatest(saved[k] - charged, 0);
            saved[k] := p.saved;
            p.last_rate := (bounds[k]).rate;
            IF k > l.retaken THEN
                p.grants := p.grants + 1;
                p.granted_cost := p.granted_cost + cost;
            END IF;
            states[k] := p;
            turns[k] := CASE WHEN units[k] > 0 THEN greatest(own_turns[k], fanout.next_start(bounds[k], p)) ELSE start END;
            free[k] := free[k] - 1;
        END LOOP;
        granted := granted + 1;
        answers := answers || to_json(date_part('epoch', start - moment));
        -- A wait stops the timeout, so the sweeper counts that from the run's latest grant.
        IF claimed_at[n] < moment - interval '10 s' THEN
            UPDATE fanout.queue SET claimed_at = moment WHERE ctid = (
                SELECT ctid FROM fanout.queue WHERE message_id = l.ids[n] AND token = l.tokens[n] FOR NO KEY UPDATE SKIP LOCKED);
        END IF;
    END LOOP;

    -- A line gets a room only while its keys are calm, and would have half of each bound left beside it.
    FOR k IN 1..size LOOP
        EXIT WHEN room IS NULL;
        p := states[k];
        IF blocker IS NOT NULL OR rivals[k] > 0 OR turns[k] > horizon OR p.shut_until > moment
            OR num_nonnulls(p.found_rate, p.outage_since) > 0 OR free[k] + coalesce(l.spare, 0) - room < (bounds[k]).concurrency / 2
            OR (granted = 0 AND l.spare IS NULL) OR room_costs[k] < 4 * l.costs[k] OR reserved[k] + room_costs[k] > (bounds[k]).rate / 4
            OR (units[k] > 0 AND fanout.fits_at(bounds[k], p, (bounds[k]).rate::numeric * 0.75) > moment)
        THEN
            room := NULL;
        END IF;
    END LOOP;

    FOR k IN 1..size LOOP
        p := states[k];
        IF granted > 0 THEN
            PERFORM fanout.store_state(p);
        END IF;
        IF units[k] > 0 AND (granted > 0 OR l.spare IS NOT NULL) THEN
            DELETE FROM fanout.limit_window WHERE limit_key = l.keys[k] AND charged_before < (
                SELECT charged_before FROM fanout.limit_window
                WHERE limit_key = l.keys[k] AND at > moment - fanout.seconds(fanout.window_of(bounds[k]))
                ORDER BY charged_before LIMIT 1);
        END IF;
        PERFORM fanout.store_line(ROW(l.keys[k], p_process, l.number,
            CASE WHEN k > l.retaken THEN l.in_use + granted ELSE 0 END,
            CASE WHEN probed[k] THEN l.probing + granted ELSE 0 END,
            l.waiting - cardinality(answers),
            -- Never a later key: whoever holds the blocker may need that one before it can let go.
            CASE WHEN k = blocker OR (k < blocker AND l.insist) THEN l.costs[cardinality(answers) * size + k] END,
            CASE WHEN k = blocker THEN l.tasks END,
            CASE WHEN granted = 0 AND (rows[k]).waiting > 0 THEN (rows[k]).since ELSE moment END, moment, greatest(l.spare, room)));
        IF k = blocker THEN
            PERFORM fanout.recall_rooms(l.keys[k]);
        END IF;
        IF rivals[k] > 0 AND free[k] >= 1 AND free[k] < 'infinity'
            AND (granted > 0 OR l.in_use < (rows[k]).in_use OR (rows[k]).spare IS NOT NULL
                OR ((rows[k]).next_cost IS NOT NULL AND k IS DISTINCT FROM blocker))
        THEN
            PERFORM fanout.wake_lines(l.keys[k], free[k]::bigint, ARRAY[p_process, l.number]);
        END IF;
    END LOOP;

    RETURN json_build_array(answers, firsts, true = ANY (probed), 0 < ANY (units), blocker - 1,
        date_part('epoch', blocked_until - moment) - 0.025,
        (probed[blocker] OR (states[blocker]).shut_until > moment + interval '1 s') IS TRUE,
        units[blocker] * l.costs[cardinality(answers) * size + blocker], CASE WHEN room IS NOT NULL THEN room_costs END);
END $$;

CREATE OR REPLACE FUNCTION fanout.store_line(l fanout.limit_line) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF l.in_use = 0 AND l.waiting = 0 AND l.spare IS NULL THEN
        DELETE FROM fanout.limit_line WHERE limit_key = l.limit_key AND owner = l.owner AND line = l.line;
    ELSE
        INSERT INTO fanout.limit_line VALUES (l.*) ON CONFLICT (limit_key, owner, line) DO UPDATE SET
            in_use = l.in_use, probing = l.probing, waiting = l.waiting, next_cost = l.next_cost, tasks = l.tasks,
            since = l.since, seen_at = l.seen_at, spare = l.spare;
    END IF;
END $$;

-- A process's one round trip for its limits: news of its calls, by key, and its lines that have changed or are due.
-- Counts are absolute, so a repeat is harmless. Returns null if the process is unknown, or has sent a later number.
-- Otherwise it returns the number that came before, and a reply for each key and each line.
-- With p_keep, it drops the other lines.
CREATE OR REPLACE FUNCTION fanout.sync_limits(p_names text[], p_process bigint, p_number bigint, p_news jsonb, p_lines json, p_keep bigint[])
RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    previous bigint;
    moment timestamptz;
    heard json;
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
    heard := (SELECT json_object_agg(key, fanout.hear(key, value, moment)) FROM jsonb_each(p_news));
    RETURN json_build_array(previous, heard, ARRAY(SELECT fanout.sync_line(p_process, value, moment) FROM json_array_elements(p_lines)));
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
