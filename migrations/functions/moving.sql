-- A deploy that moves a job to another queue takes the job's tasks along.

-- Where a task of this job belongs: on its queue while any worker declares the job there, or none declares it at all.
CREATE OR REPLACE FUNCTION fanout.queue_for(p_job text, p_queue text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((
        SELECT job_queues ->> p_job FROM fanout.worker WHERE job_queues ->> p_job IS NOT NULL
        ORDER BY job_queues ->> p_job = p_queue DESC, started_at DESC LIMIT 1), p_queue);
END $$;

CREATE OR REPLACE FUNCTION fanout.misplaced_tasks() RETURNS SETOF bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT unnest(ids[1:100]) FROM (
        SELECT job, queue, array_agg(id) AS ids FROM fanout.task WHERE closed_at IS NULL OR finishing GROUP BY job, queue OFFSET 0) t
    WHERE fanout.queue_for(job, queue) <> queue;
END $$;

-- Move one batch of a task's messages, from position p_from on. Returns where the next starts, or null once the task has
-- moved. The last batch goes over all the messages, since some may have been added behind the earlier ones.
CREATE OR REPLACE FUNCTION fanout.move_task(p_task bigint, p_from integer) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    target text;
    shift bigint;
    last boolean;
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_task FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    target := fanout.queue_for(t.job, t.queue);
    last := p_from + 5000 >= t.total;
    shift := CASE WHEN t.group_name IS NULL
        THEN fanout.queue_clock(target, t.priority) - fanout.queue_clock(t.queue, t.priority) ELSE 0 END;
    UPDATE fanout.queue SET queue_name = target, rank = rank + shift
    WHERE message_id >= fanout.message_id(t.id, CASE WHEN last THEN 0 ELSE p_from END)
        AND message_id <= fanout.message_id(t.id, CASE WHEN last THEN -1 ELSE p_from + 4999 END) AND queue_name <> target;
    PERFORM pg_notify('fanout_work', target);
    IF NOT last THEN
        RETURN p_from + 5000;
    END IF;
    UPDATE fanout.task SET queue = target, last_rank = last_rank + shift, progress_at = clock_timestamp() WHERE id = t.id;
    RETURN NULL;
END $$;
