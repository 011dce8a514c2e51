"""The systems under test, with the versions that are installed for them."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Environment:
    """A folder under benchmarks/.envs, and what pip or npm puts there."""

    name: str
    packages: tuple[str, ...]
    installer: Literal["pip", "npm"] = "pip"


@dataclass(frozen=True)
class System:
    """`driver` is a file in benchmarks/drivers. With no `environment`, it runs in the harness's own."""

    name: str
    kind: Literal["fanout", "peer", "reference", "script"]
    driver: str
    environment: Environment | None = None
    store: Literal["postgres", "redis"] = "postgres"
    has_workers: bool = True
    app: str = "benchmarks.drivers.fanout_app:app"  # What Fanout's workers import.


_LEDGER = "psycopg2-binary==2.9.13"
_HTTP = "openai[aiohttp]==3.76.1"
_PGQUEUER = Environment("pgqueuer", ("pgqueuer==1.6.0", "asyncpg==0.32.0", "uvloop==0.24.0", _LEDGER))
_PG_BOSS = Environment("pg-boss", ("pg-boss@10.4.2", "pg@8.23.1"), "npm")
_CELERY = Environment("celery", ("celery[redis]==5.7.0", "kombu==5.7.0", "redis==8.2.1", "hiredis==3.5.0", _HTTP))
_PROCRASTINATE = Environment("procrastinate", ("procrastinate==3.10.0", "psycopg[binary]==3.3.11", _LEDGER))
_DRAMATIQ = Environment("dramatiq-pg", ("dramatiq-pg==0.12.0", "dramatiq==1.18.0", _LEDGER))
_DBOS = Environment("dbos", ("dbos==3.9.0", "sqlalchemy==2.1.10", "psycopg[binary]==3.3.11", _LEDGER, _HTTP))
_SCRIPT = Environment("asyncio", ("aiolimiter==1.3.0", "tenacity==9.2.1", _HTTP))

SYSTEMS = {
    system.name: system
    for system in (
        System("fanout", "fanout", "fanout_app.py"),
        System("pgqueuer", "peer", "pgqueuer_items.py", _PGQUEUER),
        System("pg-boss", "peer", "pg_boss.cjs", _PG_BOSS),
        System("celery", "peer", "celery_chord.py", _CELERY, store="redis"),
        System("procrastinate", "peer", "procrastinate_items.py", _PROCRASTINATE),
        System("dramatiq-pg", "peer", "dramatiq_stock.py", _DRAMATIQ),
        System("dbos", "peer", "dbos_queue.py", _DBOS),
        System("pgqueuer-sets", "reference", "pgqueuer_sets.py", _PGQUEUER),
        System("pgqueuer-bare", "reference", "pgqueuer_bare.py", _PGQUEUER),
        System("plain-sql", "reference", "plain_sql.py", has_workers=False),
        System("asyncio", "script", "documents.py", _SCRIPT),
    )
}
PEERS = tuple(name for name, system in SYSTEMS.items() if system.kind == "peer")
