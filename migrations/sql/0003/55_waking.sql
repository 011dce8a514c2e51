-- From `wake_at` on, the schedule's next tick is demand on its job's queue, so that a pool at zero starts a worker.
ALTER TABLE fanout.schedule ADD queue text, ADD wake_at timestamptz;
UPDATE fanout.schedule s SET queue = j.queue, wake_at = s.next_at FROM fanout.job j WHERE j.name = s.job;
