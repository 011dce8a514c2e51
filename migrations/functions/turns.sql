-- How groups take turns on a queue. Messages with no group take turns by rank alone, and each rank is one round.
-- In each round every group has one turn, in the order of their names, which goes to its message of the lowest rank.

-- A task with no group is a group of its own, which its subtasks share. No user's group starts with a space.
CREATE OR REPLACE FUNCTION fanout.group_or_own(t fanout.task) RETURNS text
LANGUAGE sql STABLE AS $$ SELECT coalesce(t.group_name, ' task ' || coalesce(t.root_id, t.id)) $$;

-- The group that a task's children carry. A root's own group only needs its name if groups are capped.
CREATE OR REPLACE FUNCTION fanout.group_of(t fanout.task) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT coalesce(t.group_name, ' task ' || t.root_id,
        (SELECT ' task ' || t.id FROM fanout.allowance WHERE kind = 'queue' AND name = t.queue AND per_group IS NOT NULL), '')
$$;

CREATE OR REPLACE FUNCTION fanout.queue_clock(p_queue text, p_priority integer) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT rank FROM fanout.clock WHERE queue = p_queue AND priority = p_priority), 0);
END $$;

-- The rank after which a task's children join the turns: the queue's clock or, in a group, the front of that group.
CREATE OR REPLACE FUNCTION fanout.joining_rank(p_job text, p_queue text, p_priority integer, p_group text) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF p_group IS NULL THEN
        RETURN fanout.queue_clock(p_queue, p_priority);
    END IF;
    RETURN coalesce((
        SELECT min(front.rank) - 1
        FROM (SELECT name FROM fanout.job WHERE queue = p_queue UNION SELECT p_job) j, LATERAL (
            SELECT rank FROM fanout.queue
            WHERE queue_name = p_queue AND actor_name = j.name || '.child' AND priority = p_priority AND group_name = p_group
                AND state = 'queued' AND due_at IS NULL
            ORDER BY rank LIMIT 1) front), fanout.queue_clock(p_queue, p_priority));
END $$;

-- The rank after which a task's next children go.
CREATE OR REPLACE FUNCTION fanout.next_rank(t fanout.task) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN greatest(t.last_rank, CASE WHEN t.parent_id IS NULL THEN fanout.joining_rank(t.job, t.queue, t.priority, t.group_name)
        ELSE (SELECT fanout.subtask_rank(parent, t.job, t.queue, t.id) FROM fanout.task parent WHERE id = t.parent_id) END);
END $$;

-- The next p_count groups after p_last that have a ready message and room for it, with that room. '' marks the place at
-- which a round ends. Each step skips to the next name in an index, so the number of groups does not matter.
CREATE OR REPLACE FUNCTION fanout.next_groups(
    p_queue text, p_actors text[], p_priority integer, p_halted bigint[], p_last text, p_count integer,
    p_per_group integer, p_avoid jsonb, OUT names text[], OUT rooms integer[]
)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    name text := p_last;
    wrapped boolean := false;
    room integer;
    running jsonb := (
        SELECT jsonb_object_agg(group_name, number) FROM (
            SELECT group_name, count(*) AS number FROM fanout.queue
            WHERE queue_name = p_queue AND owner IS NOT NULL AND leader IS NULL AND p_per_group IS NOT NULL GROUP BY 1) r);
BEGIN
    names := '{}';
    WHILE cardinality(names) < p_count + wrapped::integer LOOP
        SELECT min(next.group_name) INTO name FROM unnest(p_actors) a(actor), LATERAL (
            SELECT group_name FROM fanout.queue
            WHERE queue_name = p_queue AND actor_name = a.actor AND priority = p_priority AND group_name > name
                AND state = 'queued' AND due_at IS NULL AND task_id <> ALL (p_halted)
            ORDER BY group_name LIMIT 1) next;
        EXIT WHEN wrapped AND (name <= p_last) IS NOT TRUE;
        IF name IS NULL THEN
            name := '';
            wrapped := true;
        END IF;
        room := least(p_count, CASE WHEN name <> '' THEN p_per_group - coalesce((running -> name)::integer, 0) END);
        IF room > 0 AND NOT p_avoid ? name THEN
            names := names || name;
            rooms := rooms || room;
        END IF;
    END LOOP;
    IF NOT wrapped THEN
        names := names || ''::text;
        rooms := rooms || p_count;
    END IF;
