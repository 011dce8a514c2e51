-- The manager's writes. Each can be repeated after a lost reply, and returns null once its claim no longer stands.

CREATE OR REPLACE FUNCTION fanout.lock_for_manager(p_task bigint, p_token bigint) RETURNS fanout.task
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_task FOR NO KEY UPDATE;
    PERFORM FROM fanout.queue WHERE message_id = fanout.message_id(p_task, -1) AND token = p_token;
    RETURN CASE WHEN FOUND THEN t END;
END $$;

-- Delete one batch of what an earlier manager had listed. Returns whether more is left.
CREATE OR REPLACE FUNCTION fanout.restart_listing(p_task bigint, p_token bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF (fanout.lock_for_manager(p_task, p_token)).id IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN fanout.discard_listed(p_task);
END $$;

-- Store listed items from position p_start on. The last batch fixes the total, and closes an empty task.
CREATE OR REPLACE FUNCTION fanout.store_listed(
    p_task bigint, p_token bigint, p_start integer, p_keys text[], p_data json[], p_last boolean
) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task := fanout.lock_for_manager(p_task, p_token);
    upto integer := p_start + cardinality(p_keys);
BEGIN
    IF t.id IS NULL OR t.listed < p_start THEN
        RETURN NULL;
    ELSIF t.listed = p_start AND NOT t.frozen THEN
        PERFORM fanout.insert_items(t.id, p_start, p_keys, p_data);
        UPDATE fanout.task SET listed = upto, frozen = p_last, total = CASE WHEN p_last THEN upto ELSE 0 END WHERE id = t.id;
        PERFORM fanout.advance_task(t.id, 0, 0, 0);
    END IF;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION fanout.dispatch(p_task bigint, p_token bigint) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task := fanout.lock_for_manager(p_task, p_token);
BEGIN
    RETURN CASE WHEN t.id IS NOT NULL THEN fanout.dispatch_batch(t, 1000) END;
END $$;
