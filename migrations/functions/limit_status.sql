-- How limits stand, for listings and metrics. These take no lock. store/operation/limit_status.py says what each figure means.

-- An outage that nobody waits on, and that nobody has probed for a while, holds nothing: the next call goes at once.
CREATE OR REPLACE FUNCTION fanout.key_status(p fanout.limit_state)
RETURNS TABLE (key text, running bigint, waiting bigint, in_use boolean, held text, shut_for float8, found_rate float8,
    outage_since timestamptz, outage json)
LANGUAGE sql STABLE AS $$
    SELECT p.limit_key, l.running, l.waiting,
        l.lines > 0 OR o.down OR greatest(p.shut_until, p.granted_at + interval '1 min') > moment,
        CASE WHEN o.down AND p.patient_until > moment THEN 'outage' WHEN p.shut_until > moment THEN 'throttled' END,
        date_part('epoch', greatest(p.shut_until, moment) - moment), p.found_rate,
        CASE WHEN o.down THEN p.outage_since END,
        CASE WHEN o.down THEN json_build_object(
            'error', p.outage_error, 'seconds', date_part('epoch', moment - p.outage_since), 'probing', l.probing > 0,
            'next_probe_in', CASE WHEN p.patient_until > moment THEN
                date_part('epoch', greatest(least(p.probe_at, p.patient_until), p.shut_until, moment) - moment) END,
            'patience_left', date_part('epoch', greatest(p.patient_until, moment) - moment)) END
    FROM (SELECT statement_timestamp() AS moment) m, (
        SELECT count(*) AS lines, coalesce(sum(in_use), 0) AS running,
            coalesce(sum(waiting), 0) AS waiting, sum(probing) AS probing
        FROM fanout.limit_line WHERE limit_key = p.limit_key
    ) l, LATERAL (
        SELECT p.outage_since IS NOT NULL AND (l.lines > 0
            OR greatest(p.probe_at, p.granted_at) + fanout.seconds(greatest(p.probe_gap, 60)) >= moment) AS down
    ) o
$$;

-- A limit's use over all its keys. `troubled` has the first p_most of those that are held, down or slowed, worst first.
-- Of groups, it counts only those that use the limit now.
CREATE OR REPLACE FUNCTION fanout.limit_use(
    a fanout.allowance, p_most integer,
    OUT running bigint, OUT waiting bigint, OUT rate_used float8, OUT spent float8, OUT shut_for float8, OUT found_rate float8,
    OUT active_groups bigint, OUT held_by json, OUT troubled_groups bigint, OUT troubled json
)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    since timestamptz := statement_timestamp() - fanout.seconds(a.period);
BEGIN
    WITH keys AS MATERIALIZED (
        SELECT s.*, p.charged, s.key <> a.name AS is_group,
            (s.in_use OR s.key = a.name) AND (s.held IS NOT NULL OR s.outage_since IS NOT NULL OR s.found_rate IS NOT NULL) AS troubled,
            CASE WHEN p.granted_at > since THEN p.charged - (
                SELECT charged_before FROM fanout.limit_window WHERE limit_key = s.key AND at > since ORDER BY charged_before LIMIT 1) END AS used
        FROM fanout.limit_state p, fanout.key_status(p) s WHERE split_part(p.limit_key, '/', 1) = a.name)
    SELECT coalesce(sum(k.running), 0), coalesce(sum(k.waiting), 0), coalesce(max(k.used), 0),
        coalesce(sum(k.charged), 0) + a.forgotten_spent, coalesce(max(k.shut_for), 0), min(k.found_rate) FILTER (WHERE k.troubled),
        count(*) FILTER (WHERE k.is_group AND k.in_use),
        json_build_object('outage', count(*) FILTER (WHERE k.held = 'outage'), 'throttled', count(*) FILTER (WHERE k.held = 'throttled')),
        count(*) FILTER (WHERE k.is_group AND k.troubled),
        to_json(ARRAY(
            SELECT to_json(w) FROM keys w WHERE w.troubled
            ORDER BY w.held, w.outage_since, w.shut_for DESC, w.found_rate, w.key LIMIT p_most))
    INTO running, waiting, rate_used, spent, shut_for, found_rate, active_groups, held_by, troubled_groups, troubled
    FROM keys k;
END $$;
