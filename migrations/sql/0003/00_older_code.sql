-- Versions 0.1.0 and 0.2.0 read this table to learn that the schema is too new for them, so it stays, with no rows.
DELETE FROM fanout.compatibility;

DROP TABLE fanout.slot;
DELETE FROM fanout.limit_line WHERE line = 0;
ALTER TABLE fanout.worker ALTER version DROP DEFAULT, ALTER revision DROP DEFAULT;

-- A worker of version 0.1.0 looks at the schema only when it finds its row gone. A dead one's claims still need that row.
DELETE FROM fanout.worker w WHERE revision = '0001' AND NOT EXISTS (
    SELECT FROM fanout.queue q JOIN fanout.process p ON p.id = q.owner WHERE p.worker_id = w.id);
