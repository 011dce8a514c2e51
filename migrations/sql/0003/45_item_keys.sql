-- For fanout.position_of. A key that is its item's position needs no entry, so items that were given no keys pay nothing.
-- One number holds the task and the key's hash, which makes entries small and keeps each task's together.
CREATE INDEX item_key ON fanout.item (((task_id << 32) | (hashtext(key) & 4294967295))) WHERE key <> position::text;
