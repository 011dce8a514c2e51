-- Comparing items with those that a task has. They wait in fanout.incoming, which a transaction empties before it commits.

CREATE OR REPLACE FUNCTION fanout.stage_items(p_start integer, p_keys text[], p_data json[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO fanout.incoming (number, key, data)
    SELECT generate_series(p_start, p_start + cardinality(p_keys) - 1), unnest(p_keys), unnest(p_data);
END $$;

-- A text that equal values share, whatever the order of their fields. jsonb cannot hold a NUL or a lone surrogate.
CREATE OR REPLACE FUNCTION fanout.canonical(data json) RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT CASE WHEN data::text ~ '\\u(0000|d[89a-f])' THEN data::text ELSE data::jsonb::text END $$;

-- Drop the incoming items that the task has under their keys, and give those whose data differs the `position` of its item.
-- Returns how many of the dropped ones it was submitted with.
CREATE OR REPLACE FUNCTION fanout.match_by_key(t fanout.task) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    original integer;
BEGIN
    WITH known AS MATERIALIZED (
        SELECT n.ctid AS address, k.position, (
            SELECT n.data::text = i.data::text OR fanout.canonical(n.data) = fanout.canonical(i.data)
            FROM fanout.item i WHERE i.task_id = t.id AND i.position = k.position) AS same
        FROM fanout.incoming n, fanout.position_of(t.id, n.key) k WHERE n.key IS NOT NULL
    ), dropped AS (
        DELETE FROM fanout.incoming WHERE ctid = ANY (ARRAY(SELECT address FROM known WHERE same))
    ), marked AS (
        UPDATE fanout.incoming n SET position = k.position FROM known k WHERE n.ctid = k.address AND NOT k.same
    )
    SELECT count(*) INTO original FROM known WHERE same AND position < t.total - t.added_items;
    RETURN original;
END $$;

-- Drop an incoming item with no key for each of the task's items that has its data, and that no incoming key names.
CREATE OR REPLACE FUNCTION fanout.match_by_data(p_task bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM fanout.incoming WHERE ctid = ANY (ARRAY(
        SELECT address FROM (
            SELECT address, count(number) OVER (alike ORDER BY number) AS nth, count(*) FILTER (WHERE number IS NULL) OVER alike AS had
            FROM (
                SELECT *, count(*) OVER (PARTITION BY key COLLATE "C") AS uses FROM (
                    SELECT ctid AS address, number, key, sha256(convert_to(fanout.canonical(data), 'UTF8')) AS digest FROM fanout.incoming
                    UNION ALL SELECT NULL, NULL, key, sha256(convert_to(fanout.canonical(data), 'UTF8')) FROM fanout.item WHERE task_id = p_task
                ) together) keyed
            WHERE key IS NULL OR (number IS NULL AND uses = 1)
            WINDOW alike AS (PARTITION BY digest)) counted
        WHERE address IS NOT NULL AND nth <= had));
END $$;

-- Whether the task has every incoming item, and they include all that it was submitted with. Empties fanout.incoming.
CREATE OR REPLACE FUNCTION fanout.has_incoming(p_task bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    original integer;
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_task;
    original := fanout.match_by_key(t);
    DELETE FROM fanout.incoming;
    RETURN NOT FOUND AND t.frozen AND original = t.total - t.added_items;
END $$;
