"""Before a migration, the workers of the stored revision stop claiming and finish what they hold.

A trigger refuses every claim for as long as the migration's transaction holds one advisory lock. No cap or other stored
value changes, so a migration that is killed has nothing to put back: the lock goes with its connection, and work goes
on. All of this runs on the old schema, and so uses only columns that every released revision has.
"""

from fanout_core.store.connection.database import BY_INDEX, Database, Executor
from fanout_core.store.migration.locks import locking

_LOCK = "1717661232, 2"
_WORKERS_NAMED = 5

# A claim shares the lock until it commits, so none is still under way once this returns.
STOP_CLAIMS = f"SELECT pg_advisory_xact_lock({_LOCK})"

# A process claims only in its own epoch, and fanout.attach_process gives no new one to a worker of another revision.
SHUT_OUT = f"UPDATE fanout.process SET epoch = {2**63 - 1}"

# It does nothing until STOP_CLAIMS, and the migration drops it with all other routines.
GATE = locking(
    "LOCK fanout.queue IN SHARE UPDATE EXCLUSIVE MODE",
    f"""
    CREATE OR REPLACE FUNCTION fanout.unless_migrating() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        RETURN CASE WHEN pg_try_advisory_xact_lock_shared({_LOCK}) THEN NEW END;
    END $$;
    CREATE OR REPLACE TRIGGER unless_migrating BEFORE UPDATE OF owner ON fanout.queue
    FOR EACH ROW WHEN (OLD.owner IS NULL AND NEW.owner IS NOT NULL) EXECUTE FUNCTION fanout.unless_migrating()""",
)


def still_running(db: Executor) -> str:
    """What live workers hold, in words, or nothing. A dead worker's claims are left for the new workers to take back.

    A worker counts as dead a lease after its own has run out, since it may just have been unable to renew.
    """
    rows = db.rows(
        f"""{BY_INDEX} SELECT format('the worker on %s (pid %s), which holds %s', host, pid,
               string_agg(format('%s of %s', number, actor_name) || coalesce(' (task ' || tasks || ')', ''), ', '
                   ORDER BY actor_name))
           FROM (
               SELECT w.id, w.host, w.pid, q.actor_name, count(*) AS number,
                   nullif(array_to_string((array_agg(DISTINCT q.task_id))[:3], ', '), '') AS tasks
               FROM fanout.queue q JOIN fanout.process p ON p.id = q.owner JOIN fanout.worker w ON w.id = p.worker_id
               WHERE q.owner IS NOT NULL
                   AND greatest(w.expires_at, pg_postmaster_start_time()) + w.lease > clock_timestamp()
               GROUP BY w.id, q.actor_name) held
           GROUP BY id, host, pid ORDER BY host, pid"""
    )
    more = [f"{len(rows) - _WORKERS_NAMED} more workers"] if len(rows) > _WORKERS_NAMED else []
    return "; ".join([text for (text,) in rows[:_WORKERS_NAMED]] + more)


def excuse_tasks(db: Database) -> None:
    """Tell the sweeper that open tasks have a reason to wait, or it would end them as stuck during a long drain."""
    db.write(
        """UPDATE fanout.task SET waited_at = clock_timestamp() WHERE id IN (
               SELECT id FROM fanout.task
               WHERE (closed_at IS NULL OR finishing) AND greatest(waited_at, progress_at) < now() - interval '10 s'
               LIMIT 1000 FOR NO KEY UPDATE SKIP LOCKED)"""
    )
