"""Migrating, and the databases and URLs that Fanout takes or refuses."""

import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib import resources

import pytest
from alembic.script import ScriptDirectory

from fanout_core import Fanout, InvalidInput, SchemaError
from fanout_core.store.connection import connecting
from fanout_core.store.migration import schema
from fanout_core.supervisor.inline import inline_worker
from tests.support.addresses import changed_url
from tests.support.fleet import Fleet
from tests.support.postgres import query

OUTSIDE = """SELECT array_agg(relname::text ORDER BY relname) FROM pg_class WHERE relnamespace = 'public'::regnamespace
             UNION ALL SELECT array_agg(proname::text) FROM pg_proc WHERE pronamespace = 'public'::regnamespace"""


def run_a_task(url):
    with closing(Fanout(url)) as app:
        app.migrate()
        job = app.job("echo")(lambda item, ctx: item.data)
        with inline_worker(app):
            return job.submit(range(50)).wait(60).succeeded


def test_the_code_names_the_newest_migration():
    assert ScriptDirectory(str(resources.files("fanout_migrations"))).get_heads() == [schema.REVISION]


@pytest.mark.slow
def test_many_pods_migrate_at_once_and_leave_the_users_tables_alone(empty_url, tmp_path):
    query(empty_url, "CREATE TABLE alembic_version AS SELECT 'theirs' AS version_num; CREATE TABLE task AS SELECT 1")
    before = query(empty_url, OUTSIDE)
    with closing(Fleet(empty_url, tmp_path)) as fleet:
        assert [command.wait() for command in [fleet.start("migrate") for _ in range(4)]] == [0] * 4
        assert fleet.run("migrate").stdout == "The schema is up to date.\n"
    assert query(empty_url, OUTSIDE) == before
    assert query(empty_url, "SELECT * FROM alembic_version") == [("theirs",)]
    assert query(empty_url, "SELECT * FROM fanout.alembic_version") == [(schema.REVISION,)]


def test_threads_migrate_different_databases_at_once(server):
    urls = [server.create_database() for _ in range(3)]
    try:
        with ThreadPoolExecutor(6) as pool:
            apps = [Fanout(url) for url in urls * 2]
            list(pool.map(Fanout.migrate, apps))
        assert [list(app.tasks()) for app in apps] == [[]] * 6
    finally:
        for url in urls:
            server.drop_database(url)


def test_a_role_that_owns_only_the_schema_is_enough_at_any_default_isolation(empty_url):
    role = f"fanout_test_{uuid.uuid4().hex}"
    query(empty_url, f"CREATE ROLE {role} LOGIN PASSWORD 'test'; CREATE SCHEMA fanout AUTHORIZATION {role}")
    query(empty_url, f"ALTER ROLE {role} SET default_transaction_isolation = serializable")
    try:
        assert run_a_task(changed_url(empty_url, user=role, password="test")) == 50
    finally:
        query(empty_url, f"DROP OWNED BY {role} CASCADE; DROP ROLE {role}")


def test_a_missing_schema_says_how_to_make_it(empty_url):
    with closing(Fanout(empty_url)) as app, pytest.raises(SchemaError, match="run `fanout migrate`"):
        app.task("1")


def test_a_newer_schema_is_refused(app, url):
    query(url, "UPDATE fanout.alembic_version SET version_num = '9999'")
    for use in (app.migrate, lambda: list(app.tasks())):
        with pytest.raises(SchemaError, match=r"revision 9999\) is newer than this code"):
            use()


@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "postgresql+psycopg2", "postgresql+asyncpg"])
def test_every_usual_scheme_is_accepted(url, scheme):
    with closing(Fanout(f" {scheme}://{url.partition('://')[2]}\n")) as app:
        assert list(app.tasks()) == []


@pytest.mark.parametrize(
    "url",
    [
        "mysql://user:hunter2@127.0.0.1/db",
        "user:hunter2@127.0.0.1/db",
        "postgresql://user:a@hunter2@127.0.0.1/db",
        "postgresql://user:hunter2/b@127.0.0.1/db",
        "postgresql://user:hunter2%zz@127.0.0.1/db",
        "postgresql://user:12/a?hunter2=b@127.0.0.1/db",
    ],
)
def test_a_malformed_url_is_refused_without_showing_its_password(url):
    with pytest.raises(InvalidInput, match="must look like") as refusal:
        connecting.parse_url(url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_an_app_that_is_in_use_survives_a_fork(app):
    job = app.job("echo")(lambda item, ctx: None)
    job.submit([])
    if (child := os.fork()) == 0:
        try:
            job.submit([])
            app.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert len(list(app.tasks())) == 2
