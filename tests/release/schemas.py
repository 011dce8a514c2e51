"""Building a revision's tables alone, and writing a schema out so that two can be compared."""

import re
import subprocess

import psycopg2
import sqlalchemy
from alembic import command
from alembic.config import Config

from fanout_core import embedded
from tests.support.fleet import ROOT
from tests.support.postgres import query


def make_tables(url, revision):
    query(url, "CREATE SCHEMA fanout")
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg2://", creator=lambda: psycopg2.connect(url), poolclass=sqlalchemy.NullPool
    )
    with engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(ROOT / "migrations"))
        command.upgrade(config, revision)
    if query(url, "SELECT to_regclass('fanout.migration_backlog')") != [(None,)]:
        for (statement,) in query(url, "SELECT statement FROM fanout.migration_backlog ORDER BY file"):
            query(url, statement)


def schema_dump(url):
    program = max(embedded.bundled_binaries().parents[1].glob("*/bin/pg_dump"), key=lambda path: path.parts[-3])
    text = subprocess.run([program, "--schema-only", url], check=True, capture_output=True, text=True).stdout
    text = re.sub(r"CONSTRAINT \w+ NOT NULL", "NOT NULL", text)  # Only Postgres 18 names these, and dumps are from 14.
    return [line for line in text.splitlines() if not line.startswith(("\\", "SET transaction_"))]
