-- A row now vouches only for the history that it names: see functions/failover.sql.
-- An older database may itself be a restored copy, so only a row that this very transaction wrote is kept.
DELETE FROM fanout.continuity WHERE written_by IS DISTINCT FROM pg_current_xact_id()::xid;
ALTER TABLE fanout.continuity ADD history text;
UPDATE fanout.continuity
SET history = coalesce(current_setting('fanout.history', true), extract(epoch FROM pg_postmaster_start_time())::text);
