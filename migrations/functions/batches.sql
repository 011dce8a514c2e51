-- A batch is claimed as one message, its leader, with which others of the same task come along.

-- Claim the messages that run with the one just claimed, up to p_size in all. The caller holds the queue's lock.
-- They have had the same attempts, so an error of the whole call means the same for each.
CREATE OR REPLACE FUNCTION fanout.take_followers(m fanout.queue, p_size integer) RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    near CONSTANT integer := 5000;
    addresses tid[];
    ids uuid[];
BEGIN
    addresses := ARRAY(
        SELECT ctid FROM fanout.queue WHERE ctid = ANY (ARRAY(
            SELECT address FROM (
                (SELECT ctid AS address, * FROM fanout.queue
                 WHERE message_id > m.message_id AND message_id <= fanout.message_id(m.task_id, 2147483647)
                 ORDER BY message_id LIMIT near)
                UNION ALL
                (SELECT ctid, * FROM fanout.queue
                 WHERE message_id >= fanout.message_id(m.task_id, 0) AND message_id < m.message_id
                 ORDER BY message_id DESC LIMIT near)) q
            WHERE owner IS NULL AND due_at IS NULL AND queue_name = m.queue_name AND attempt = m.attempt
                AND (batch_most, crowd) IS NOT DISTINCT FROM (m.batch_most, m.crowd)
            LIMIT greatest(least(p_size, m.batch_most, m.crowd) - 1, 0))) AND owner IS NULL
        FOR UPDATE SKIP LOCKED);
    WITH taken AS (
        UPDATE fanout.queue SET
            state = 'consumed', owner = m.owner, token = nextval('fanout.claim_token'), claimed_at = m.claimed_at,
            actor_name = m.actor_name, leader = m.token, batch_size = cardinality(addresses) + 1
        WHERE ctid = ANY (addresses) RETURNING message_id)
    SELECT ARRAY(SELECT message_id FROM taken) INTO ids;
    UPDATE fanout.queue SET batch_size = cardinality(addresses) + 1 WHERE message_id = m.message_id;
    RETURN ids;
END $$;
