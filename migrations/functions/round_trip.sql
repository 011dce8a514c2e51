-- What a process needs to run the given messages (see store/run/claims.py), and their tasks. The claims come as an array for
-- each field, since building an array for each claim would look up every field's type again.
CREATE OR REPLACE FUNCTION fanout.describe_claims(p_process bigint, p_ids uuid[], OUT claims json, OUT tasks json)
LANGUAGE plpgsql AS $$
BEGIN
    -- Both tables are wide, and each column that a plan carries adds to the cost of starting it.
    WITH m AS MATERIALIZED (
        SELECT message_id, token, queue_name, actor_name, task_id, position, attempt, deferrals, message, leader,
            date_part('epoch', claimed_at - mtime) AS waited, priority, group_name, rank
        FROM fanout.queue WHERE message_id = ANY (p_ids) AND owner = p_process),
    mine AS (
        SELECT * FROM m
        ORDER BY (position < 0) IS NOT TRUE, priority DESC,
            dense_rank() OVER (PARTITION BY group_name ORDER BY rank, CASE WHEN group_name <> '' THEN token END))
    SELECT
        (SELECT array_to_json(ARRAY[
            json_agg(q.message_id), json_agg(q.token), json_agg(q.queue_name), json_agg(q.actor_name), json_agg(q.task_id),
            json_agg(q.position), json_agg(q.attempt), json_agg(q.deferrals), json_agg(q.waited), json_agg(i.key),
            json_agg(CASE WHEN i.large THEN NULL ELSE coalesce(i.data, to_json(q.message::text)) END), json_agg(q.leader),
            json_agg(CASE WHEN i.version > 0 OR i.refreshed IS NOT NULL THEN json_build_array(i.version, coalesce(i.refreshed, '{}')) END),
            json_agg(i.large)])
        FROM mine q LEFT JOIN LATERAL (
            -- A run fetches large data itself, so that no reply and no prefetch holds much.
            SELECT key, data, data_bytes > 65536 AS large, version, refreshed FROM fanout.item
            WHERE task_id = q.task_id AND position = q.position AND state = 'pending' LIMIT 1
        ) i ON true HAVING count(*) > 0),
        (SELECT json_agg(json_build_array(
            t.id, t.params::text, t.remote, t.salt, t.frozen, t.listed, t.total - t.next_position,
            fanout.group_or_own(t),
            CASE WHEN EXISTS (SELECT FROM fanout.step WHERE task_id = t.id) THEN ARRAY(
                SELECT position FROM m
                WHERE task_id = t.id AND EXISTS (SELECT FROM fanout.step s WHERE s.task_id = t.id AND s.position = m.position))
            ELSE '{}' END,
            t.spent, coalesce(cardinality(t.ancestors), 0), t.trace, t.refresh, t.inherits IS NOT NULL, coalesce(t.root_id, t.id),
            CASE WHEN t.root_id IS NULL THEN t.budget ELSE (SELECT budget FROM fanout.task WHERE id = t.root_id) END,
            CASE WHEN t.root_id IS NOT NULL OR t.full_price_at IS NOT NULL THEN fanout.has_economy(coalesce(t.root_id, t.id)) ELSE false END))
        FROM fanout.task t WHERE id = ANY (ARRAY(SELECT task_id FROM m)))
    INTO claims, tasks;
END $$;

-- A process's one round trip: settle what it has finished, then claim from each queue. The arrays from p_queues to p_own
-- go together: see fanout.claim. A queue is `dry` if it has no messages, and has no report if nothing more could be claimed.
-- Everything commits on the server before the reply is built, so a client that freezes holds no lock.
CREATE OR REPLACE PROCEDURE fanout.settle_and_claim(
    p_worker bigint, p_process bigint, p_epoch bigint,
    p_ids uuid[], p_tokens bigint[], p_tasks bigint[], p_positions integer[], p_outcomes text[], p_payloads text[], p_delays float8[],
    p_queues text[], p_spares integer[], p_freed integer[], p_rooms integer[], p_own boolean[],
    p_control text[], p_work text[], p_threads integer, p_avoid jsonb,
    INOUT reports json DEFAULT NULL, INOUT dry json DEFAULT NULL, INOUT claims json DEFAULT NULL, INOUT tasks json DEFAULT NULL
)
LANGUAGE plpgsql AS $$
DECLARE
    part record;
    claimed uuid[] := '{}';
    reported json[] := '{}';
    empty text[] := '{}';
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    IF cardinality(p_ids) > 0 THEN
        PERFORM fanout.settle(p_ids, p_tokens, p_tasks, p_positions, p_outcomes, p_payloads, p_delays);
        -- Threads stand idle until a claim for slow items returns, and so do places under a small cap. So such a claim shares
        -- the settle's commit, if it need not wait.
        IF (CASE WHEN p_spares[1] = 0 OR p_freed[1] BETWEEN 1 AND 32 THEN fanout.try_claim_locks(p_worker, p_queues[1]) END) IS NOT TRUE THEN
            COMMIT AND CHAIN;
        END IF;
    END IF;
    FOR n IN 1..cardinality(p_queues) LOOP
        IF n > 1 THEN
            CONTINUE WHEN p_freed[n] = 0 AND p_threads = 0 AND p_own[n] IS NOT TRUE;
            IF NOT fanout.queue_has_messages(p_queues[n]) THEN
                empty := empty || p_queues[n];
                CONTINUE;
            END IF;
        END IF;
        part := fanout.claim(p_worker, p_process, p_epoch, p_queues[n], p_control, p_work, p_threads,
            p_spares[n], p_freed[n], p_rooms[n], p_own[n] IS TRUE, p_avoid);
        COMMIT AND CHAIN;
        claimed := claimed || part.ids;
        p_threads := part.threads_left;
        reported := reported || json_build_array(p_queues[n], part.more, part.again, part.ask_in, part.capped, part.lease_left);
    END LOOP;
    reports := to_json(reported);
    dry := to_json(empty);
    IF cardinality(claimed) > 0 THEN
        part := fanout.describe_claims(p_process, claimed);
        claims := part.claims;
        tasks := part.tasks;
    END IF;
END $$;
