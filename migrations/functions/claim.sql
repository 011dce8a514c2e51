-- The claim. Whatever is ready may start, as far as its task is concerned: see dispatch.sql. Three things are left to
-- decide here: the queue's cap, each group's cap, and how many neighbours a suspect may have.

-- Claim up to p_count ready messages of the given actors, and only of p_task if that is given. `again` says that more may
-- be there. The caller holds the queue's lock.
CREATE OR REPLACE FUNCTION fanout.take(
    p_worker bigint, p_process bigint, p_task bigint, p_queue text, p_actors text[], p_control boolean, p_count integer,
    p_halted bigint[], p_per_group integer, p_avoid jsonb, p_suspects boolean, OUT ids uuid[], OUT again boolean
)
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    chosen tid[];
    reserve tid;
    turn record;
BEGIN
    IF p_suspects THEN
        p_count := least(p_count, fanout.room_beside_suspects(p_worker, p_process));
    END IF;
    IF p_task IS NULL THEN
        turn := fanout.next_in_turn(p_queue, p_actors, p_control, p_count, p_halted, p_per_group, p_avoid);
        chosen := turn.addresses;
        again := turn.again;
    ELSE
        chosen := fanout.next_of_task(p_task, p_queue, p_actors, p_control, p_count, p_halted, p_per_group, p_avoid);
    END IF;
    IF p_suspects THEN
        SELECT * INTO chosen, reserve FROM fanout.fit_suspects(p_process, chosen);
    END IF;
    WITH taken AS (
        UPDATE fanout.queue SET
            state = 'consumed', owner = p_process, token = nextval('fanout.claim_token'), claimed_at = moment,
            reserved = ctid IS NOT DISTINCT FROM reserve, actor_name = CASE WHEN p_task IS NULL THEN actor_name ELSE ltrim(actor_name, '~') END
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM fanout.queue WHERE ctid = ANY (chosen) AND owner IS NULL FOR UPDATE SKIP LOCKED))
        RETURNING message_id, reserved)
    SELECT coalesce(array_agg(message_id), '{}') INTO ids FROM taken WHERE NOT reserved;
END $$;

-- How many more of a queue's messages its cap lets a process take. p_threads is given if it wants to prefetch.
CREATE OR REPLACE FUNCTION fanout.room_under_cap(p_worker bigint, p_process bigint, p_queue text, p_cap float8, p_threads integer) RETURNS float8
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT CASE WHEN p_threads IS NULL OR p_cap - busy <= p_threads - mine THEN p_cap - busy
            -- A prefetched claim fills a place too, so it must not take one that another process could run in.
            ELSE least(p_cap - busy, greatest(p_threads, floor(
                p_cap / (SELECT sum(processes) FROM fanout.worker WHERE p_queue = ANY (queues) OR id = p_worker))) - mine) END
        FROM (
            SELECT count(*) AS busy, count(*) FILTER (WHERE owner = p_process) AS mine
            FROM fanout.queue WHERE queue_name = p_queue AND owner IS NOT NULL AND (position < 0) IS NOT TRUE AND leader IS NULL) claims);
END $$;

-- Claim from one queue: control messages first, outside the cap, and then what the cap leaves room for.
--   p_threads  the process's free threads
--   p_spare    if above 0, the queue's items are quick: claim up to this many of them, whatever threads are free
--   p_freed    how many places under the cap the process has just given up
--   p_room     the most items to claim otherwise, or null
--   p_own      the queue has `per_process`, so its items need none of the threads
--   p_avoid    by queue, an object whose keys are the groups to leave alone
-- `lease_left` is null if the process must attach again. `capped` says that a place which comes free must be offered again.
-- The queue is worth asking again: with `more` when the process has room, with `again` at once, and anyway in `ask_in` seconds.
CREATE OR REPLACE FUNCTION fanout.claim(
    p_worker bigint, p_process bigint, p_epoch bigint, p_queue text, p_control text[], p_work text[],
    p_threads integer, p_spare integer, p_freed integer, p_room integer, p_own boolean, p_avoid jsonb,
    OUT ids uuid[], OUT threads_left integer, OUT more boolean, OUT again boolean, OUT ask_in float8, OUT capped boolean, OUT lease_left float8
)
-- Fanout holds these locks for milliseconds. If something else keeps one, waiting backends must not pile up.
LANGUAGE plpgsql SET lock_timeout = '3s' AS $$
DECLARE
    seen record;
    ready text[];
    work text[];
    wanted integer;
    room float8 := 'infinity';
    batched boolean;
    got integer := 0;
    part record;
