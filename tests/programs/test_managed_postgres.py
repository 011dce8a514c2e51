"""URLs as providers and other clients write them, and databases that sleep."""

import select
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import closing, suppress

import pytest
from psycopg2.extensions import parse_dsn

from fanout_core import DatabaseUnavailable, Fanout, InvalidInput
from fanout_core.store.connection.urls import libpq_parameters
from tests.support.addresses import changed_url, reserved_port
from tests.support.programs import require_program
from tests.support.proxy import Proxy


def with_query(url, query):
    return f"{url}{'&' if '?' in url else '?'}{query}"


def tasks_at(url):
    with closing(Fanout(url)) as app:
        return list(app.tasks())


def test_other_clients_parameters_are_passed_over(url):
    for query in (
        "pgbouncer=true&connection_limit=1&pool_timeout=0",
        "schema=public",
        "supa=base-pooler.x",
        "ssl=false&prepared_statement_cache_size=0",
        "options=-cwork_mem=8MB&",
    ):
        assert tasks_at(with_query(url, query)) == []
    assert tasks_at(f"jdbc:{url}") == []


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        ("a/db?ssl=require", {"host": "a", "sslmode": "require"}),
        ("a/db?ssl=true", {"host": "a", "sslmode": "require"}),
        ("a/db?sslmode=no-verify", {"host": "a", "sslmode": "require"}),
        ("a/db?sslmode=verify-ca&ssl=true", {"host": "a", "sslmode": "verify-ca"}),
        ("a/db?channel_binding=require", {"host": "a", "channel_binding": "require"}),
        ("a/db?options=endpoint%3Dep-1", {"host": "a", "options": "endpoint=ep-1"}),
        ("me:a?b=c@a/db", {"host": "a", "user": "me", "password": "a?b=c"}),
        ("/db?host=a:1", {"host": "a", "port": "1"}),
        ("/db?host=::1", {"host": "::1"}),
        ("/db?host=/cloudsql/project:region:1", {"host": "/cloudsql/project:region:1"}),
        ("a:1,b:2/db", {"host": "a,b", "port": "1,2", "target_session_attrs": "read-write"}),
        ("/db?host=a:1&host=[::1]&port=2", {"host": "a,::1", "port": "1,2", "target_session_attrs": "read-write"}),
        ("/db?host=a,b&target_session_attrs=any", {"host": "a,b", "target_session_attrs": "any"}),
    ],
)
def test_what_libpq_is_given(tail, expected):
    assert libpq_parameters(f"postgresql://{tail}") == {"dbname": "db", **expected}


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("nonsense=hunter2", "nonsense"),
        ("ssl=hunter2", "ssl"),
        ("sslmode=hunter2", "sslmode"),
        ("port=hunter2", "port"),
        ("password=hunter2%", "password"),
        ("sslaccept=strict", "sslaccept"),
        ("sslrootcert=system&sslmode=require", "sslrootcert"),
    ],
)
def test_a_parameter_that_cannot_work_is_named(query, name):
    with pytest.raises(InvalidInput, match=f"parameter '{name}'") as refusal:
        libpq_parameters(f"postgresql://me:hunter2@127.0.0.1/db?{query}")
    assert "hunter2" not in str(refusal.value)


def test_every_host_is_tried_and_each_failure_is_named(url):
    with Proxy(url) as proxy, reserved_port() as away, reserved_port() as also_away:
        parts = parse_dsn(proxy.url)
        login = changed_url(proxy.url, host="", port="").partition("?")[0]
        assert tasks_at(f"{login}?host=127.0.0.1:{parts['port']}&host=127.0.0.1:{away}") == []
        assert tasks_at(f"{login}?host=127.0.0.1:{away}&host=127.0.0.1:{parts['port']}") == []
        with pytest.raises(DatabaseUnavailable, match=f"port {away} .*port {also_away} "):
            tasks_at(f"{login}?host=127.0.0.1:{away}&host=127.0.0.1:{also_away}")


@pytest.fixture
def encrypted_url(url, tmp_path):
    """The database behind TLS, which the bundled Postgres lacks, with the certificate `localhost.crt`."""
    certificate, key = tmp_path / "localhost.crt", tmp_path / "localhost.key"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    command = [require_program("openssl", "apt-get install openssl"), *request.split()]
    subprocess.run([*command, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(8)  # The client asks whether it may encrypt.
            self.request.sendall(b"S")
            with (
                suppress(OSError),
                context.wrap_socket(self.request, server_side=True) as client,
                socket.create_connection(("127.0.0.1", parse_dsn(proxy.url)["port"])) as server,
            ):
                while data := (source := select.select([client, server], [], [])[0][0]).recv(65536):
                    (server if source is client else client).sendall(data)

    with Proxy(url) as proxy, socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as front:
        threading.Thread(target=front.serve_forever, args=(0.01,)).start()
        yield changed_url(url, host="localhost", hostaddr="127.0.0.1", port=front.server_address[1])
        front.shutdown()


@pytest.mark.parametrize("query", ["sslrootcert=system", "sslmode=verify-full"])
def test_the_systems_authorities_verify_the_server(encrypted_url, query, tmp_path, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(DatabaseUnavailable, match="certificate verify failed"):
        tasks_at(with_query(encrypted_url, query))

    trusting = ssl.get_default_verify_paths()._replace(cafile=str(tmp_path / "localhost.crt"))
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: trusting)
    assert tasks_at(with_query(encrypted_url, query)) == []
    with pytest.raises(DatabaseUnavailable, match="does not match host name"):
        tasks_at(with_query(changed_url(encrypted_url, host="another.test"), query))


@pytest.mark.slow
def test_commands_wait_for_a_database_that_is_waking(fleet):
    with Proxy(fleet.url) as silent, Proxy(fleet.url) as refusing:
        silent.stall()
        refusing.refuse()
        commands = [
            fleet.start("sweep", FANOUT_DATABASE_URL=with_query(silent.url, "connect_timeout=2")),
            fleet.start("migrate", FANOUT_DATABASE_URL=refusing.url),
            fleet.start("submit", "capped", FANOUT_DATABASE_URL=refusing.url),
        ]
        for command in commands:
            command.wait_for_log("waiting_for_database")
        silent.resume()
        refusing.resume()
        assert [command.wait() for command in commands] == [0, 0, 0]
    assert len(list(fleet.client.tasks())) == 1


def test_a_command_does_not_wait_for_what_waiting_cannot_mend(fleet):
    wrong = fleet.run("tasks", FANOUT_DATABASE_URL=changed_url(fleet.url, dbname="misspelt"))
    assert (wrong.returncode, wrong.logs()) == (1, [])
    assert 'database "misspelt" does not exist' in wrong.stderr
