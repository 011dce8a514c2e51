-- Reading and searching a task's items. Each read does a bounded amount of work, however large the task is.

-- The bytes of an item's data. Measuring fetches it, so that is left for items that an earlier revision stored.
CREATE OR REPLACE FUNCTION fanout.data_size(data_bytes integer, data json) RETURNS integer
LANGUAGE sql IMMUTABLE AS $$ SELECT coalesce(data_bytes, octet_length(data::text)) $$;

-- The positions of a task's items that are claimed.
CREATE OR REPLACE FUNCTION fanout.running_positions(p_task bigint) RETURNS integer[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT position FROM fanout.queue
        WHERE queue_name = (SELECT queue FROM fanout.task WHERE id = p_task) AND owner IS NOT NULL
            AND task_id = p_task AND position >= 0);
END $$;

-- Errors often quote their item's key. A very short key would match by chance, and so would a number.
CREATE OR REPLACE FUNCTION fanout.error_group(error text, key text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT left(CASE WHEN length(key) >= 4 AND ltrim(key, '0123456789') <> '' THEN replace(left(error, 1500), key, '{key}') ELSE error END, 300)
$$;

-- What failures are grouped by: the error without its ids and numbers, except a status or a code, which names a cause.
CREATE OR REPLACE FUNCTION fanout.error_pattern(error text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT left(regexp_replace(
        regexp_replace(error, '(?<![[:alnum:]])(0x[[:xdigit:]]+|[[:xdigit:]]{8}(-?[[:xdigit:]]{4}){2,}[[:xdigit:]]*)\M', '{n}', 'g'),
        '(?<![0-9]|(?:http|status|code|errno)\W{0,3})[0-9]+([.,][0-9]+)*', '{n}', 'gi'), 300)
$$;

-- Look through one stretch of items after position p_after. Returns the first p_limit that match, and the last position
-- of the stretch, or null if no item beyond it can match. The two patterns are regular expressions for one search,
-- in plain text and in JSON.
CREATE OR REPLACE FUNCTION fanout.search_items(
    p_task bigint, p_after integer, p_limit integer, p_state text, p_group text, p_pattern text, p_json_pattern text,
    OUT positions integer[], OUT upto integer
)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    stretch CONSTANT integer := CASE WHEN p_pattern IS NULL AND p_group IS NULL THEN 10000 ELSE 2000 END;
    searched_bytes CONSTANT integer := 1000000;
    running integer[] := CASE WHEN p_state IN ('pending', 'processing') THEN fanout.running_positions(p_task) END;
    t fanout.task;
    first integer;
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_task AND frozen;
    positions := '{}';
    -- Skip what cannot match. The counters and the index of errors tell without a scan.
    first := CASE
        WHEN p_state IN ('succeeded', 'to_check') AND t.succeeded = 0 OR p_state = 'failed' AND t.failed = 0
            OR p_state = 'cancelled' AND t.cancelled = 0
            OR p_state = 'pending' AND t.succeeded + t.failed + t.cancelled = t.total THEN NULL
        WHEN p_state = 'processing' THEN (SELECT min(p) FROM unnest(running) p WHERE p > p_after)
        WHEN p_state = 'failed' OR p_group IS NOT NULL THEN (
            SELECT min(position) FROM fanout.item WHERE task_id = p_task AND position > p_after AND error IS NOT NULL)
        ELSE p_after + 1 END;
    IF (first < t.total) IS NOT TRUE THEN
        RETURN;
    END IF;

    upto := first + stretch - 1;
    IF p_pattern IS NOT NULL THEN
        SELECT max(position) INTO upto FROM (
            SELECT position, sum(bytes) OVER (ORDER BY position ROWS UNBOUNDED PRECEDING) - bytes AS bytes_before
            FROM fanout.item, LATERAL (SELECT result_bytes + fanout.data_size(data_bytes, data) + coalesce(octet_length(error), 0)) b(bytes)
            WHERE task_id = p_task AND position BETWEEN first AND upto
        ) sized WHERE bytes_before < searched_bytes;
    END IF;

    IF p_state = 'failed' OR p_group IS NOT NULL THEN
        positions := ARRAY(
            SELECT position FROM fanout.item i
            WHERE task_id = p_task AND position BETWEEN first AND upto AND error IS NOT NULL
                AND fanout.item_matches(i, running, p_state, p_group, p_pattern, p_json_pattern)
            ORDER BY position LIMIT p_limit);
    ELSE
        positions := ARRAY(
            SELECT position FROM fanout.item i
            WHERE task_id = p_task AND position BETWEEN first AND upto
                AND fanout.item_matches(i, running, p_state, p_group, p_pattern, p_json_pattern)
            ORDER BY position LIMIT p_limit);
    END IF;
    IF upto >= t.total - 1 THEN
        upto := NULL;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION fanout.item_matches(
    i fanout.item, running integer[], p_state text, p_group text, p_pattern text, p_json_pattern text
) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN i.state <> CASE p_state WHEN 'processing' THEN 'pending' WHEN 'to_check' THEN 'succeeded' ELSE p_state END THEN false
        WHEN p_state = 'to_check' AND fanout.to_check(i.warned, i.result, i.correction) = 0 THEN false
        WHEN (i.position = ANY (running)) <> (p_state = 'processing') THEN false
        WHEN p_group IS NOT NULL AND fanout.error_pattern(fanout.error_group(i.error, i.key))
            IS DISTINCT FROM fanout.error_pattern(p_group) THEN false
        ELSE p_pattern IS NULL
            OR concat_ws(E'\n', i.key, i.error) ~* p_pattern
            OR concat_ws(E'\n', i.data, i.result, i.correction) ~* p_json_pattern END
$$;

-- The items at some positions, in order. They end with the one that passes 4 MiB.
-- With p_brief, `data` is the start of its JSON, as a string. It is still read whole, so it counts a little.
CREATE OR REPLACE FUNCTION fanout.items_at(p_task bigint, p_positions integer[], p_brief boolean)
RETURNS TABLE (
    key text, data json, state text, result json, error text, attempts integer, "position" integer, previous_result json, correction json)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    running integer[] := fanout.running_positions(p_task);
BEGIN
    RETURN QUERY
    SELECT s.key, CASE WHEN p_brief THEN to_json(left(s.data::text, 1000)) ELSE s.data END,
        CASE WHEN s.claimed THEN 'processing' ELSE s.state END, s.result, s.error,
        CASE WHEN s.claimed THEN s.retries + 1 ELSE s.attempts END, s.position, s.previous_result, s.correction
    FROM (
        SELECT i.*, i.state = 'pending' AND i.position = ANY (running) AS claimed,
            sum(i.result_bytes + fanout.data_size(i.data_bytes, i.data) / CASE WHEN p_brief THEN 8 ELSE 1 END)
                OVER (ORDER BY i.position ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
        FROM unnest(p_positions) p, LATERAL (
            SELECT * FROM fanout.item one WHERE one.task_id = p_task AND one.position = p LIMIT 1) i
    ) s
    WHERE coalesce(s.bytes_before, 0) < 4 * 1024 * 1024 ORDER BY s.position;
END $$;

-- The commonest errors among a task's first 10,000 failures. `counted` is how many failures were grouped in all.
-- A group is named by its pattern, or by its error if all its items have the same.
CREATE OR REPLACE FUNCTION fanout.failure_groups(p_task bigint, p_limit integer)
RETURNS TABLE (error text, count bigint, example_key text, counted bigint)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT g.error, g.count, (SELECT key FROM fanout.item WHERE task_id = p_task AND position = g.first), g.counted
    FROM (
        SELECT CASE WHEN count(*) = 1 THEN min(same.error) ELSE fanout.error_pattern(same.error) END AS error,
            sum(same.count)::bigint AS count, min(same.first) AS first, (sum(sum(same.count)) OVER ())::bigint AS counted
        FROM (
            SELECT fanout.error_group(f.error, f.key) COLLATE "C" AS error, count(*) AS count, min(f.position) AS first
            FROM (
                SELECT * FROM (
                    -- Items that wait for a retry are in the same index, and must not make the scan endless.
                    SELECT i.error, i.key, i.position, i.state FROM fanout.item i
                    WHERE i.task_id = p_task AND i.error IS NOT NULL ORDER BY i.position LIMIT 100000
                ) e
                WHERE e.state = 'failed' LIMIT 10000
            ) f
            GROUP BY 1
        ) same
        GROUP BY fanout.error_pattern(same.error) ORDER BY 2 DESC, 3 LIMIT p_limit
    ) g
    ORDER BY g.count DESC, g.first;
END $$;
