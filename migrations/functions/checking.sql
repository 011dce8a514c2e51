-- Answers to check: the `fields` of a result that have `warnings`, until a person has corrected or accepted them.

-- The same JSON with its \u escapes as plain text. Postgres cannot take apart a value that has \u0000 or half a pair.
CREATE OR REPLACE FUNCTION fanout.unescaped(p_json text) RETURNS json
LANGUAGE sql IMMUTABLE AS $$
    SELECT replace(replace(p_json, E'\\\\', E'\\u005c'), E'\\u', E'\\\\u')::json
$$;

CREATE OR REPLACE FUNCTION fanout.parse_warned(p_result text) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (
        WITH part AS MATERIALIZED (
            SELECT key, value FROM json_each(fanout.unescaped(p_result)) WHERE key IN ('fields', 'warnings') AND json_typeof(value) = 'object')
        SELECT array_agg(w.key) FROM json_each((SELECT value FROM part WHERE key = 'warnings' LIMIT 1)) w
        WHERE w.value::text NOT IN ('null', 'false', '0', '""')
            AND w.key IN (SELECT json_object_keys(value) FROM part WHERE key = 'fields'));
END $$;

-- Null if there are none. It is inlined, so a result with no warnings costs one search of its text.
CREATE OR REPLACE FUNCTION fanout.warned(p_result text) RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN strpos(p_result, '"warnings":{"') > 0 AND starts_with(p_result, '{') THEN fanout.parse_warned(p_result) END
$$;

-- How many of a succeeded item's answers are still to check.
CREATE OR REPLACE FUNCTION fanout.to_check(p_warned text[], p_result json, p_correction json) RETURNS integer
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN p_warned IS NULL THEN 0 WHEN p_warned <> '{}' AND p_correction IS NULL THEN cardinality(p_warned) ELSE
        fanout.not_corrected(CASE WHEN p_warned = '{}' THEN fanout.warned(p_result::text) ELSE p_warned END, p_correction) END
$$;

CREATE OR REPLACE FUNCTION fanout.not_corrected(p_names text[], p_correction json) RETURNS integer
LANGUAGE sql STABLE AS $$
    SELECT count(*)::integer FROM unnest(p_names) name WHERE fanout.unescaped(p_correction::text) -> name IS NULL
$$;
