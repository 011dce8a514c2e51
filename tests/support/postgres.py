"""Postgres servers for tests.

FANOUT_TEST_POSTGRES_BIN names a folder of other Postgres programs to run instead of the bundled ones.
FANOUT_TEST_DATABASE_URL makes `shared_server` use a server that is already running.
"""

import os
import signal
import subprocess
import tempfile
import uuid
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path

import psycopg2
from psycopg2 import sql
from psycopg2.extensions import parse_dsn

from fanout_core.embedded import PostgresServer
from tests.support.addresses import changed_url, reserved_port
from tests.support.waiting import wait_until

# Tests run many workers at once against one server.
DEFAULT_SETTINGS = {"fsync": "off", "max_connections": 300}


def query(url, statement, parameters=None):
    """Run one statement on a connection of its own, and return its rows, if it has any."""
    with closing(psycopg2.connect(url)) as connection:
        connection.autocommit = True
        cursor = connection.cursor()
        cursor.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else None


def accepts_connections(url):
    try:
        psycopg2.connect(url).close()
    except psycopg2.OperationalError:
        return False
    return True


class Server:
    """A running server, on which `url` may create databases."""

    def __init__(self, url):
        self.url = url

    @cached_property
    def _copying(self):
        """From Postgres 15 on, a new database is by default written to the log too, which takes twice as long."""
        return "STRATEGY file_copy" if int(query(self.url, "SHOW server_version_num")[0][0]) >= 150000 else ""

    def create_database(self, template=None):
        """Create a database and return its URL. `template` is the URL or name of one to clone, which must be idle."""
        name = f"fanout_test_{uuid.uuid4().hex}"
        source = _database_name(template or "template0")
        statement = sql.SQL(f"CREATE DATABASE {{}} TEMPLATE {{}} {self._copying}")
        query(self.url, statement.format(sql.Identifier(name), sql.Identifier(source)))
        return changed_url(self.url, dbname=name)

    def drop_database(self, database):
        """Drop the database with this URL or name, ending its connections."""
        name = sql.Identifier(_database_name(database))
        query(self.url, sql.SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)").format(name))


class ThrowawayServer(Server):
    """A server of the test's own, from `throwaway_server`. Its URL stays the same across restarts."""

    def __init__(self, postgres):
        super().__init__(postgres.url)
        self.postgres = postgres

    def start(self):
        self.postgres.start()

    def stop(self, mode="fast"):
        self.postgres.stop(mode)

    def restart(self, mode="fast"):
        """Stop cleanly ("fast") or with no checkpoint ("immediate"), and return once connections are accepted."""
        self.stop(mode)
        self.start()

    def crash(self):
        """SIGKILL one backend, which makes Postgres end every session, and return once it has recovered."""
        ready = "database system is ready to accept connections"
        starts = self.log_text().count(ready)
        with closing(psycopg2.connect(self.url)) as victim:
            os.kill(victim.get_backend_pid(), signal.SIGKILL)
            wait_until(lambda: self.log_text().count(ready) > starts, message=self.log_text)
        wait_until(lambda: accepts_connections(self.url), message=self.log_text)

    def log_text(self):
        return self.postgres.log_path.read_text(errors="replace")


@contextmanager
def throwaway_server(replica_of=None, **settings):
    """Run a new server on a loopback port, then delete it. Keywords are server parameters, such as `fsync="on"`.

    With `replica_of`, it is a streaming replica of that server.
    """
    binaries = os.environ.get("FANOUT_TEST_POSTGRES_BIN")
    with ExitStack() as stack:
        postgres = PostgresServer(
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fanout-test-"))),
            binaries=Path(binaries) if binaries else None,
            settings=DEFAULT_SETTINGS | settings,
            port=stack.enter_context(reserved_port()),
        )
        if replica_of:
            copy = ["--dbname", replica_of.url, "--pgdata", postgres.data_folder, "--checkpoint=fast", "--no-sync"]
            subprocess.run([postgres.binaries / "pg_basebackup", *copy, "--write-recovery-conf"], check=True)
        postgres.start()
        stack.callback(postgres.stop, "immediate")
        yield ThrowawayServer(postgres)


def cut_off(replica, primary):
    """Let the replica catch up, and receive nothing more."""
    [(position,)] = query(primary.url, "SELECT pg_current_wal_lsn()")
    wait_until(lambda: query(replica.url, "SELECT pg_last_wal_replay_lsn() >= %s", [position])[0][0])
    query(replica.url, "ALTER SYSTEM SET primary_conninfo = ''")
    query(replica.url, "SELECT pg_reload_conf()")
    wait_until(lambda: not query(replica.url, "SELECT 1 FROM pg_stat_wal_receiver"))


@contextmanager
def shared_server():
    """The server for tests that only need databases, and never stop it or read its log."""
    if url := os.environ.get("FANOUT_TEST_DATABASE_URL"):
        yield Server(url)
    else:
        with throwaway_server() as server:
            yield server


def _database_name(url_or_name):
    return parse_dsn(url_or_name)["dbname"] if "://" in url_or_name else url_or_name


def tables_with(url, text):
    """The names of Fanout's tables that hold this text anywhere."""
    names = [name for (name,) in query(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'fanout'")]
    return {name for name in names if query(url, f"SELECT 1 FROM fanout.{name} t WHERE strpos(t::text, '{text}') > 0")}
