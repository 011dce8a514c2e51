-- Workers that serve one task alone, as those of `task.run` do.

-- The tasks whose messages belong to a worker that was started for p_task. The deepest come first, so that parents end.
CREATE OR REPLACE FUNCTION fanout.tasks_of(p_task bigint) RETURNS SETOF fanout.task
LANGUAGE plpgsql STABLE AS $$
DECLARE
    t fanout.task;
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_task;
    RETURN QUERY SELECT * FROM fanout.unfinished_below(t) WHERE t.maps ORDER BY cardinality(ancestors) DESC, id;
    RETURN NEXT t;
END $$;

-- Whether a worker would take a task's messages, if it knew their actor.
CREATE OR REPLACE FUNCTION fanout.serves(w fanout.worker, t fanout.task) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN w.task_id IS NULL THEN t.queue = ANY (w.queues) AND NOT t.script_only ELSE w.task_id = ANY (t.ancestors || t.id) END
$$;

-- The addresses of up to p_count ready messages for a task's worker: its control messages, or else its children.
-- A task's messages are one range of ids, so other tasks' backlogs are never read. The caller holds the queue's lock.
CREATE OR REPLACE FUNCTION fanout.next_of_task(
    p_task bigint, p_queue text, p_actors text[], p_control boolean, p_count integer, p_halted bigint[], p_per_group integer, p_avoid jsonb
) RETURNS tid[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    t fanout.task;
    lowest uuid;
    highest uuid;
    room integer;
    addresses tid[] := '{}';
    found_here tid[];
BEGIN
    FOR t IN SELECT * FROM fanout.tasks_of(p_task) LOOP
        EXIT WHEN cardinality(addresses) >= p_count;
        CONTINUE WHEN t.queue <> p_queue OR t.id = ANY (p_halted)
            OR (NOT p_control AND p_avoid -> p_queue ? fanout.group_or_own(t));
        lowest := fanout.message_id(t.id, CASE WHEN p_control THEN -2147483647 ELSE 0 END);
        highest := fanout.message_id(t.id, CASE WHEN p_control THEN -1 ELSE 2147483647 END);
        room := p_count - cardinality(addresses);
        IF p_per_group IS NOT NULL AND NOT p_control THEN
            SELECT greatest(0, least(room, p_per_group - count(*))) INTO room
            FROM fanout.queue WHERE queue_name = p_queue AND owner IS NOT NULL AND leader IS NULL AND group_name = fanout.group_of(t);
        END IF;
        -- The conditions are wrapped so that no index but the primary key can serve them.
        found_here := ARRAY(
            SELECT ctid FROM fanout.queue
            WHERE message_id BETWEEN lowest AND highest
                AND (owner IS NULL AND due_at IS NULL AND ltrim(actor_name, '~') = ANY (p_actors) AND rank <= t.last_rank) IS TRUE
            ORDER BY message_id LIMIT room);
        IF cardinality(found_here) < room THEN
            -- Those that were sent to the back of their task.
            found_here := found_here || ARRAY(
                SELECT ctid FROM fanout.queue
                WHERE message_id BETWEEN lowest AND highest
                    AND (owner IS NULL AND due_at IS NULL AND ltrim(actor_name, '~') = ANY (p_actors) AND rank > t.last_rank) IS TRUE
                ORDER BY attempt, rank LIMIT room - cardinality(found_here));
        END IF;
        addresses := addresses || found_here;
    END LOOP;
    RETURN addresses;
END $$;

-- The places under a cap that workers leave to scripts: what those could use now, until they have half.
CREATE OR REPLACE FUNCTION fanout.kept_for_scripts(p_queue text, p_cap float8, p_halted bigint[], p_per_group integer) RETURNS float8
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT greatest(0, least(ceil(p_cap / 2) - sum(held), sum(cardinality(fanout.next_of_task(w.task_id, p_queue,
            ARRAY(SELECT jsonb_object_keys(w.actors)), false, (w.threads * w.processes - held)::integer, p_halted, p_per_group, NULL)))))
        FROM fanout.worker w, LATERAL (
            SELECT count(*) AS held FROM fanout.queue
            WHERE queue_name = p_queue AND leader IS NULL AND owner = ANY (ARRAY(SELECT id FROM fanout.process WHERE worker_id = w.id))) claims
        WHERE w.expires_at > clock_timestamp() AND NOT w.draining AND (SELECT script_only FROM fanout.task WHERE id = w.task_id));
