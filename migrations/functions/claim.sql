-- Claim up to p_count ready messages of the given actors, by priority and then rank. The caller holds the queue's lock.
-- On a queue with groups or budgets, p_chosen gives the messages instead.
-- A task's worker stands outside the turns, so it gives no p_actors and leaves the queue's clock alone.
-- A message that was in flight at two deaths ends the set, and is only reserved. Messages with one death are not
-- prefetched past p_threads, or two lost workers would make suspects of hundreds. `cut` says that either rule ended the set.
CREATE OR REPLACE FUNCTION fanout.take(
    p_process bigint, p_queue text, p_actors text[], p_count integer, p_threads integer, p_halted bigint[], p_chosen tid[],
    OUT ids uuid[], OUT reserving boolean, OUT cut boolean
)
LANGUAGE plpgsql AS $$
DECLARE
    claim_time timestamptz := clock_timestamp();
BEGIN
    WITH best AS (
        (SELECT c.address, c.deaths FROM unnest(p_actors) a(name), LATERAL (
            SELECT ctid AS address, priority, rank, deaths FROM fanout.queue
            WHERE queue_name = p_queue AND actor_name = a.name AND state = 'queued' AND due_at IS NULL
                AND (task_id = ANY (p_halted)) IS NOT TRUE
            ORDER BY priority DESC, group_name, rank LIMIT p_count
        ) c
        WHERE p_chosen IS NULL ORDER BY c.priority DESC, c.rank LIMIT p_count)
        UNION ALL
        SELECT address, (SELECT deaths FROM fanout.queue WHERE ctid = address) FROM unnest(p_chosen) address
    ), listed AS (
        SELECT array_agg(address) AS addresses, least(
            array_position(array_agg(deaths >= 2), true), (array_positions(array_agg(deaths = 1), true))[p_threads]) AS last
        FROM best
    ), taken AS (
        UPDATE fanout.queue SET
            state = 'consumed', owner = p_process, token = nextval('fanout.claim_token'), claimed_at = claim_time,
            reserved = deaths >= 2, actor_name = CASE WHEN p_actors IS NULL THEN ltrim(actor_name, '~') ELSE actor_name END
        WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM fanout.queue
            WHERE ctid = ANY ((SELECT addresses[1:coalesce(last, p_count)] FROM listed)::tid[]) AND owner IS NULL
            FOR UPDATE SKIP LOCKED))
        RETURNING message_id, position, priority, rank, reserved, group_name
    ), ticked AS (
        INSERT INTO fanout.clock AS c
        SELECT p_queue, priority, coalesce(max(rank) FILTER (WHERE group_name = ''), 0), claim_time
        FROM taken WHERE (position < 0) IS NOT TRUE AND p_actors IS NOT NULL GROUP BY priority
        ON CONFLICT (queue, priority) DO UPDATE SET rank = greatest(c.rank, excluded.rank), moved_at = excluded.moved_at
    )
    SELECT coalesce(array_agg(message_id) FILTER (WHERE NOT reserved), '{}'), coalesce(bool_or(reserved), false),
        (SELECT last IS NOT NULL FROM listed)
    INTO ids, reserving, cut FROM taken;
END $$;

-- Make messages ready whose delay has passed. They rank from the clock, unless they were sent to the back of their task,
-- or have a group. The caller holds the queue's lock. Returns when the next one is due.
CREATE OR REPLACE FUNCTION fanout.promote_due(p_queue text) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    UPDATE fanout.queue q SET
        due_at = NULL, mtime = q.due_at,
        rank = CASE WHEN q.position < 0 OR q.group_name <> '' THEN q.rank
            ELSE greatest(fanout.queue_clock(p_queue, q.priority) + d.n, CASE WHEN q.position >= 0 THEN q.rank END) END
    FROM (
        SELECT address, row_number() OVER (PARTITION BY task_id ORDER BY due_at) AS n FROM (
            SELECT ctid AS address, task_id, due_at FROM fanout.queue WHERE queue_name = p_queue AND due_at <= moment
            ORDER BY due_at LIMIT 1000 FOR UPDATE SKIP LOCKED
        ) due
    ) d
    WHERE q.ctid = d.address;
    PERFORM pg_notify('fanout_work', p_queue);
    RETURN (SELECT min(due_at) FROM fanout.queue WHERE queue_name = p_queue AND due_at IS NOT NULL);
END $$;

-- Whether a suspect keeps this process from claiming, and the suspect itself once the process is free to run it.
-- It runs alone in its process, or in its whole worker if it has been present at the loss of one.
CREATE OR REPLACE FUNCTION fanout.isolate(p_worker bigint, p_process bigint, OUT isolating boolean, OUT ids uuid[])
LANGUAGE plpgsql AS $$
DECLARE
    siblings bigint[] := ARRAY(SELECT id FROM fanout.process WHERE worker_id = p_worker);
