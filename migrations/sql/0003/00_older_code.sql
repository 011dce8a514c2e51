-- Versions 0.1.0 and 0.2.0 read this table to learn that the schema is too new for them, so it stays, with no rows.
DELETE FROM fanout.compatibility;

DROP TABLE fanout.slot;
DELETE FROM fanout.limit_line WHERE line = 0;
ALTER TABLE fanout.worker ALTER version DROP DEFAULT, ALTER revision DROP DEFAULT;
