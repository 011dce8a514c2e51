-- A provider's call is a step with a record, named after its provider and the digest of its request.
-- A name may end in chr(30) and a mark, and no call looks for such a name unless it says so here:
--   NAME + 'discarded N'  the Nth answer to that request which its handler could not use
--   NAME + 'inherited'    an earlier task's answer, which the item stores as its own if it makes that request
--   NAME + 'refused'      the error that a provider's batch brought in place of an answer: see requests.sql
--   NAME + a UUID         a call that is only on record
-- Rows with no record, such as the inherited ones, go when their item succeeds, as any step does.

CREATE OR REPLACE FUNCTION fanout.off_replay(p_name text) RETURNS text
LANGUAGE sql AS $$ SELECT split_part(p_name, chr(30), 1) || chr(30) || gen_random_uuid() $$;

-- These items need their steps no more. Their calls stay, but for the answers of those that are not to be on record.
CREATE OR REPLACE FUNCTION fanout.drop_steps(p_task bigint, p_positions integer[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH dropped AS (DELETE FROM fanout.step WHERE task_id = p_task AND position = ANY (p_positions) AND call IS NULL)
    UPDATE fanout.step SET name = fanout.off_replay(name), value = 'null', cache = NULL, call = call - 'private'
    WHERE task_id = p_task AND position = ANY (p_positions) AND call ? 'private';
END $$;

-- Have these items compute the named steps again, or with null all of them. Their calls are discarded, and stay on record.
CREATE OR REPLACE FUNCTION fanout.forget_steps(p_task bigint, p_positions integer[], p_names text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH deleted AS (
        DELETE FROM fanout.step WHERE task_id = p_task AND position = ANY (p_positions) AND call IS NULL
            AND (p_names IS NULL OR coalesce(refreshed_by, ARRAY[split_part(name, chr(31), 1)]) && p_names))
    UPDATE fanout.step SET name = fanout.off_replay(name), cache = NULL, call = call || '{"discarded": true}'
    WHERE task_id = p_task AND position = ANY (p_positions) AND call IS NOT NULL AND (p_names IS NULL OR refreshed_by && p_names);
END $$;

-- Discard answers that their handlers could not use. Each gets a new name, which says how often that has happened.
CREATE OR REPLACE FUNCTION fanout.discard_answers(p_ids uuid[], p_tokens bigint[], p_names text[], p_new_names text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE fanout.step s SET name = d.new_name, cache = NULL, call = call || '{"discarded": true}'
    FROM (
        SELECT new_name, (
            SELECT s.ctid FROM fanout.queue q JOIN fanout.step s USING (task_id, position)
            WHERE q.message_id = r.id AND q.token = r.token AND s.name = r.name) AS address
        FROM unnest(p_ids, p_tokens, p_names, p_new_names) r(id, token, name, new_name) OFFSET 0) d
    WHERE s.ctid = d.address
        AND NOT EXISTS (SELECT FROM fanout.step o WHERE (o.task_id, o.position, o.name) = (s.task_id, s.position, d.new_name));
END $$;

-- Whether a task, or one below it, has answers that a later task could use.
CREATE OR REPLACE FUNCTION fanout.has_answers(t fanout.task) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM fanout.step WHERE task_id = t.id AND (refreshed_by IS NOT NULL OR name LIKE '%' || chr(30) || 'subtasks'))
        OR fanout.has_orders(t.id) OR (t.maps AND EXISTS (SELECT FROM fanout.task s WHERE parent_id = t.id AND fanout.has_answers(s)));
END $$;

-- The tasks whose answers a new task inherits, newest first, or null. They are the task that it is a rerun of, or else
-- the job's runs that did not complete, if it is a run. A subtask has those that a step of its parent item lists.
CREATE OR REPLACE FUNCTION fanout.sources_of(p_job text, p_options jsonb) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    ids bigint[];
BEGIN
    IF p_options ? 'parent' THEN
        ids := ARRAY(
            SELECT json_array_elements_text(value)::bigint FROM fanout.step
            WHERE (task_id, position, name) = ((p_options -> 'parent')::bigint, (p_options -> 'position')::integer, p_job || chr(30) || 'subtasks')
                AND (SELECT p_options ->> 'map' = ANY (i.refresh || t.refresh) FROM fanout.item i, fanout.task t
                     WHERE (i.task_id, i.position, t.id) = (step.task_id, step.position, step.task_id)) IS NOT TRUE);
    ELSIF p_options ->> 'rerun_of' IS NOT NULL THEN
        ids := (SELECT id || inherits FROM fanout.task WHERE id = (p_options ->> 'rerun_of')::bigint);
    ELSE
        ids := ARRAY(
            SELECT id FROM (SELECT id, state, group_name FROM fanout.task WHERE job = p_job AND by_run ORDER BY id DESC LIMIT 100) runs
            WHERE state <> 'completed' AND group_name IS NOT DISTINCT FROM p_options ->> 'group' LIMIT 10);
    END IF;
    RETURN (SELECT array_agg(id ORDER BY id DESC) FROM fanout.task t WHERE id = ANY (ids) AND fanout.has_answers(t));
END $$;

-- Let the new subtasks of the items that are to run again inherit from their earlier ones.
CREATE OR REPLACE FUNCTION fanout.list_earlier_subtasks(p_task bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO fanout.step (task_id, position, name, value)
    SELECT p_task, position, job || chr(30) || 'subtasks', json_agg(id)
    FROM fanout.task s, LATERAL (
        SELECT position FROM fanout.item WHERE task_id = p_task AND position = s.ancestor_positions[cardinality(s.ancestors)]
            AND state = 'pending' AND revived_at > s.created_at OFFSET 0) i
    WHERE s.parent_id = p_task GROUP BY position, job
    ON CONFLICT (task_id, position, name) DO UPDATE SET value = excluded.value;
END $$;

-- Items of two tasks are the same if their data and their keys are, where a key that is only a position does not count.
CREATE OR REPLACE FUNCTION fanout.item_identity(i fanout.item) RETURNS uuid
LANGUAGE sql STABLE AS $$ SELECT md5(concat(nullif(i.key, i.position::text), chr(31), i.data))::uuid $$;

-- Give a task's items the answers of the same items in its sources, and the ids of their subtasks. It is safe to repeat.
CREATE OR REPLACE FUNCTION fanout.inherit_answers(p_task bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    source bigint;
    once boolean;
    -- On a source's item, so that its answers go to one later run, and to one item of a rerun.
    handed_on CONSTANT text := chr(30) || 'handed on ';
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_task;
    FOREACH source IN ARRAY coalesce(t.inherits, '{}') LOOP
        once := NOT t.inherits_all AND (SELECT root_id = t.root_id FROM fanout.task WHERE id = source) IS NOT TRUE;
        WITH pairs AS MATERIALIZED (
            SELECT old, new FROM (
                SELECT min(position) FILTER (WHERE task_id = source) AS old, min(position) FILTER (WHERE task_id = t.id) AS new FROM (
                    SELECT *, row_number() OVER (PARTITION BY task_id, identity ORDER BY position) AS nth FROM (
                        SELECT task_id, position, fanout.item_identity(item) AS identity
                        FROM fanout.item WHERE task_id IN (source, t.id)) items) numbered
                GROUP BY identity, nth HAVING count(*) = 2
                UNION ALL VALUES (-2, -2)) paired
            WHERE NOT EXISTS (
                SELECT FROM fanout.step WHERE task_id = source AND position = old
                    AND (name = handed_on || coalesce(t.root_id, t.id) OR (once AND starts_with(name, handed_on))) OFFSET 0)
        ), marked AS (
            INSERT INTO fanout.step (task_id, position, name, value)
            SELECT source, old, handed_on || coalesce(t.root_id, t.id), 'null' FROM pairs ON CONFLICT DO NOTHING
        )
        INSERT INTO fanout.step (task_id, position, name, value, refreshed_by)
        SELECT t.id, new, s.* FROM pairs, LATERAL (
            SELECT split_part(name, chr(30), 1) || chr(30) || coalesce(nullif(split_part(name, chr(30), 2), ''), 'inherited'), value, refreshed_by
            FROM fanout.step WHERE task_id = source AND position = old AND (refreshed_by && t.refresh) IS NOT TRUE
                AND CASE split_part(name, chr(30), 2) WHEN '' THEN call IS NOT NULL WHEN 'subtasks' THEN true
                    WHEN 'inherited' THEN NOT EXISTS (
                        SELECT FROM fanout.step o WHERE (o.task_id, o.position) = (source, old)
                            AND o.name IN (split_part(step.name, chr(30), 1), split_part(step.name, chr(30), 1) || chr(30) || 'discarded 1'))
                    END
            OFFSET 0) s
        UNION ALL
        SELECT t.id, new, job || chr(30) || 'subtasks', json_agg(id), NULL FROM (
            SELECT id, job, min(new) OVER (PARTITION BY old) AS new FROM (
                SELECT id, job, ancestor_positions[cardinality(ancestors)] AS old, NULL::integer AS new FROM fanout.task WHERE parent_id = source
                UNION ALL SELECT NULL, NULL, old, new FROM pairs) together) subtasks
        WHERE id IS NOT NULL AND new IS NOT NULL GROUP BY new, job
        ON CONFLICT DO NOTHING;
    END LOOP;
END $$;
