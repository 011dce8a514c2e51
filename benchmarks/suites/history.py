"""The rate on a database that holds 5 million settled items, against the rate on a new one.

The history is copies of a task that really ran. Making them is the one step that knows Fanout's tables.
"""

from benchmarks.harness.bench import Bench
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.figures import Figure, Target, ratio
from benchmarks.harness.servers import execute

HISTORY = 5_000_000
PAST_TASK_ITEMS = 5_000
# A few seconds of work: the target leaves 10%, which the noise of a shorter run would use up.
ITEMS = 30_000


def _columns(url: str, table: str) -> str:
    """List the columns that a copy takes from its original."""
    rows = execute(
        url,
        """SELECT quote_ident(column_name) FROM information_schema.columns
        WHERE table_schema = 'fanout' AND table_name = %s AND column_name <> 'task_id'
            AND is_identity = 'NO' AND is_generated = 'NEVER'""",
        table,
    )
    return ", ".join(name for (name,) in rows)


def _copy_last_task(url: str, copies: int) -> None:
    [(original,)] = execute(url, "SELECT max(id) FROM fanout.task")
    columns = _columns(url, "task")
    source = f"SELECT {columns} FROM fanout.task, generate_series(1, {copies}) WHERE id = {original}"
    execute(url, f"INSERT INTO fanout.task ({columns}) {source}")
    for table, order in (("item", "position"), ("event", "number")):
        columns = _columns(url, table)
        # Task by task, so that rows lie in the order in which real ones would have been written.
        execute(
            url,
            f"""DO $$ DECLARE copy_id bigint; BEGIN
                FOR copy_id IN SELECT id FROM fanout.task WHERE id > {original} ORDER BY id LOOP
                    INSERT INTO fanout.{table} (task_id, {columns})
                    SELECT copy_id, {columns} FROM fanout.{table} WHERE task_id = {original} ORDER BY {order};
                END LOOP;
            END $$""",
        )
    # Autovacuum and the checkpointer would long since have dealt with a real history.
    execute(url, "VACUUM ANALYZE")
    execute(url, "CHECKPOINT")


def run(bench: Bench) -> list[Figure]:
    items, past_tasks = bench.size(ITEMS), bench.size(HISTORY // PAST_TASK_ITEMS)
    history = past_tasks * PAST_TASK_ITEMS
    with bench.warm("fanout") as old, bench.warm("fanout") as new:
        for deployment in (new, old):
            deployment.run(PAST_TASK_ITEMS)
        _copy_last_task(old.url, past_tasks - 1)
        [(settled,)] = execute(old.url, "SELECT count(*) FROM fanout.item WHERE state = 'succeeded'")
        if settled < history:
            raise BenchmarkError(f"the history holds {settled:,} settled items of {history:,}")

        deployments = {f"{history:,} of history": old, "a new database": new}
        rates = {name: Figure(f"One task of {items:,} items", name, "items/s") for name in deployments}
        for name in bench.turns(list(deployments)):
            rates[name].samples.append(deployments[name].run(items).rate)
    with_history, without = rates.values()
    return [with_history, without, ratio("Rate kept", with_history, without, Target(">=", 0.9))]