BEGIN
    ids := '{}';
    isolating := EXISTS (SELECT FROM fanout.queue WHERE deaths >= 2 AND owner = ANY (siblings) AND (owner = p_process OR lapsed));
    IF isolating THEN
        WITH started AS (
            UPDATE fanout.queue SET reserved = false, claimed_at = clock_timestamp()
            WHERE message_id = ANY (ARRAY(
                SELECT s.message_id FROM fanout.queue s
                WHERE s.deaths >= 2 AND s.owner = p_process AND s.reserved AND NOT EXISTS (
                    SELECT FROM fanout.queue o
                    WHERE o.owner = ANY (siblings) AND NOT o.reserved
                        AND (o.owner = p_process OR s.lapsed OR (o.lapsed AND o.deaths >= 2)))
                FOR UPDATE SKIP LOCKED))
            RETURNING message_id
        )
        SELECT coalesce(array_agg(message_id), '{}') INTO ids FROM started;
    END IF;
END $$;

-- The actors that have a ready message on a queue. Each step skips to the next name in an index.
CREATE OR REPLACE FUNCTION fanout.ready_actors(p_queue text) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE actors(name) AS (
        SELECT '' UNION ALL
        SELECT (SELECT actor_name FROM fanout.queue
                WHERE queue_name = p_queue AND actor_name > name AND state = 'queued' AND due_at IS NULL
                ORDER BY actor_name LIMIT 1)
        FROM actors WHERE name IS NOT NULL
    )
    SELECT name FROM actors WHERE name <> ''
$$;

-- Whether a claim could find anything on a queue. This look costs a tenth of trying.
CREATE OR REPLACE FUNCTION fanout.has_messages(p_queue text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM fanout.queue WHERE queue_name = p_queue AND state = 'queued' AND due_at IS NULL)
        OR EXISTS (SELECT FROM fanout.queue WHERE queue_name = p_queue AND due_at IS NOT NULL)
        OR EXISTS (SELECT FROM fanout.queue WHERE deaths >= 2);
END $$;

-- The tasks that have been paused or cancelled, or whose ancestor has, and that may still have messages on a queue.
CREATE OR REPLACE FUNCTION fanout.halted_tasks(p_queue text) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT unnest(CASE WHEN maps THEN id || ARRAY(SELECT s.id FROM fanout.unfinished_below(t) s) ELSE ARRAY[id] END)
        FROM fanout.task t WHERE clearing AND (queue = p_queue OR maps));
END $$;

-- How many more of a queue's messages a process may hold, for the sake of those that died in a crowd. Each key is the
-- priority at and below which its bound holds, since those that wait do not slow the work that goes before them.
CREATE OR REPLACE FUNCTION fanout.crowd_rooms(
    p_process bigint, p_queue text, p_actors text[], p_halted bigint[], p_only_task bigint, p_avoid jsonb
) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    held bigint := (SELECT count(*) FROM fanout.queue WHERE queue_name = p_queue AND owner = p_process);
BEGIN
    RETURN (
        SELECT jsonb_object_agg(level, crowd - held) FROM (
            SELECT CASE WHEN owner IS NULL AND p_only_task IS NULL THEN priority ELSE 2147483647 END AS level, min(crowd) AS crowd
            FROM fanout.queue
            WHERE queue_name = p_queue AND crowd IS NOT NULL
                AND (owner = p_process OR (state = 'queued' AND due_at IS NULL AND ltrim(actor_name, CASE WHEN p_only_task IS NULL THEN '' ELSE '~' END) = ANY (p_actors)
                    AND (p_only_task IS NULL OR task_id IN (SELECT id FROM fanout.tasks_of(p_only_task)))
                    AND (task_id = ANY (p_halted)) IS NOT TRUE AND (p_avoid -> p_queue ? group_name) IS NOT TRUE))
            GROUP BY 1) s);
END $$;

-- The most that a claim may take under those bounds. The work that goes before each is counted up to p_wanted.
-- With groups or budgets some of that may be passed over, so fanout.next_in_turn looks at the bounds again.
CREATE OR REPLACE FUNCTION fanout.room_in_crowd(p_rooms jsonb, p_queue text, p_actors text[], p_halted bigint[], p_wanted integer)
RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT min(greatest(r.value::bigint, (
            SELECT count(*) FROM unnest(p_actors) a(name), LATERAL (
                SELECT FROM fanout.queue
                WHERE queue_name = p_queue AND actor_name = a.name AND priority > r.key::integer AND state = 'queued' AND due_at IS NULL
                    AND (task_id = ANY (p_halted)) IS NOT TRUE
                LIMIT p_wanted) before)))
        FROM jsonb_each(p_rooms) r);
