-- The fields that a succeeded item's result has warnings about, so that counting them reads no result.
-- It is empty, and not null, for an item that an earlier revision stored.
ALTER TABLE fanout.item ADD warned text[] DEFAULT '{}';
ALTER TABLE fanout.item ALTER warned DROP DEFAULT;

-- By job and param, why this worker cannot serve a task that sets it.
ALTER TABLE fanout.worker ADD unavailable jsonb;
