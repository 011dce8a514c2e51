-- How groups take turns on a queue. Messages with no group take turns by rank alone, and each rank is one round.
-- In each round every group has one turn, in the order of their names, which goes to its message of the lowest rank.

-- The group of a task's children. A task with none is a group of its own, which only needs a name if groups are capped.
-- Subtasks share their root's. No user's group starts with a space.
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

-- The next p_count groups after p_last that have a ready message and room for it, with that room. '' marks the place at
-- which a round ends. Each step skips to the next name in an index, so the number of groups does not matter.
CREATE OR REPLACE FUNCTION fanout.next_groups(
    p_queue text, p_actors text[], p_priority integer, p_halted bigint[], p_last text, p_count integer,
    p_per_group integer, p_running jsonb, p_avoid jsonb, OUT names text[], OUT rooms integer[]
)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    name text := p_last;
    wrapped boolean := false;
    room integer;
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
        room := least(p_count, CASE WHEN name <> '' THEN p_per_group - coalesce((p_running -> name)::integer, 0) END);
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

-- The addresses of up to p_count ready messages in the order of their turns, from the highest priority that has any to
-- give. It may give fewer than it could. The caller holds the queue's lock.
CREATE OR REPLACE FUNCTION fanout.next_in_turn(
    p_queue text, p_actors text[], p_count integer, p_halted bigint[], p_per_group integer, p_avoid jsonb, p_crowd_rooms jsonb
) RETURNS tid[]
LANGUAGE plpgsql AS $$
DECLARE
    level bigint := 2147483648;
    running jsonb;
    c fanout.clock;
    g record;
    rounds integer;
    addresses tid[];
    last_group text;
BEGIN
    IF p_per_group IS NOT NULL THEN
        SELECT jsonb_object_agg(group_name, number) INTO running FROM (
            SELECT group_name, count(*) AS number FROM fanout.queue WHERE queue_name = p_queue AND owner IS NOT NULL AND leader IS NULL
            GROUP BY 1) r;
    END IF;
    WHILE addresses IS NULL LOOP
        SELECT max(top.priority) INTO level FROM unnest(p_actors) a(actor), LATERAL (
            SELECT priority FROM fanout.queue
            WHERE queue_name = p_queue AND actor_name = a.actor AND priority < level AND state = 'queued' AND due_at IS NULL
            ORDER BY priority DESC LIMIT 1) top;
        IF p_crowd_rooms IS NOT NULL THEN
            p_count := least(p_count, (SELECT min(value::integer) FROM jsonb_each(p_crowd_rooms) WHERE key::integer >= level));
        END IF;
        IF level IS NULL OR p_count < 1 THEN
            RETURN '{}';
        END IF;
        SELECT * INTO c FROM fanout.clock WHERE queue = p_queue AND priority = level;
        g := fanout.next_groups(p_queue, p_actors, level::integer, p_halted, coalesce(c.group_name, ''), p_count,
            p_per_group, running, coalesce(p_avoid -> p_queue, '{}'));
        rounds := ceil(p_count::numeric / greatest(cardinality(g.names) - 1, 1));

        SELECT array_agg(address), (array_agg(name) FILTER (WHERE round > 0))[count(*) FILTER (WHERE round > 0)]
        INTO addresses, last_group FROM (
            SELECT m.address, n.name, m.round FROM unnest(g.names, g.rooms) WITH ORDINALITY n(name, room, place), LATERAL (
                -- What is left of the ranks that the clock has reached belongs to the round under way, which is round 0.
                SELECT address, rank, CASE WHEN n.name <> '' THEN row_number() OVER (ORDER BY rank)
                    ELSE dense_rank() OVER (ORDER BY greatest(rank, c.rank)) - (min(rank) OVER () <= coalesce(c.rank, 0))::integer
                    END AS round
                FROM unnest(p_actors) a(actor), LATERAL (
                    SELECT ctid AS address, rank FROM fanout.queue
                    WHERE queue_name = p_queue AND actor_name = a.actor AND priority = level::integer AND group_name = n.name
                        AND state = 'queued' AND due_at IS NULL AND (task_id = ANY (p_halted)) IS NOT TRUE
                    ORDER BY rank LIMIT CASE WHEN n.name = '' THEN p_count ELSE least(n.room, rounds) END) front) m
            WHERE m.round <= least(n.room, rounds)
            ORDER BY m.round, n.place, m.rank LIMIT p_count) turns;
    END LOOP;
    IF last_group IS NOT NULL THEN
        INSERT INTO fanout.clock VALUES (p_queue, level, 0, clock_timestamp(), last_group)
        ON CONFLICT (queue, priority) DO UPDATE SET group_name = last_group;
    END IF;
    RETURN addresses;
END $$;
