-- Adding items to a task, given or listed again. These are edits: see editing.sql.

-- Move the incoming data for p_positions into those pending items, and drop all that came of their old data.
CREATE OR REPLACE FUNCTION fanout.replace_data(p_task bigint, p_positions integer[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- Sorted together, since fanout.incoming has no index.
    WITH taken AS (
        DELETE FROM fanout.incoming WHERE ctid = ANY (ARRAY(
            SELECT max(address) FROM (SELECT position, ctid AS address FROM fanout.incoming UNION ALL SELECT unnest(p_positions), NULL) together
            GROUP BY position HAVING count(*) > 1))
        RETURNING data, (SELECT i.ctid FROM fanout.item i WHERE i.task_id = p_task AND i.position = incoming.position) AS address)
    UPDATE fanout.item SET
        data = taken.data, data_bytes = octet_length(taken.data::text), correction = NULL,
        version = version + 1, previous_result = NULL, result_bytes = 0, error = NULL,
        attempts = 0, retries = 0, deferrals = 0, due_at = NULL, sleeping = false
    FROM taken WHERE ctid = taken.address;
    PERFORM fanout.forget_steps(p_task, p_positions, NULL);
END $$;

-- Revoke the runs of these items, so that no outcome or step of theirs counts, and cancel their open subtasks.
-- on_item is spared their old outcomes, which it would get beside the new data. The caller holds the task's row.
CREATE OR REPLACE FUNCTION fanout.call_off(t fanout.task, p_positions integer[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM fanout.stop_task(s.id, 'cancelled', NULL) FROM fanout.unfinished_below(t) s
    WHERE t.maps AND s.parent_id = t.id AND s.ancestor_positions[cardinality(s.ancestors)] = ANY (p_positions);
    DELETE FROM fanout.queue WHERE message_id = ANY (ARRAY(SELECT fanout.message_id(t.id, p) FROM unnest(p_positions) p));
    DELETE FROM fanout.outbox WHERE task_id = t.id AND id = ANY (ARRAY(
        SELECT id FROM fanout.outbox WHERE task_id = t.id AND (position IN (SELECT unnest(p_positions))) IS TRUE FOR UPDATE SKIP LOCKED));
    DELETE FROM fanout.parked WHERE task_id = t.id AND position = ANY (p_positions);
END $$;

-- Append this transaction's rows of fanout.incoming to a task, but for those that it has. p_changed is what to do about a
-- key that it has with other data: 'keep', 'replace', or refuse as 'changed', with the number of such items and some `keys`.
-- With a token, the rows are the listing of that claim, and are refused as 'revoked' once it no longer stands.
-- `refusal` may also be 'full'.
CREATE OR REPLACE FUNCTION fanout.add_items(
    p_task bigint, p_token bigint, p_remote boolean, p_most integer, p_changed text, OUT refusal text, OUT changed integer, OUT keys text[]
)
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    given integer := (SELECT count(*) FROM fanout.incoming);
    keyless boolean := EXISTS (SELECT FROM fanout.incoming WHERE key IS NULL);
    first_free numeric;
    added integer;
    replaced integer[];
    early record;
    late record;
    rest integer[];
BEGIN
    PERFORM fanout.lock_edits(p_task);
    SELECT * INTO t FROM fanout.task WHERE id = p_task;
    refusal := fanout.edit_refusal(t);
    IF refusal IS NOT NULL THEN
        RAISE SQLSTATE 'FAN01';
    END IF;
    IF p_token IS NOT NULL THEN
        p_changed := t.relist_changed;
        PERFORM fanout.match_by_data(p_task) WHERE keyless;
    END IF;
    PERFORM fanout.match_by_key(t);
    DELETE FROM fanout.incoming WHERE position IS NOT NULL AND p_changed = 'keep';
    replaced := ARRAY(SELECT position FROM fanout.incoming WHERE position IS NOT NULL ORDER BY position);
    IF cardinality(replaced) > 0 AND p_changed = 'refuse' THEN
        refusal := 'changed';
        keys := ARRAY(SELECT key FROM fanout.incoming WHERE position IS NOT NULL ORDER BY number LIMIT 5);
        RAISE SQLSTATE 'FAN01';
    END IF;

    first_free := CASE WHEN keyless THEN fanout.first_free_key(t) END;
    INSERT INTO fanout.item (task_id, position, key, data, data_bytes)
    SELECT p_task, t.total + n, coalesce(key, (first_free + n)::text), data, octet_length(data::text)
    FROM (SELECT key, data, row_number() OVER (ORDER BY number) - 1 AS n FROM fanout.incoming WHERE position IS NULL) fresh;
    GET DIAGNOSTICS added = ROW_COUNT;
    DELETE FROM fanout.incoming WHERE position IS NULL;
    early := fanout.take_back(p_task, replaced);
    PERFORM fanout.replace_data(p_task, early.positions);

    SELECT * INTO t FROM fanout.task WHERE id = p_task FOR NO KEY UPDATE;
    refusal := coalesce(fanout.edit_refusal(t), CASE
        WHEN p_token IS NOT NULL AND NOT (t.relisting AND (fanout.lock_for_manager(p_task, p_token)).id IS NOT NULL) THEN 'revoked'
        WHEN t.total + added > p_most THEN 'full' END);
    IF refusal IS NOT NULL THEN
        RAISE SQLSTATE 'FAN01';
    END IF;
    -- What is left to replace had no outcome a moment ago.
    PERFORM fanout.call_off(t, replaced) WHERE cardinality(replaced) > 0;
    rest := ARRAY(SELECT position FROM fanout.incoming);
    late := fanout.take_back(p_task, rest);
    PERFORM fanout.replace_data(p_task, rest);

    changed := added + cardinality(replaced);
    PERFORM fanout.log_action(t, 'add', format('added %s', fanout.items_in_words(added))
        || CASE WHEN changed > added THEN format(', replaced %s', fanout.items_in_words(changed - added)) ELSE '' END
        || CASE WHEN given > changed THEN format(', and skipped %s that the task already has', fanout.items_in_words(given - changed)) ELSE '' END);
    IF p_token IS NOT NULL THEN
        UPDATE fanout.task SET relisting = false, relisted = changed WHERE id = t.id;
        UPDATE fanout.queue SET actor_name = t.job || '.manager' WHERE message_id = fanout.message_id(t.id, -1);
    END IF;
    IF changed > 0 THEN
        UPDATE fanout.task SET remote = true WHERE id = t.id AND p_remote;
        -- These items do not stand for a listing that never ended.
        UPDATE fanout.task SET relist_error = coalesce(error, 'it was cancelled before its job had listed its items') WHERE id = t.id AND NOT frozen;
        PERFORM fanout.count_edit(t.id, least(t.total, replaced[1]), added,
            early.succeeded + late.succeeded, early.failed + late.failed, early.cancelled + late.cancelled);
    END IF;
EXCEPTION WHEN SQLSTATE 'FAN01' THEN
    changed := CASE WHEN refusal = 'changed' THEN cardinality(replaced) END;
    DELETE FROM fanout.incoming;
END $$;

-- Drop this transaction's rows of fanout.incoming, and say what adding them would do: for 'new', 'same' and 'changed', a
-- count and up to p_named keys.
CREATE OR REPLACE FUNCTION fanout.preview_items(p_task bigint, p_named integer) RETURNS TABLE (kind text, count bigint, keys text[])
LANGUAGE plpgsql AS $$
DECLARE
    given bigint := (SELECT count(*) FROM fanout.incoming);
    first text[] := ARRAY(SELECT key FROM fanout.incoming WHERE key IS NOT NULL ORDER BY number LIMIT 100000);
BEGIN
    PERFORM fanout.match_by_key(t) FROM fanout.task t WHERE id = p_task;
    RETURN QUERY
    SELECT k.kind, (SELECT count(*) FROM fanout.incoming WHERE (position IS NULL) = k.is_new),
        ARRAY(SELECT key FROM fanout.incoming WHERE (position IS NULL) = k.is_new AND key IS NOT NULL ORDER BY number LIMIT p_named)
    FROM (VALUES ('new', true), ('changed', false)) k(kind, is_new)
    UNION ALL
    SELECT 'same', given - (SELECT count(*) FROM fanout.incoming),
        ARRAY(SELECT unnest(first) EXCEPT SELECT key FROM fanout.incoming ORDER BY 1 LIMIT p_named);
    DELETE FROM fanout.incoming;
END $$;

-- Have the task's job list again. A listing that is under way began too early to stand for this one, so it is replaced.
CREATE OR REPLACE FUNCTION fanout.request_listing(p_task bigint, p_changed text, OUT refusal text, OUT changed integer)
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
BEGIN
    PERFORM fanout.lock_edits(p_task);
    SELECT * INTO t FROM fanout.task WHERE id = p_task FOR NO KEY UPDATE;
    refusal := fanout.edit_refusal(t);
    IF refusal IS NULL THEN
        PERFORM fanout.log_action(t, 'add', 'the job will list its items again');
        DELETE FROM fanout.queue WHERE message_id = fanout.message_id(t.id, -1);
        UPDATE fanout.task SET frozen = true, relisting = true, relisted = NULL, relist_error = NULL, relist_changed = p_changed WHERE id = t.id;
        PERFORM fanout.count_edit(t.id, t.total, 0, 0, 0, 0);
        changed := 0;
    END IF;
END $$;

-- Give up on listing again. The task's other items go on. The caller holds the task's row.
CREATE OR REPLACE FUNCTION fanout.fail_relisting(p_task bigint, p_error text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
BEGIN
    UPDATE fanout.task SET relisting = false, relist_error = p_error WHERE id = p_task RETURNING * INTO t;
    DELETE FROM fanout.queue WHERE message_id = fanout.message_id(t.id, -1);
    IF t.state <> 'paused' THEN
        PERFORM fanout.enqueue_control(t, -1);
    END IF;
    PERFORM pg_notify('fanout_task', t.id::text);
END $$;