END $$;

-- The addresses of up to p_count ready messages, by priority and then in the order of their turns, which it moves on.
-- Control messages take no turn. With groups it may give fewer than it could, and says so with `again`.
-- The caller holds the queue's lock.
CREATE OR REPLACE FUNCTION fanout.next_in_turn(
    p_queue text, p_actors text[], p_control boolean, p_count integer, p_halted bigint[], p_per_group integer, p_avoid jsonb,
    OUT addresses tid[], OUT again boolean
)
LANGUAGE plpgsql AS $$
DECLARE
    below bigint := 2147483648;
    level record;
    names text[];
    rooms integer[];
    rounds integer;
    found_here tid[];
BEGIN
    addresses := '{}';
    again := false;
    WHILE p_count > 0 AND NOT again LOOP
        SELECT top.priority, coalesce(c.rank, 0) AS rank, coalesce(c.group_name, '') AS last_group, EXISTS (
            SELECT FROM unnest(p_actors) actor, LATERAL (
                SELECT FROM fanout.queue
                WHERE queue_name = p_queue AND actor_name = actor AND priority = top.priority AND group_name > ''
                    AND state = 'queued' AND due_at IS NULL LIMIT 1) one) AS has_groups
        INTO level FROM (
            SELECT max((
                SELECT priority FROM fanout.queue
                WHERE queue_name = p_queue AND actor_name = actor AND priority < below AND state = 'queued' AND due_at IS NULL
                ORDER BY priority DESC LIMIT 1)) AS priority
            FROM unnest(p_actors) actor) top
            LEFT JOIN fanout.clock c ON c.queue = p_queue AND c.priority = top.priority;
        EXIT WHEN level.priority IS NULL;
        below := level.priority;
        names := '{""}';
        rooms := ARRAY[p_count];
        IF level.has_groups THEN
            SELECT * INTO names, rooms FROM fanout.next_groups(
                p_queue, p_actors, level.priority, p_halted, level.last_group, p_count, p_per_group, coalesce(p_avoid -> p_queue, '{}'));
        END IF;
        rounds := ceil(p_count::numeric / greatest(cardinality(names) - 1, 1));

        WITH turns AS (
            SELECT m.address, m.rank, n.name, m.round FROM unnest(names, rooms) WITH ORDINALITY n(name, room, place), LATERAL (
                -- What is left of the ranks that the clock has reached belongs to the round under way, which is round 0.
                SELECT address, rank, CASE WHEN n.name <> '' THEN row_number() OVER by_rank
                    ELSE dense_rank() OVER by_rank - (first_value(rank) OVER by_rank <= level.rank)::integer END AS round
                FROM unnest(p_actors) a(actor), LATERAL (
                    SELECT ctid AS address, rank FROM fanout.queue
                    WHERE queue_name = p_queue AND actor_name = a.actor AND priority = level.priority AND group_name = n.name
                        AND state = 'queued' AND due_at IS NULL AND (task_id = ANY (p_halted)) IS NOT TRUE
                    ORDER BY rank LIMIT CASE WHEN n.name = '' THEN p_count ELSE least(n.room, rounds) END) front
                WINDOW by_rank AS (ORDER BY greatest(rank, CASE WHEN n.name = '' THEN level.rank END))) m
            WHERE m.round <= least(n.room, rounds)
            ORDER BY m.round, n.place, m.rank LIMIT p_count
        ), ticked AS (
            INSERT INTO fanout.clock AS c
            SELECT p_queue, level.priority, greatest(level.rank, max(rank) FILTER (WHERE name = '')), clock_timestamp(),
                coalesce((array_agg(name) FILTER (WHERE round > 0))[count(*) FILTER (WHERE round > 0)], level.last_group)
            FROM turns HAVING count(*) > 0 AND NOT p_control
            ON CONFLICT (queue, priority) DO UPDATE SET rank = excluded.rank, moved_at = excluded.moved_at, group_name = excluded.group_name
        )
        SELECT ARRAY(SELECT address FROM turns) INTO found_here;
        addresses := addresses || found_here;
        p_count := p_count - cardinality(found_here);
        again := level.has_groups AND cardinality(found_here) > 0;
    END LOOP;
END $$;
