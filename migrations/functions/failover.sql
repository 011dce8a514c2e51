-- The name of a stretch of time in which the server's files cannot have been swapped for an older copy. From inside, a
-- restored copy looks just like a restart, so each start begins a new one. The embedded server knows better, and says so.
CREATE OR REPLACE FUNCTION fanout.history() RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT coalesce(current_setting('fanout.history', true), extract(epoch FROM pg_postmaster_start_time())::text)
$$;

-- Since when the database is known to have forgotten no commit.
-- A promoted replica, or a restored backup, has sequences that are behind the values already handed out. So the first
-- call there moves them past any value that they can have reached. That bound follows the clock, so it also holds if
-- the move is itself forgotten. It runs as the owner, since a worker's role may not set a sequence.
CREATE OR REPLACE FUNCTION fanout.ensure_continuity() RETURNS timestamptz
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    known timestamptz := (SELECT min(since) FROM fanout.continuity WHERE written_by = xmin AND history = fanout.history());
BEGIN
    IF known IS NOT NULL THEN
        RETURN known;
    END IF;
    -- The caller's transaction may be long. Undoing this block frees the lock at once, and setval is never undone.
    BEGIN
        PERFORM fanout.lock_sequences();
        -- A tenth of a second's worth more clears the values that other sessions draw during this statement.
        PERFORM setval(name::regclass, per_second / 10 + greatest(pg_sequence_last_value(name::regclass),
            value + (per_second * date_part('epoch', clock_timestamp() - at))::bigint))
        FROM fanout.sequence_bound;
        RAISE SQLSTATE 'FA001';
    EXCEPTION WHEN SQLSTATE 'FA001' THEN
    END;
    INSERT INTO fanout.continuity (since, history) VALUES (clock_timestamp(), fanout.history());
    UPDATE fanout.continuity SET written_by = xmin WHERE written_by IS NULL;
    RETURN clock_timestamp();
END $$;

CREATE OR REPLACE FUNCTION fanout.before_new_values() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM fanout.continuity WHERE written_by = xmin AND history = fanout.history()) THEN
        PERFORM fanout.ensure_continuity();
    END IF;
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER new_ids BEFORE INSERT ON fanout.task
FOR EACH STATEMENT EXECUTE FUNCTION fanout.before_new_values();

CREATE OR REPLACE TRIGGER new_tokens BEFORE UPDATE OF token ON fanout.queue
FOR EACH STATEMENT EXECUTE FUNCTION fanout.before_new_values();
