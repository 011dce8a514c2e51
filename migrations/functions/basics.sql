-- The id of a task's message is made of the task and the position. So the primary key allows one child for an item,
-- and a task's messages are one range of it.
CREATE OR REPLACE FUNCTION fanout.message_id(task_id bigint, item_position integer) RETURNS uuid
LANGUAGE sql IMMUTABLE AS $$
    SELECT encode(int8send(task_id) || int8send(item_position::bigint), 'hex')::uuid
$$;

CREATE OR REPLACE FUNCTION fanout.has_message(p_task bigint, p_position integer) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM fanout.queue WHERE message_id = fanout.message_id(p_task, p_position));
END $$;

CREATE OR REPLACE FUNCTION fanout.seconds(amount float8) RETURNS interval
LANGUAGE sql IMMUTABLE AS $$ SELECT make_interval(secs => amount) $$;

CREATE OR REPLACE FUNCTION fanout.items_in_words(number bigint) RETURNS text
LANGUAGE sql STABLE AS $$ SELECT to_char(number, 'FM999,999,999') || CASE number WHEN 1 THEN ' item' ELSE ' items' END $$;

-- Enqueue ordinary Dramatiq messages. An id that is already stored is left as it is, so a repeat does nothing.
CREATE OR REPLACE FUNCTION fanout.enqueue(
    p_ids uuid[], p_queues text[], p_actors text[], p_priorities integer[], p_messages json[], p_delay float8
) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO fanout.queue (message_id, queue_name, actor_name, priority, message, due_at, rank)
    SELECT m.id, m.queue, m.actor, m.priority, m.message, clock_timestamp() + fanout.seconds(nullif(p_delay, 0)),
        m.n + greatest(fanout.queue_clock(m.queue, m.priority), (
            SELECT q.rank FROM fanout.queue q
            WHERE q.queue_name = m.queue AND q.actor_name = m.actor AND q.priority = m.priority AND q.group_name = ''
                AND q.state = 'queued' AND q.due_at IS NULL
            ORDER BY q.rank DESC LIMIT 1))
    FROM unnest(p_ids, p_queues, p_actors, p_priorities, p_messages) WITH ORDINALITY m(id, queue, actor, priority, message, n)
    ON CONFLICT (message_id) DO NOTHING;
    PERFORM pg_notify('fanout_work', name) FROM (SELECT DISTINCT unnest(p_queues)) q(name);
END $$;

-- The actor that a task's message waits for. No worker has one that starts with ~, so only the task's own script takes
-- such a message, and other claims never read it. It loses the mark while it is claimed.
CREATE OR REPLACE FUNCTION fanout.awaited_actor(t fanout.task, p_actor text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT CASE WHEN t.script_only THEN '~' || p_actor ELSE p_actor END $$;

-- Enqueue the task's manager (-1), its on_finish (-2), its on_item (-3), its on_pause (-5) or its collector (-6),
-- unless that message exists.
CREATE OR REPLACE FUNCTION fanout.enqueue_control(t fanout.task, p_position integer) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO fanout.queue (message_id, queue_name, actor_name, task_id, position, priority, rank, message)
    VALUES (fanout.message_id(t.id, p_position), t.queue,
        fanout.awaited_actor(t, t.job || CASE p_position WHEN -2 THEN '.on_finish' WHEN -3 THEN '.on_item' WHEN -5 THEN '.on_pause'
            WHEN -6 THEN '.collector' ELSE CASE WHEN t.relisting THEN '.relister' ELSE '.manager' END END),
        t.id, p_position, t.priority, t.id, CASE WHEN p_position = -5 THEN to_json(t.pauses) END)
    ON CONFLICT (message_id) DO NOTHING;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM pg_notify('fanout_work', t.queue);
    RETURN true;
END $$;
