-- A message that was in flight when its process died is a suspect. Its `crowd` is the most messages that a process may hold
-- while it runs, itself included, and each death lowers that. At 1 or less it runs alone: in its process, or in its whole
-- worker if it has been present at the loss of one. It is claimed in its turn, and is only `reserved` until it has room.

-- The crowd that a message is left with by a death among p_died. Below 0 it has died twice alone, and fails.
CREATE OR REPLACE FUNCTION fanout.crowd_after_death(m fanout.queue, p_died integer, p_whole_worker boolean) RETURNS integer
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN m.crowd IS NULL THEN greatest(p_died / 2, 32)  -- A first death is seldom an item's doing.
        WHEN least(m.crowd, p_died) > 32 THEN least(m.crowd, p_died) / 8  -- Running so many alone would take hours.
        WHEN m.crowd > 1 THEN 1
        WHEN p_whole_worker AND NOT m.lapsed THEN m.crowd  -- It had only its process to itself.
        ELSE m.crowd - 1 END
$$;

-- How many more messages a process may take, for the sake of the suspects that it or its siblings hold. Null for any number.
CREATE OR REPLACE FUNCTION fanout.room_beside_suspects(p_worker bigint, p_process bigint) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT min(CASE WHEN reserved OR crowd <= 1 THEN 0 ELSE crowd END) - (SELECT count(*) FROM fanout.queue WHERE owner = p_process)
        FROM fanout.queue
        WHERE crowd IS NOT NULL
            AND (owner = p_process OR (lapsed AND crowd <= 1 AND owner = ANY (ARRAY(SELECT id FROM fanout.process WHERE worker_id = p_worker)))));
END $$;

-- As many of the chosen messages as the suspects among them allow. The last may have to be reserved.
CREATE OR REPLACE FUNCTION fanout.fit_suspects(p_process bigint, p_chosen tid[], OUT fitting tid[], OUT reserve tid)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    held bigint := (SELECT count(*) FROM fanout.queue WHERE owner = p_process);
BEGIN
    SELECT array_agg(address), min(address) FILTER (WHERE crowd <= 1 OR held + n > crowd) INTO fitting, reserve FROM (
        SELECT address, n, crowd, min(crowd) OVER (ORDER BY n ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bound
        FROM unnest(p_chosen) WITH ORDINALITY c(address, n), LATERAL (SELECT crowd FROM fanout.queue WHERE ctid = address LIMIT 1) m) placed
    WHERE (held + n > bound) IS NOT TRUE;
END $$;

-- Start the process's reserved message, if it has one, once enough of its neighbours have ended.
CREATE OR REPLACE FUNCTION fanout.start_reserved(p_worker bigint, p_process bigint) RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    siblings bigint[] := ARRAY(SELECT id FROM fanout.process WHERE worker_id = p_worker);
    ids uuid[] := ARRAY(
        SELECT message_id FROM fanout.queue s
        WHERE s.crowd IS NOT NULL AND s.owner = p_process AND s.reserved AND greatest(s.crowd, 1) > (
            SELECT count(*) FROM fanout.queue o
            WHERE o.owner = ANY (siblings) AND NOT o.reserved
                AND (o.owner = p_process OR (s.lapsed AND s.crowd <= 1) OR (o.lapsed AND o.crowd <= 1)))
        FOR UPDATE SKIP LOCKED);
BEGIN
    UPDATE fanout.queue SET reserved = false, claimed_at = clock_timestamp() WHERE message_id = ANY (ids);
    RETURN ids;
END $$;