BEGIN
    ids := '{}';
    threads_left := p_threads;
    more := true;
    PERFORM fanout.lock_worker(p_worker);
    PERFORM fanout.lock_queue(p_queue);
    -- Everything that decides the claim is read from here on: a snapshot predates the lock that it waits for.
    SELECT date_part('epoch', w.expires_at - clock_timestamp()) AS lease_left, w.threads, w.batches, w.task_id, a.concurrency AS cap, a.per_group,
        (SELECT min(due_at) FROM fanout.queue WHERE queue_name = p_queue AND due_at IS NOT NULL) AS next_due,
        CASE WHEN EXISTS (SELECT FROM fanout.task WHERE clearing) THEN fanout.halted_tasks(p_queue) ELSE '{}' END AS halted,
        EXISTS (SELECT FROM fanout.queue WHERE crowd IS NOT NULL) AS suspects
    INTO seen FROM fanout.worker w LEFT JOIN fanout.allowance a ON a.kind = 'queue' AND a.name = p_queue
    WHERE w.id = p_worker AND (SELECT epoch FROM fanout.process WHERE id = p_process) = p_epoch;
    lease_left := seen.lease_left;
    IF lease_left IS NULL OR lease_left <= 0 THEN
        ask_in := 0.1;
        RETURN;
    END IF;
    IF seen.next_due <= clock_timestamp() THEN
        seen.next_due := fanout.promote_due(p_queue);
    END IF;
    ready := ARRAY(SELECT CASE WHEN seen.task_id IS NULL THEN name ELSE ltrim(name, '~') END FROM fanout.ready_actors(p_queue) name);

    IF ready && p_control AND p_threads > 0 THEN
        ids := (fanout.take(p_worker, p_process, seen.task_id, p_queue, ARRAY(SELECT name FROM unnest(ready) name WHERE name = ANY (p_control)),
            true, p_threads, seen.halted, NULL, NULL, seen.suspects)).ids;
        threads_left := p_threads - cardinality(ids);
    END IF;

    wanted := CASE WHEN p_own THEN p_room WHEN p_spare > 0 AND p_threads > 0 THEN p_spare ELSE least(threads_left, p_room) END;
    IF wanted > 0 AND ready && p_work AND seen.cap < 'infinity' THEN
        room := fanout.room_under_cap(p_worker, p_process, p_queue, seen.cap, CASE WHEN p_spare > 0 THEN seen.threads END)
            - CASE WHEN strpos(ready::text, '~') > 0 THEN fanout.kept_for_scripts(p_queue, seen.cap, seen.halted, seen.per_group) ELSE 0 END;
    END IF;
    IF least(wanted, room) >= 1 AND ready && p_work THEN
        work := CASE WHEN ready <@ p_work THEN ready ELSE ARRAY(SELECT name FROM unnest(ready) name WHERE name = ANY (p_work)) END;
        -- A second message would be one that belongs in the first's batch.
        batched := seen.batches ?| work;
        part := fanout.take(p_worker, p_process, seen.task_id, p_queue, work, false, CASE WHEN batched THEN 1 ELSE least(wanted, room) END::integer,
            seen.halted, seen.per_group, p_avoid, seen.suspects);
        ids := ids || part.ids;
        got := cardinality(part.ids);
        IF batched THEN
            ids := ids || (SELECT fanout.take_followers(m, (seen.batches -> m.actor_name)::integer) FROM fanout.queue m
                WHERE message_id = part.ids[1] AND seen.batches ? m.actor_name);
        END IF;
        threads_left := threads_left - CASE WHEN p_spare > 0 OR p_own THEN 0 ELSE got END;
        again := got > 0 AND got < room AND CASE WHEN got < wanted THEN part.again OR batched ELSE p_own END;
    END IF;
    -- With no thread free, a manager may be waiting.
    more := got = wanted OR (threads_left = 0 AND (NOT p_own OR ready && p_control)) OR again IS TRUE;
    -- These may have been the last, and a small task that is submitted behind them is not announced.
    ask_in := least(date_part('epoch', seen.next_due - clock_timestamp()), CASE WHEN got > 0 AND got < room THEN 0.02 END);

    IF seen.suspects AND (p_threads > 0 OR (p_own AND p_room > 0)) THEN
        ids := ids || fanout.start_reserved(p_worker, p_process);
        ask_in := least(ask_in, CASE WHEN fanout.room_beside_suspects(p_worker, p_process) IS NOT NULL THEN 0.1 END);
    END IF;
    capped := seen.cap < 'infinity' OR seen.per_group IS NOT NULL OR seen.suspects;
    IF got < p_freed AND capped AND cardinality(ready) > 0 THEN
        PERFORM pg_notify('fanout_work', p_queue);
    END IF;
END $$;