END $$;

-- What of a worker's description may come into force. A task's worker leaves alone what a deployment has declared.
CREATE OR REPLACE FUNCTION fanout.admit_declarations(p_task bigint, p_info jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM fanout.lock_declarations();
    IF p_task IS NULL THEN
        INSERT INTO fanout.deployed_name
        SELECT d ->> 'kind', d ->> 'name' FROM jsonb_array_elements(p_info -> 'declarations') d
        UNION SELECT 'job', j ->> 'name' FROM jsonb_array_elements(p_info -> 'jobs') j
        ON CONFLICT DO NOTHING;
        RETURN p_info;
    END IF;
    RETURN p_info || jsonb_build_object(
        'declarations', ARRAY(
            SELECT d FROM jsonb_array_elements(p_info -> 'declarations') d
            WHERE NOT EXISTS (SELECT FROM fanout.deployed_name WHERE kind = d ->> 'kind' AND name = d ->> 'name')),
        'jobs', ARRAY(
            SELECT j FROM jsonb_array_elements(p_info -> 'jobs') j
            WHERE NOT EXISTS (SELECT FROM fanout.deployed_name WHERE kind = 'job' AND name = j ->> 'name')));
END $$;

-- Pause a task for a reason, as fanout.control_task does for none.
CREATE OR REPLACE FUNCTION fanout.pause_for(p_task bigint, p_reason text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_task FOR NO KEY UPDATE;
    PERFORM fanout.lock_queue(t.queue);
    PERFORM fanout.pause_task(t.id, p_reason, true);
END $$;

-- Undo a pause that was made for this reason, and no other. A subtask is resumed only with its root.
CREATE OR REPLACE FUNCTION fanout.resume_from(p_task bigint, p_reason text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM fanout.task WHERE id = p_task AND state = 'paused' AND error = p_reason AND parent_id IS NULL FOR NO KEY UPDATE;
    IF FOUND THEN
        PERFORM fanout.restart_task(p_task);
    END IF;
END $$;

-- Let the workers take a script's task, and its subtasks.
CREATE OR REPLACE FUNCTION fanout.give_to_workers(p_task bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    next_id bigint := p_task;
BEGIN
    WHILE next_id IS NOT NULL LOOP
        UPDATE fanout.task SET script_only = false, progress_at = clock_timestamp() WHERE id = next_id AND script_only RETURNING * INTO t;
        IF FOUND THEN
            UPDATE fanout.queue SET actor_name = ltrim(actor_name, '~')
            WHERE message_id BETWEEN fanout.message_id(t.id, 0) AND fanout.message_id(t.id, -1) AND actor_name LIKE '~%';
            PERFORM fanout.log_action(t, 'resume', 'the task was given to the workers');
            PERFORM pg_notify('fanout_work', t.queue);
        END IF;
        next_id := (SELECT min(id) FROM fanout.task WHERE root_id = p_task AND (closed_at IS NULL OR finishing) AND id > next_id);
    END LOOP;
END $$;

-- Whether a task is paused, with nothing that runs and no control work that is ready to.
CREATE OR REPLACE FUNCTION fanout.is_at_rest(p_task bigint) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM fanout.task WHERE id = p_task AND state = 'paused' AND NOT (maps AND clearing)) AND NOT EXISTS (
        SELECT FROM fanout.tasks_of(p_task) t
        WHERE t.id = ANY (ARRAY(SELECT task_id FROM fanout.queue WHERE owner IS NOT NULL)) OR EXISTS (
            SELECT FROM fanout.queue
            WHERE message_id BETWEEN fanout.message_id(t.id, -2147483647) AND fanout.message_id(t.id, -1) AND due_at IS NULL));
END $$;
