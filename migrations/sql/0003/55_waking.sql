-- From `wake_at` on, the schedule's next tick is demand on its job's queue, so that a pool at zero starts a worker.
-- `announced_by` is the app in which a sweep last found it, so that a later sweep of that app can tell that it was removed.
ALTER TABLE fanout.schedule ADD queue text, ADD wake_at timestamptz, ADD announced_by text;
UPDATE fanout.schedule s SET queue = j.queue, wake_at = s.next_at FROM fanout.job j WHERE j.name = s.job;