END $$;

-- Claim from one queue: managers and on_finish first, outside the cap, and then what the cap leaves room for.
--   p_threads  the process's free threads
--   p_spare    if above 0, the queue's items are quick: claim up to this many of them, whatever threads are free
--   p_freed    how many places under the cap the process has just given up
--   p_room     the most items to claim otherwise, or null
--   p_own      the queue has `per_process`, so its items need none of the threads
--   p_avoid    by queue, an object whose keys are the groups to leave alone
-- `lease_left` is null if the process must attach again, and `more` says that it was given all it had room for.
-- `capped` says that the queue has a cap, so that a place which comes free must be offered again.
-- `drained` says that it took messages and the cap had room for more, so that they may have been the last.
-- `again` says that another claim may get more at once.
CREATE OR REPLACE FUNCTION fanout.claim(
    p_worker bigint, p_process bigint, p_epoch bigint, p_queue text, p_control text[], p_work text[],
    p_threads integer, p_spare integer, p_freed integer, p_room integer, p_own boolean, p_avoid jsonb,
    OUT ids uuid[], OUT threads_left integer, OUT more boolean, OUT due_in float8, OUT isolating boolean, OUT capped boolean,
    OUT drained boolean, OUT lease_left float8, OUT again boolean
)
-- Fanout holds these locks for milliseconds. If something else keeps one, waiting backends must not pile up.
LANGUAGE plpgsql SET lock_timeout = '3s' AS $$
DECLARE
    claiming boolean := p_threads > 0 OR (p_own AND p_room > 0);
    threads integer;
    only_task bigint;
    suspects boolean;
    next_due timestamptz;
    halted bigint[];
    ready text[];
    work text[];
    cap float8;
    per_group integer;
    grouped boolean;
    crowded boolean;
    budgeted boolean;
    budget_rooms jsonb;
    crowd_rooms jsonb;
    chosen tid[];
    batches jsonb;
    at_once integer;
    wanted integer := 0;
    room float8 := 'infinity';
    got integer := 0;
    cut boolean := false;
    busy integer;
    mine integer;
    part record;
