-- The tables forget a claim once it is settled. These triggers keep that history, and change nothing.
-- `xid` tells which changes were made by one transaction.
CREATE SCHEMA chaos;

CREATE TABLE chaos.stamped (
    at float8 DEFAULT date_part('epoch', clock_timestamp()),
    xid bigint DEFAULT txid_current()
);
CREATE TABLE chaos.claim (
    token bigint, task bigint, position integer, queue text, process bigint, alone boolean, worker integer,
    follows boolean, LIKE chaos.stamped INCLUDING DEFAULTS
);
CREATE TABLE chaos.release (token bigint, spent_retry boolean, LIKE chaos.stamped INCLUDING DEFAULTS);
-- `run` is the run that a newly stored result or error quotes.
CREATE TABLE chaos.item_change (
    task bigint, position integer, was text, state text, run bigint, spent_retry boolean, error text,
    replaced boolean, refreshed boolean, LIKE chaos.stamped INCLUDING DEFAULTS
);
CREATE TABLE chaos.task_change (
    task bigint, state text, closed boolean, reopened boolean, run bigint, LIKE chaos.stamped INCLUDING DEFAULTS
);
CREATE TABLE chaos.reclaim (worker integer, expired float8, LIKE chaos.stamped INCLUDING DEFAULTS);
CREATE TABLE chaos.turn (limit_name text, at float8);
CREATE TABLE chaos.hold (LIKE chaos.stamped INCLUDING DEFAULTS);
-- The user's own table, which on_item writes.
CREATE TABLE chaos.saved (task bigint, position integer, state text, run bigint, LIKE chaos.stamped INCLUDING DEFAULTS);

CREATE FUNCTION chaos.on_message() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF OLD.token IS NOT NULL THEN
        INSERT INTO chaos.release VALUES (OLD.token, NEW.attempt > OLD.attempt);
    END IF;
    IF NEW.token IS NOT NULL THEN
        INSERT INTO chaos.claim VALUES (NEW.token, NEW.task_id, NEW.position, NEW.queue_name, NEW.owner, NEW.reserved,
            (SELECT pid FROM fanout.worker WHERE id = (SELECT worker_id FROM fanout.process WHERE id = NEW.owner)),
            NEW.leader IS NOT NULL);
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER chaos_update AFTER UPDATE ON fanout.queue
    FOR EACH ROW WHEN (OLD.token IS DISTINCT FROM NEW.token) EXECUTE FUNCTION chaos.on_message();
CREATE TRIGGER chaos_delete AFTER DELETE ON fanout.queue
    FOR EACH ROW WHEN (OLD.token IS NOT NULL) EXECUTE FUNCTION chaos.on_message();

CREATE FUNCTION chaos.on_item() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO chaos.item_change VALUES (NEW.task_id, NEW.position, OLD.state, NEW.state,
        coalesce(NEW.result ->> 'run', substring(nullif(NEW.error, OLD.error) FROM 'in run (\d+)'))::bigint,
        NEW.retries > OLD.retries, NEW.error, NEW.version > OLD.version, NEW.refreshed IS DISTINCT FROM OLD.refreshed);
    RETURN NULL;
END $$;
CREATE TRIGGER chaos_update AFTER UPDATE ON fanout.item FOR EACH ROW EXECUTE FUNCTION chaos.on_item();

CREATE FUNCTION chaos.on_task() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO chaos.task_change VALUES (NEW.id, NEW.state,
        NEW.closed_at IS NOT NULL AND NEW.closed_at IS DISTINCT FROM OLD.closed_at,
        NEW.closed_at IS NULL AND OLD.closed_at IS NOT NULL,
        nullif(NEW.result ->> 'run', OLD.result ->> 'run')::bigint);
    RETURN NULL;
END $$;
CREATE TRIGGER chaos_update AFTER UPDATE ON fanout.task FOR EACH ROW
    WHEN ((OLD.state, OLD.closed_at, OLD.result::text) IS DISTINCT FROM (NEW.state, NEW.closed_at, NEW.result::text))
    EXECUTE FUNCTION chaos.on_task();

CREATE FUNCTION chaos.on_worker() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO chaos.reclaim VALUES (OLD.pid, date_part('epoch', OLD.expires_at));
    RETURN NULL;
END $$;
CREATE TRIGGER chaos_delete AFTER DELETE ON fanout.worker
    FOR EACH ROW WHEN (OLD.expires_at < clock_timestamp()) EXECUTE FUNCTION chaos.on_worker();

CREATE FUNCTION chaos.on_spend() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO chaos.turn VALUES (NEW.limit_key, date_part('epoch', NEW.at));
    RETURN NULL;
END $$;
CREATE TRIGGER chaos_insert AFTER INSERT ON fanout.limit_window FOR EACH ROW EXECUTE FUNCTION chaos.on_spend();

CREATE FUNCTION chaos.on_hold() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO chaos.hold DEFAULT VALUES;
    RETURN NULL;
END $$;
CREATE TRIGGER chaos_update AFTER UPDATE ON fanout.limit_state
    FOR EACH ROW WHEN (OLD.outage_since IS NULL AND NEW.outage_since IS NOT NULL) EXECUTE FUNCTION chaos.on_hold();
