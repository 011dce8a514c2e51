ALTER TABLE fanout.task
    -- For each name, the most that one finished item has spent.
    ADD dearest jsonb,
    -- See fanout.count_unmeasured.
    ADD unmeasured integer NOT NULL DEFAULT 0;

UPDATE fanout.task t SET dearest = (
    SELECT jsonb_object_agg(name, amount) FROM (
        SELECT name, max(amount) AS amount FROM (
            SELECT name, sum(amount) AS amount FROM fanout.spending WHERE task_id = t.id AND counted GROUP BY name, position) items
        GROUP BY name) names)
WHERE finished_spent IS NOT NULL;
ALTER TABLE fanout.task DROP finished_payers, DROP budget_checked;

-- Of a paced task's child: how many of the task's items were dispatched before it.
ALTER TABLE fanout.queue ADD began_after bigint;

-- `crowd` takes the place of the count of deaths: see functions/suspects.sql.
UPDATE fanout.queue SET crowd = CASE deaths WHEN 0 THEN NULL WHEN 1 THEN greatest(coalesce(crowd, 32), 2) WHEN 2 THEN 1 ELSE 0 END
WHERE deaths > 0 OR crowd IS NOT NULL;
ALTER TABLE fanout.queue DROP deaths;

-- A budget used to hold back messages that were on the queue. Managers now dispatch these tasks anew, as far as it allows.
WITH paced AS (
    UPDATE fanout.task t SET next_position = 0, last_rank = 0
    WHERE state = 'processing' AND (SELECT budget FROM fanout.task root WHERE root.id = coalesce(t.root_id, t.id)) IS NOT NULL
    RETURNING *
), recalled AS (
    DELETE FROM fanout.queue WHERE task_id IN (SELECT id FROM paced) AND position >= 0 AND owner IS NULL AND crowd IS NULL
)
INSERT INTO fanout.queue (message_id, queue_name, actor_name, task_id, position, priority, rank)
SELECT encode(int8send(id) || int8send(-1::bigint), 'hex')::uuid, queue, job || CASE WHEN relisting THEN '.relister' ELSE '.manager' END,
    id, -1, priority, id
FROM paced ON CONFLICT DO NOTHING;
