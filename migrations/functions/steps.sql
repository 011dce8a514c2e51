-- A step with a key is stored under its name, chr(31) and the key's digest of 64 characters.

-- Store a set of steps, and cache each for p_cache seconds if that is not null.
-- The first value for a name stays. Returns a row for each claim that stands, which says whether
-- its steps were stored. They were not if its message is locked: waiting for it could deadlock with a settle.
CREATE OR REPLACE FUNCTION fanout.save_steps(p_ids uuid[], p_tokens bigint[], p_names text[], p_values text[], p_cache float8[])
RETURNS TABLE (claim_token bigint, stored boolean)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    WITH locked AS MATERIALIZED (
        SELECT m.*, s.name, s.value, s.cache
        FROM unnest(p_ids, p_tokens, p_names, p_values, p_cache) s(id, token, name, value, cache), LATERAL (
            SELECT q.task_id, q.position, q.token FROM fanout.queue q
            WHERE q.message_id = s.id AND q.token = s.token FOR SHARE SKIP LOCKED) m
    ), saved AS (
        INSERT INTO fanout.step (task_id, position, name, value)
        SELECT task_id, position, name, value::json FROM locked ON CONFLICT DO NOTHING
    ), cached AS (
        -- In order, since two processes may write the same keys.
        INSERT INTO fanout.cache
        SELECT DISTINCT ON (1, 2, 3, 4) t.job, left(l.name, -65), coalesce(t.group_name, ''), right(l.name, 64), l.value::json,
            clock_timestamp(), clock_timestamp() + fanout.seconds(l.cache)
        FROM locked l, LATERAL (SELECT job, group_name FROM fanout.task WHERE id = l.task_id LIMIT 1) t
        WHERE l.cache IS NOT NULL ORDER BY 1, 2, 3, 4
        ON CONFLICT (job, step, group_name, digest) DO UPDATE SET
            value = excluded.value, stored_at = excluded.stored_at, expires_at = excluded.expires_at
    )
    -- A message may come free between two of its steps, so it counts only if all of them were stored.
    SELECT token, sum(n) = 0 FROM (
        SELECT s.token, 1 AS n FROM unnest(p_ids, p_tokens) s(id, token)
        WHERE s.token = (SELECT q.token FROM fanout.queue q WHERE q.message_id = s.id)
        UNION ALL SELECT token, -1 FROM locked) counted
    GROUP BY token;
END $$;

-- For each step, in order: the item's own value or, failing that, one that was cached within the last p_cache seconds.
CREATE OR REPLACE FUNCTION fanout.load_steps(p_tasks bigint[], p_positions integer[], p_names text[], p_cache float8[])
RETURNS TABLE (stored text, cached boolean)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    RETURN QUERY
    SELECT coalesce(own.value::text, (
        SELECT c.value::text FROM fanout.cache c
        WHERE (c.job, c.step, c.group_name, c.digest) = (t.job, left(w.name, -65), coalesce(t.group_name, ''), right(w.name, 64))
            AND w.cache IS NOT NULL AND c.expires_at > moment AND c.stored_at > moment - fanout.seconds(w.cache)
            AND (SELECT left(w.name, -65) = ANY (refresh || t.refresh) FROM fanout.item WHERE task_id = w.task AND position = w.at) IS NOT TRUE)),
        own.value IS NULL
    FROM unnest(p_tasks, p_positions, p_names, p_cache) WITH ORDINALITY w(task, at, name, cache, n)
        LEFT JOIN LATERAL (SELECT value FROM fanout.step s WHERE (s.task_id, s.position, s.name) = (w.task, w.at, w.name) LIMIT 1) own ON true
        LEFT JOIN LATERAL (SELECT job, group_name, refresh FROM fanout.task WHERE id = w.task LIMIT 1) t ON true
    ORDER BY w.n;
END $$;

-- Have these items compute the named steps afresh: whatever is stored or cached, and under new idempotency keys.
-- The caller holds the task's row or, if the items have outcomes, its edit lock.
CREATE OR REPLACE FUNCTION fanout.refresh_steps(p_task bigint, p_positions integer[], p_names text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF coalesce(cardinality(p_names), 0) = 0 THEN
        RETURN;
    END IF;
    UPDATE fanout.item SET refresh = p_names, refreshed = coalesce(refreshed, '{}') || (
        SELECT jsonb_object_agg(name, coalesce((refreshed -> name)::integer, 0) + 1) FROM unnest(p_names) name)
    WHERE task_id = p_task AND position = ANY (p_positions);
    DELETE FROM fanout.step WHERE task_id = p_task AND position = ANY (p_positions) AND split_part(name, chr(31), 1) = ANY (p_names);
END $$;
