-- Submitting a task, counting its outcomes and closing it.
-- Unless it says otherwise, each function expects its caller to hold the task's row.

CREATE OR REPLACE FUNCTION fanout.insert_items(p_task bigint, p_start integer, p_keys text[], p_data json[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO fanout.item (task_id, position, key, data, data_bytes)
    SELECT p_task, p_start + i.n - 1, i.key, i.data, octet_length(i.data::text)
    FROM (SELECT unnest(p_keys), unnest(p_data), generate_series(1, cardinality(p_keys))) i(key, data, n);
END $$;

-- Store a task, its first items and its manager's message. A null total asks the manager to list.
-- A manager would double the cost of a small task that has its items, so one that a worker can run is dispatched here.
-- If the job and key are taken in its group, store nothing and return the first task with its params.
-- p_options may have `group`, `budget`, `sample`, `economy`, `refresh`, `scheduled`, `script_only`, `trace`, `has_on_item` and
-- `has_on_pause`. For a subtask it has `parent` and `position`, from which that gets its priority and its group.
CREATE OR REPLACE FUNCTION fanout.submit_task(
    p_job text, p_queue text, p_key text, p_priority integer, p_params json, p_remote boolean,
    p_max_failed integer, p_max_failed_percent numeric, p_has_finish boolean, p_total integer, p_keys text[], p_data json[],
    p_options jsonb, OUT task_id bigint, OUT first_params text
)
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    moment timestamptz := clock_timestamp();
    -- Null unless it is dispatched here.
    after_rank bigint;
    parent fanout.task;
    parent_position integer := p_options ->> 'position';
    for_script boolean := p_options ->> 'script_only' IS NOT NULL;
    sources bigint[];
    amounts jsonb := CASE WHEN p_options ->> 'budget' IS NOT NULL THEN fanout.add_amounts(NULL, p_options -> 'budget') END;
BEGIN
    IF parent_position IS NOT NULL THEN
        SELECT * INTO parent FROM fanout.task WHERE id = (p_options ->> 'parent')::bigint;
        for_script := for_script AND parent.script_only;
    END IF;
    IF for_script OR parent.id IS NOT NULL OR p_options ->> 'rerun_of' IS NOT NULL THEN
        sources := fanout.sources_of(p_job, p_options);
    END IF;
    IF sources IS NULL AND p_total BETWEEN 1 AND 100 AND p_total = cardinality(p_keys) AND amounts IS NULL
        AND (parent.id IS NULL OR coalesce(parent.budget, (fanout.root_of(parent)).budget) IS NULL)
    THEN
        SELECT CASE WHEN parent.id IS NULL THEN fanout.joining_rank(p_job, p_queue, p_priority, p_options ->> 'group')
            ELSE fanout.subtask_rank(parent, p_job, p_queue, 9223372036854775807) END
        INTO after_rank FROM fanout.worker
        WHERE p_queue = ANY (queues) AND actors ? (p_job || '.child') AND expires_at > moment LIMIT 1;
    END IF;
    INSERT INTO fanout.task (job, queue, key, priority, params, remote, max_failed, max_failed_percent, has_finish, group_name,
        parent_id, root_id, ancestors, ancestor_positions, refresh, trace, scheduled, lists, script_only, by_run, inherits, inherits_all, has_on_pause, submitted_budget,
        budget, economy, full_price_at,
        sample, first_sample, has_on_item, created_at, frozen, listed, total, state, started_at, next_position, last_rank, last_event)
    VALUES (p_job, p_queue, p_key, coalesce(parent.priority, p_priority), p_params, p_remote, p_max_failed, p_max_failed_percent,
        p_has_finish, coalesce(parent.group_name, p_options ->> 'group'), parent.id, coalesce(parent.root_id, parent.id),
        CASE WHEN parent.id IS NOT NULL THEN parent.ancestors || parent.id END,
        CASE WHEN parent.id IS NOT NULL THEN parent.ancestor_positions || parent_position END,
        CASE WHEN parent.id IS NOT NULL THEN
            parent.refresh || (SELECT refresh FROM fanout.item WHERE item.task_id = parent.id AND position = parent_position)
            WHEN p_options ->> 'refresh' IS NOT NULL THEN ARRAY(SELECT jsonb_array_elements_text(p_options -> 'refresh')) END,
        p_options ->> 'trace', p_options ->> 'scheduled' IS NOT NULL, p_total IS NULL,
        for_script, for_script AND parent.id IS NULL, sources, coalesce(parent.inherits_all, p_options ->> 'rerun_of' IS NOT NULL),
        p_options ->> 'has_on_pause' IS NOT NULL, amounts, amounts,
        (p_options ->> 'economy')::float8, fanout.end_of_economy((p_options ->> 'economy')::float8),
        (p_options ->> 'sample')::integer, (p_options ->> 'sample')::integer,
        coalesce((p_options ->> 'has_on_item')::boolean, (SELECT has_on_item FROM fanout.job WHERE name = p_job), false),
        moment, p_total IS NOT NULL, coalesce(p_total, 0), coalesce(p_total, 0),
        CASE WHEN after_rank IS NULL THEN 'pending' ELSE 'processing' END, CASE WHEN after_rank IS NOT NULL THEN moment END,
        CASE WHEN after_rank IS NULL THEN 0 ELSE p_total END, coalesce(after_rank + p_total, 0), (after_rank IS NOT NULL)::integer)
    ON CONFLICT DO NOTHING
    RETURNING * INTO t;
    IF NOT FOUND THEN
        SELECT id, params INTO task_id, first_params FROM fanout.task WHERE job = p_job AND key = p_key
            AND (group_name IS NOT DISTINCT FROM p_options ->> 'group' OR (scheduled AND p_options ->> 'scheduled' IS NOT NULL));
        IF NOT FOUND THEN
            -- Retention has just freed the key.
            SELECT * INTO task_id, first_params FROM fanout.submit_task(p_job, p_queue, p_key, p_priority, p_params,
                p_remote, p_max_failed, p_max_failed_percent, p_has_finish, p_total, p_keys, p_data, p_options);
        END IF;
        RETURN;
    END IF;
    PERFORM fanout.insert_items(t.id, 0, p_keys, p_data);
    IF after_rank IS NULL THEN
        PERFORM fanout.enqueue_control(t, -1);
    ELSE
        -- Notifying commits take turns under a server-wide lock. If the job has messages waiting, workers are on their
        -- way, and they look once more a moment later. A caller's own transaction may commit long after that.
        PERFORM pg_notify('fanout_work', p_queue) WHERE statement_timestamp() > transaction_timestamp() OR NOT EXISTS (
            SELECT FROM fanout.queue
            WHERE queue_name = p_queue AND actor_name = p_job || '.child' AND state = 'queued' AND due_at IS NULL);
        PERFORM fanout.enqueue_children(t, 0, p_total, after_rank);
        -- Nobody can be listening for it yet.
        INSERT INTO fanout.event (task_id, number, kind, data) VALUES (t.id, t.last_event, 'state', fanout.progress_of(t));
    END IF;
    task_id := t.id;
END $$;

-- Count the task's last outcomes, and close it. It is completed only if nothing was left out: an item, or a listing.
CREATE OR REPLACE FUNCTION fanout.close_task(t fanout.task, p_succeeded integer, p_failed integer, p_cancelled integer) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    final text := CASE WHEN t.ending IS NOT NULL THEN t.ending WHEN t.relist_error IS NOT NULL THEN 'failed'
        WHEN t.cancelled > 0 THEN coalesce(t.stopped_as, 'cancelled') ELSE 'completed' END;
    collecting boolean := t.has_requests AND fanout.close_economy(t);
BEGIN
    UPDATE fanout.task SET
        succeeded = succeeded + p_succeeded, failed = failed + p_failed, cancelled = cancelled + p_cancelled,
        finished = finished + CASE WHEN ending IS NULL THEN p_succeeded + p_failed ELSE 0 END, paused_by = NULL,
        sample = CASE WHEN final <> 'completed' THEN sample END, sampled = sampled AND final <> 'completed',
        progress_at = clock_timestamp(), last_event = last_event + 1,
        state = final, stopped_as = coalesce(ending, stopped_as), stop_error = CASE WHEN ending IS NULL THEN stop_error ELSE error END,
        -- A subtask whose parent item has failed meanwhile is of no more use.
        clearing = CASE WHEN maps THEN EXISTS (SELECT FROM fanout.unfinished_below(t) s WHERE s.closed_at IS NULL) ELSE false END,
        ending = NULL, closed_at = clock_timestamp(),
        error = CASE WHEN ending IS NOT NULL THEN error WHEN final <> 'completed' THEN coalesce(relist_error, stop_error) END,
        finishing = has_finish OR has_on_item OR EXISTS (SELECT FROM fanout.job WHERE name = t.job AND job.has_finish) OR collecting
    WHERE id = t.id RETURNING * INTO t;
    DELETE FROM fanout.queue WHERE message_id = fanout.message_id(t.id, -1);
    IF t.finishing THEN
        -- What an earlier on_finish stored was made from other outcomes.
        PERFORM fanout.drop_steps(t.id, '{-2}') WHERE p_succeeded + p_failed + p_cancelled > 0;
        PERFORM fanout.enqueue_control(t, -2) WHERE NOT (t.has_on_item AND fanout.has_message(t.id, -3)) AND NOT collecting;
    ELSIF t.parent_id IS NOT NULL THEN
        PERFORM fanout.tell_parent(t);
    END IF;
    PERFORM fanout.announce_state(t);
END $$;

-- Count outcomes that this transaction has recorded. The last one closes the task.
CREATE OR REPLACE FUNCTION fanout.advance_task(p_task bigint, p_succeeded integer, p_failed integer, p_cancelled integer) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    too_many boolean;
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_task FOR NO KEY UPDATE;
    too_many := t.ending IS NULL
        AND (t.failed - t.failed_before + p_failed > t.max_failed
            OR (t.failed - t.failed_before + p_failed) * 100.0 > t.max_failed_percent * t.total) IS TRUE;
    IF t.closed_at IS NULL AND NOT too_many AND NOT t.relisting AND (t.frozen OR (t.ending IS NOT NULL AND NOT t.clearing))
        AND t.succeeded + t.failed + t.cancelled + p_succeeded + p_failed + p_cancelled = t.total
    THEN
        PERFORM fanout.close_task(t, p_succeeded, p_failed, p_cancelled);
        RETURN;
    END IF;

    UPDATE fanout.task SET
        succeeded = succeeded + p_succeeded, failed = failed + p_failed, cancelled = cancelled + p_cancelled,
        finished = finished + CASE WHEN ending IS NULL THEN p_succeeded + p_failed ELSE 0 END, progress_at = clock_timestamp()
    WHERE id = p_task RETURNING * INTO t;
    IF t.closed_at IS NOT NULL THEN
        RETURN;
    ELSIF too_many THEN
        PERFORM fanout.stop_task(t.id, 'failed', format('%s of %s items failed, which is more than max_failed=%s',
            t.failed, t.total, coalesce(t.max_failed::text, trim_scale(t.max_failed_percent) || '%')));
    ELSE
        -- Samples thin out with age, so that a long task does not fill its events with them.
        IF clock_timestamp() - t.sampled_at > greatest(interval '1 s', (clock_timestamp() - t.started_at) / 100) THEN
            UPDATE fanout.task SET sampled_at = clock_timestamp() WHERE id = t.id;
            PERFORM fanout.add_events(t.id, 'progress', ARRAY[fanout.progress_of(t)]);
        END IF;
        PERFORM fanout.announce_progress(t);
        IF t.sample IS NOT NULL OR fanout.is_paced(t) THEN
            PERFORM fanout.keep_pace(t);
        END IF;
    END IF;
END $$;