BEGIN
    threads_left := p_threads;
    more := true;
    PERFORM fanout.lock_worker(p_worker);
    SELECT date_part('epoch', w.expires_at - clock_timestamp()), w.threads, w.batches, w.task_id,
        EXISTS (SELECT FROM fanout.queue WHERE deaths >= 2)
    INTO lease_left, threads, batches, only_task, suspects
    FROM fanout.worker w WHERE w.id = p_worker AND (SELECT epoch FROM fanout.process WHERE id = p_process) = p_epoch;
    IF lease_left IS NULL OR lease_left <= 0 THEN
        RETURN;
    END IF;

    ids := '{}';
    isolating := false;
    IF claiming AND suspects THEN
        part := fanout.isolate(p_worker, p_process);
        isolating := part.isolating;
        ids := part.ids;
    END IF;

    claiming := claiming AND NOT isolating;
    IF claiming THEN
        PERFORM fanout.lock_queue(p_queue);
    END IF;
    -- Everything that decides the claim is read from here on: a snapshot predates the lock that it waits for.
    SELECT a.concurrency, a.per_group,
        (SELECT min(due_at) FROM fanout.queue WHERE queue_name = p_queue AND due_at IS NOT NULL),
        CASE WHEN EXISTS (SELECT FROM fanout.task WHERE clearing) THEN fanout.halted_tasks(p_queue) ELSE '{}' END,
        ARRAY(SELECT name FROM fanout.ready_actors(p_queue) name),
        a.per_group IS NOT NULL OR EXISTS (
            SELECT FROM fanout.task WHERE queue = p_queue AND (group_name IS NOT NULL OR root_id IS NOT NULL) AND closed_at IS NULL),
        EXISTS (SELECT FROM fanout.queue WHERE queue_name = p_queue AND crowd IS NOT NULL),
        EXISTS (SELECT FROM fanout.task WHERE queue = p_queue AND budget IS NOT NULL AND closed_at IS NULL)
    INTO cap, per_group, next_due, halted, ready, grouped, crowded, budgeted
    FROM (SELECT) one LEFT JOIN fanout.allowance a ON a.kind = 'queue' AND a.name = p_queue;

    IF claiming THEN
        IF next_due <= clock_timestamp() THEN
            next_due := fanout.promote_due(p_queue);
            ready := ARRAY(SELECT name FROM fanout.ready_actors(p_queue) name);
        END IF;
        IF only_task IS NOT NULL THEN
            ready := ARRAY(SELECT DISTINCT ltrim(name, '~') FROM unnest(ready) name);
        END IF;
        due_in := date_part('epoch', next_due - clock_timestamp());
        IF ready && p_control AND p_threads > 0 THEN
            part := fanout.take(p_process, p_queue,
                CASE WHEN only_task IS NULL THEN ARRAY(SELECT name FROM unnest(ready) name WHERE name = ANY (p_control)) END,
                p_threads, p_threads, halted,
                CASE WHEN only_task IS NOT NULL THEN fanout.next_of_task(only_task, p_queue, true, p_control, p_threads, halted, NULL, NULL) END);
            ids := part.ids;
            isolating := part.reserving;
        END IF;
        threads_left := p_threads - cardinality(ids);
        wanted := CASE WHEN isolating THEN 0 WHEN p_own THEN p_room WHEN p_spare > 0 THEN p_spare ELSE least(threads_left, p_room) END;
    END IF;

    capped := cap < 'infinity' OR per_group IS NOT NULL OR crowded OR budgeted;
    IF wanted > 0 AND ready && p_work THEN
        work := CASE WHEN ready <@ p_work THEN ready ELSE ARRAY(SELECT name FROM unnest(ready) name WHERE name = ANY (p_work)) END;
        IF cap < 'infinity' THEN
            SELECT count(*), count(*) FILTER (WHERE owner = p_process) INTO busy, mine
            FROM fanout.queue WHERE queue_name = p_queue AND owner IS NOT NULL AND (position < 0) IS NOT TRUE AND leader IS NULL;
            room := cap - busy;
            IF p_spare > 0 AND least(room, wanted) > threads - mine THEN
                -- A prefetched claim fills a place too, so it must not take one that another process could run in.
                room := least(room, greatest(threads, floor(
                    cap / (SELECT sum(processes) FROM fanout.worker WHERE p_queue = ANY (queues) OR id = p_worker))) - mine);
            END IF;
        END IF;
        IF crowded THEN
            crowd_rooms := fanout.crowd_rooms(p_process, p_queue, work, halted, only_task, p_avoid);
            room := least(room, fanout.room_in_crowd(crowd_rooms, p_queue, work, halted, wanted));
        END IF;
    END IF;
    IF least(wanted, room) >= 1 AND work IS NOT NULL THEN
        -- A second message would be one that belongs in the first's batch.
        batches := CASE WHEN batches ?| work THEN batches END;
        at_once := CASE WHEN batches IS NOT NULL THEN 1 ELSE least(wanted, room) END;
        IF budgeted THEN
            budget_rooms := fanout.budget_rooms(p_queue);
            halted := halted || ARRAY(SELECT key::bigint FROM jsonb_each(budget_rooms) WHERE value::numeric <= 0);
        END IF;
        IF only_task IS NOT NULL THEN
            chosen := fanout.next_of_task(only_task, p_queue, false, work, at_once, halted, per_group, p_avoid);
            work := NULL;
        ELSIF grouped OR budgeted THEN
            chosen := fanout.next_in_turn(p_queue, work, at_once, halted, per_group, p_avoid, crowd_rooms);
        END IF;
        IF budgeted THEN
            chosen := fanout.within_budgets(chosen, budget_rooms);
        END IF;
        part := fanout.take(p_process, p_queue, work, at_once, CASE WHEN p_own THEN p_room ELSE p_threads END,
            halted, chosen);
        ids := ids || part.ids;
        isolating := part.reserving;
        cut := part.cut;
        got := cardinality(part.ids);
        IF batches IS NOT NULL THEN
            ids := ids || (
                SELECT fanout.take_followers(m, least((batches -> m.actor_name)::numeric, (budget_rooms -> m.task_id::text)::numeric)::integer)
                FROM fanout.queue m WHERE message_id = part.ids[1] AND batches ? m.actor_name);
        END IF;
        threads_left := threads_left - CASE WHEN p_spare > 0 OR p_own THEN 0 ELSE got END;
    END IF;
    again := got > 0 AND got < room AND NOT cut AND CASE WHEN got < wanted THEN chosen IS NOT NULL OR got = at_once ELSE p_own END;
    -- With no thread free, a manager may be waiting.
    more := got = wanted OR (threads_left = 0 AND (NOT p_own OR ready && p_control)) OR cut OR again;
    drained := got > 0 AND got < room;
    IF isolating AND cardinality(ids) = 0 THEN
        ids := (fanout.isolate(p_worker, p_process)).ids;
    END IF;

    IF got < p_freed AND capped AND cardinality(ready) > 0 THEN
        PERFORM pg_notify('fanout_work', p_queue);
    END IF;
END $$;
