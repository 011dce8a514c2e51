-- A step with a key is stored under its name, chr(31) and the key's digest of 64 characters.

-- Store a set of steps. Each is meant for the cache, for p_cache seconds, if that is not null: see fanout.share_steps.
-- A provider's call also has its record and its request: see calls.sql. For a step around calls, p_calls has only `refreshed_by`.
-- The first value for a name stays. Returns a row for each claim that stands, which says whether
-- its steps were stored. They were not if its message is locked: waiting for it could deadlock with a settle.
CREATE OR REPLACE FUNCTION fanout.save_steps(p_ids uuid[], p_tokens bigint[], p_names text[], p_values text[], p_cache float8[],
    p_calls jsonb[], p_requests text[])
RETURNS TABLE (claim_token bigint, stored boolean)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    WITH locked AS MATERIALIZED (
        SELECT m.*, s.name, s.value, s.cache, s.call, s.request
        FROM unnest(p_ids, p_tokens, p_names, p_values, p_cache, p_calls, p_requests) s(id, token, name, value, cache, call, request), LATERAL (
            SELECT q.task_id, q.position, q.token FROM fanout.queue q
            WHERE q.message_id = s.id AND q.token = s.token FOR SHARE SKIP LOCKED) m
    ), saved AS (
        INSERT INTO fanout.step (task_id, position, name, value, cached_at, cache, call, request, refreshed_by)
        SELECT task_id, position, name, value::json, CASE WHEN cache IS NOT NULL THEN clock_timestamp() END, cache,
            nullif(call - 'refreshed_by', '{}'), request::json, CASE WHEN call IS NOT NULL THEN ARRAY(SELECT jsonb_array_elements_text(call -> 'refreshed_by')) END
        FROM locked
        ON CONFLICT DO NOTHING
    )
    -- A message may come free between two of its steps, so it counts only if all of them were stored.
    SELECT token, sum(n) = 0 FROM (
        SELECT s.token, 1 AS n FROM unnest(p_ids, p_tokens) s(id, token)
        WHERE s.token = (SELECT q.token FROM fanout.queue q WHERE q.message_id = s.id)
        UNION ALL SELECT token, -1 FROM locked) counted
    GROUP BY token;
END $$;

-- As a run ends, put its item's steps in the cache or, if p_shared is false, take them out. A value that its own item
-- could not use would fail every other item too.
CREATE OR REPLACE FUNCTION fanout.share_steps(p_ids uuid[], p_tokens bigint[], p_shared boolean[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH meant AS MATERIALIZED (
        SELECT t.job, left(s.name, -65) AS step, coalesce(t.group_name, '') AS group_name, right(s.name, 64) AS digest, s.value,
            s.cached_at, s.cached_at + fanout.seconds(s.cache) AS expires_at, s.task_id, s.refreshed_by, r.shared
        FROM unnest(p_ids, p_tokens, p_shared) r(id, token, shared),
            LATERAL (SELECT task_id, position FROM fanout.queue WHERE message_id = r.id AND token = r.token LIMIT 1) m,
            LATERAL (SELECT job, group_name FROM fanout.task WHERE id = m.task_id LIMIT 1) t,
            LATERAL (SELECT * FROM fanout.step WHERE task_id = m.task_id AND position = m.position AND cache IS NOT NULL OFFSET 0) s
    ), withdrawn AS (
        DELETE FROM fanout.cache WHERE ctid = ANY (ARRAY(
            SELECT address FROM meant m, LATERAL (
                SELECT ctid AS address FROM fanout.cache c
                WHERE (c.job, c.step, c.group_name, c.digest, c.stored_at) = (m.job, m.step, m.group_name, m.digest, m.cached_at)
                FOR UPDATE SKIP LOCKED) own
            WHERE NOT m.shared))
    )
    -- In order, since two processes may write the same keys.
    INSERT INTO fanout.cache AS c (job, step, group_name, digest, value, stored_at, expires_at, task_id, refreshed_by)
    SELECT DISTINCT ON (1, 2, 3, 4) job, step, group_name, digest, value, cached_at, expires_at, task_id, refreshed_by
    FROM meant WHERE shared ORDER BY 1, 2, 3, 4, cached_at DESC
    ON CONFLICT (job, step, group_name, digest) DO UPDATE SET
        value = excluded.value, stored_at = excluded.stored_at, expires_at = excluded.expires_at, task_id = excluded.task_id,
        refreshed_by = excluded.refreshed_by
    WHERE c.stored_at < excluded.stored_at;
END $$;

-- For each step, in order: the item's own value or, failing that, one that was cached within the last p_cache seconds.
-- With p_others, also the item's other steps by name, so that a run replays them all from one read. Past the first 4 MiB
-- of those, a name has no value. `providers` are those that were called for the value. The others have theirs
-- under their name, chr(30) and 'providers'.
CREATE OR REPLACE FUNCTION fanout.load_steps(p_tasks bigint[], p_positions integer[], p_names text[], p_cache float8[], p_others boolean[])
RETURNS TABLE (stored text, cached boolean, others json, providers text[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    RETURN QUERY
    SELECT coalesce(own.value::text, shared.value::text), own.value IS NULL,
        CASE WHEN w.others THEN (
            SELECT coalesce(json_object_agg(name, CASE WHEN bytes <= 4 * 1024 * 1024 THEN text END), '{}') FROM (
                SELECT name, text, sum(octet_length(text)) OVER (ORDER BY name) AS bytes FROM (
                    SELECT s.name, CASE WHEN s.name <> w.name AND (s.call -> 'discarded') IS NULL THEN s.value::text END AS text
                    FROM fanout.step s WHERE s.task_id = w.task AND s.position = w.at OFFSET 0) wanted
                UNION ALL
                SELECT s.name || chr(30) || 'providers', to_json(s.refreshed_by[2:])::text, 0
                FROM fanout.step s WHERE s.task_id = w.task AND s.position = w.at AND s.call IS NULL AND s.refreshed_by IS NOT NULL
                    AND strpos(s.name, chr(30)) = 0) sized) END,
        (coalesce(own.refreshed_by, shared.refreshed_by))[2:]
    FROM unnest(p_tasks, p_positions, p_names, p_cache, p_others) WITH ORDINALITY w(task, at, name, cache, others, n)
        LEFT JOIN LATERAL (
            SELECT value, CASE WHEN call IS NULL THEN refreshed_by END AS refreshed_by
            FROM fanout.step s WHERE (s.task_id, s.position, s.name) = (w.task, w.at, w.name) LIMIT 1) own ON true
        LEFT JOIN LATERAL (SELECT job, group_name, refresh FROM fanout.task WHERE id = w.task LIMIT 1) t ON true
        LEFT JOIN LATERAL (
            SELECT c.value, c.refreshed_by FROM fanout.cache c
            WHERE (c.job, c.step, c.group_name, c.digest) = (t.job, left(w.name, -65), coalesce(t.group_name, ''), right(w.name, 64))
                AND own.value IS NULL AND w.cache IS NOT NULL AND c.expires_at > moment AND c.stored_at > moment - fanout.seconds(w.cache)
                AND (SELECT (c.refreshed_by || c.step) && (refresh || t.refresh) FROM fanout.item WHERE task_id = w.task AND position = w.at) IS NOT TRUE
            LIMIT 1) shared ON true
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
    PERFORM fanout.forget_steps(p_task, p_positions, p_names);
END $$;
