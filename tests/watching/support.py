"""Servers on threads of the test's process, and reading what they stream."""

import json
from collections import namedtuple
from contextlib import closing, contextmanager

import httpx

from fanout_core.server import Server
from tests.support.postgres import query

TOKEN = "a-long-secret-token-0123456789"
BEARER = {"Authorization": f"Bearer {TOKEN}"}

Sent = namedtuple("Sent", "name id data")


def client_for(url, **options):
    # The servers speak plain HTTP, and loading the authorities' certificates costs more than most tests.
    return httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False, **options)


@contextmanager
def serving(app, keepalive=10):
    """A client of a server for this app. Its token is FANOUT_API_TOKEN as the app first saw it."""
    server = Server(app, "127.0.0.1", 0, keepalive)
    with server.running(), client_for(server.url) as client:
        yield client


def start_server(fleet, *arguments, **environment):
    """A real `fanout serve`, and its URL."""
    command = fleet.start("serve", "--port", 0, *arguments, **environment)
    return command, command.wait_for_log("server_ready")[0]["url"]


def parse_events(lines):
    """Server-sent events. A comment comes as the name ":"."""
    fields = {}
    for line in lines:
        if line.startswith(":"):
            yield Sent(":", None, None)
        elif line:
            name, _, value = line.partition(": ")
            assert name in ("id", "event", "data") and name not in fields, line
            fields[name] = value
        elif fields:
            yield Sent(fields["event"], int(fields["id"]), json.loads(fields["data"]))
            fields = {}


@contextmanager
def subscribed(client, task_id, last_id=None, comments=False):
    headers = {} if last_id is None else {"Last-Event-ID": str(last_id)}
    with client.stream("GET", f"/tasks/{task_id}/events", headers=headers) as response:
        assert response.status_code == 200
        assert response.headers["content-type"].startswith("text/event-stream")
        with closing(parse_events(response.iter_lines())) as events:
            yield (event for event in events if comments or event.name != ":")


def read_until(events, condition):
    """The events up to the first that meets the condition."""
    seen = []
    for event in events:
        seen.append(event)
        if condition(event):
            return seen
    raise AssertionError(f"the stream ended after {seen[-3:]}")


def messages(events):
    return [event.data["message"] for event in events if event.name == "log"]


def add_logs(url, task_id, numbers, padding=0):
    """Store log lines as a worker's dispatcher does, far faster than a handler could make them."""
    query(
        url,
        """SELECT fanout.add_events(%(task)s, 'log', ARRAY(
               SELECT json_build_object('message', n, 'padding', repeat('x', %(padding)s))
               FROM generate_series(%(first)s, %(last)s) n));
           SELECT pg_notify('fanout_task', %(task)s::text)""",
        {"task": task_id, "first": numbers[0], "last": numbers[-1], "padding": padding},
    )


def pages(client, path, **params):
    """Follow the cursors, and return every page."""
    found = [client.get(path, params=params).raise_for_status().json()]
    while (cursor := found[-1]["next_cursor"]) is not None:
        found.append(client.get(path, params=params | {"cursor": cursor}).raise_for_status().json())
    return found
