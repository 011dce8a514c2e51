"""Where keys may go, and how plain calls and batches reach a provider."""

import socket
import ssl
import subprocess
import traceback
from contextlib import closing

import httpx2
import pytest

from fanout_core import InvalidInput
from fanout_core.supervisor.inline import inline_worker
from tests.economy.app import QUICK, Asker
from tests.economy.conftest import both, run
from tests.support.batch_vendor import BatchVendor
from tests.support.programs import require_program
from tests.support.results import results
from tests.support.vendor import KEY, Vendor

KEYS = {"x-api-key": KEY, "authorization": f"Bearer {KEY}", "x-our-own": KEY}


@pytest.fixture
def elsewhere():
    with closing(Vendor()) as elsewhere:
        yield elsewhere


def redirect(to, status=307):
    return httpx2.Response(status, headers={"location": to})


def keys_seen(vendor):
    return [[name for name, value in asked.headers.items() if KEY in value] for asked in vendor.asked]


@pytest.mark.parametrize("caller", ["sync", "async", "program"])
def test_a_redirect_takes_no_key_to_another_origin(app, shop, elsewhere, caller):
    own, hooked = shop.vendor, []
    own.instead = lambda asked: redirect("/moved" if asked.path == "/find" else f"{elsewhere.url}/there", 302)
    elsewhere.instead = lambda asked: (
        redirect("/further") if asked.path == "/there" else httpx2.Response(200, text="found")
    )
    provider, options = app.provider("search"), {"base_url": own.url, "headers": KEYS}
    client = provider.client(**options, event_hooks={"request": [hooked.append]})

    def blocks(item=None, ctx=None):
        return client.get("/find").text

    async def awaits(item, ctx):
        async with provider.async_client(**options) as client:
            return (await client.get("/find")).text

    job = app.job("work", retries=0)(awaits if caller == "async" else blocks)
    assert ([blocks()] if caller == "program" else results(run(job, [1], economy=False))) == ["found"]
    assert (keys_seen(own), keys_seen(elsewhere)) == ([list(KEYS)] * 2, [[], []])
    assert len(hooked) == (0 if caller == "async" else 4)


def test_nor_one_that_is_in_the_body(app, shop, elsewhere):
    shop.vendor.instead = lambda asked: redirect(elsewhere.url)
    client = app.provider("search").client(base_url=shop.vendor.url)
    job = app.job("work", **QUICK)(lambda item, ctx: client.post("/find", json={"api_key": KEY}).status_code)
    status = run(job, [1], economy=False).status()
    assert (elsewhere.asked, status.state) == ([], "paused")
    assert f"redirected to {elsewhere.url}" in status.error


@both
def test_results_that_are_kept_at_another_origin_are_fetched_without_the_key(app, shop, ask, elsewhere):
    def moved(method, path):
        if path.endswith(("/content", "/results")):
            headers = {"x-api-key": KEY, "anthropic-version": "1"}
            kept = shop._serve(method, path, {}, headers, None)
            elsewhere.instead = lambda asked: kept
            return redirect(elsewhere.url, 302)
        return None

    shop.before = moved
    assert results(run(app.job("work", **QUICK)(lambda item, ctx: ask(1)), [1])) == ["1"]
    assert keys_seen(elsewhere) == [[]]


@pytest.mark.parametrize("protocol", ["anthropic"])
def test_a_results_url_is_not_followed(app, shop, ask, elsewhere):
    shop.url = elsewhere.url
    assert (results(run(app.job("work", **QUICK)(lambda item, ctx: ask(1)), [1])), elsewhere.asked) == (["1"], [])


@both
@pytest.mark.parametrize("status", [301, 308])
def test_an_order_that_is_redirected_pauses_its_task(app, shop, ask, elsewhere, status):
    shop.before = lambda method, path: redirect(elsewhere.url, status) if method == "POST" else None
    with inline_worker(app):
        task = app.job("work", **QUICK)(lambda item, ctx: ask(1)).submit([1], economy=True)
        assert f"HTTP {status}" in task.wait(10, stop_on_pause=True).error
    assert elsewhere.asked == []


@pytest.fixture
def unreachable():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


def both_ways(app, shop, ask):
    job = app.job("work", **QUICK)(lambda item, ctx: ask(item.data))
    with inline_worker(app):
        assert [job.submit([1], economy=each).wait(10).succeeded for each in (False, True)] == [1, 1]
    assert (len(shop.plain), shop.sizes, shop.leftovers) == (1, [1], [])


@pytest.mark.parametrize("by", ["option", "environment"])
def test_calls_and_batches_use_one_proxy(app, shop, unreachable, monkeypatch, by):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    if by == "environment":
        monkeypatch.setenv("http_proxy", shop.url)
    options = {"connection": {"proxy": shop.url}} if by == "option" else {}
    both_ways(app, shop, Asker(app, unreachable, "openai", **options))


def test_and_one_authority(app, tmp_path):
    certificate, key = tmp_path / "own.crt", tmp_path / "own.key"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own"
    command = [require_program("openssl", "apt-get install openssl"), *request.split(), "-out", certificate]
    subprocess.run(
        [*command, "-keyout", key, "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with closing(BatchVendor(context)) as shop:
        connection = {"verify": ssl.create_default_context(cafile=certificate)}
        both_ways(app, shop, Asker(app, shop.url, "anthropic", connection=connection))


def test_a_fallback_has_its_own_connection(app, shop, unreachable):
    spare = app.provider("spare", url=f"{unreachable}/v1", api_key=KEY, connection={"proxy": shop.url})
    ask = Asker(app, unreachable, "openai", fallback=spare, connection={"trust_env": False})
    assert results(run(app.job("work", **QUICK)(lambda item, ctx: ask(1)), [1], economy=False)) == ["1"]


def test_a_connection_that_only_a_client_would_use_is_refused(app, shop, ask):
    for make in (ask.provider.client, ask.provider.async_client):
        with pytest.raises(InvalidInput, match=r"app.provider\(..., connection=\{'proxy': ...\}\)"):
            make(proxy=shop.url)
    app.provider("plain").client(proxy=shop.url).close()
    for bad in (shop.url, {"proxies": shop.url}):
        with pytest.raises(InvalidInput, match="connection must be a dict with any of proxy, verify") as refused:
            app.provider("other", connection=bad)
        assert shop.url not in str(refused.value)


@pytest.mark.parametrize("proxy", ["ann:hidden@127.0.0.1:8080", "http://ann:hidden/x@127.0.0.1:8080"])
def test_a_proxy_that_httpx_would_quote_is_refused_without_its_password(app, proxy):
    with pytest.raises(InvalidInput, match="proxy must") as declared:
        app.provider("other", connection={"proxy": proxy})
    with pytest.raises(InvalidInput, match="proxy must") as given:
        app.provider("plain").client(proxy=proxy)
    assert "hidden" not in "".join(traceback.format_exception(declared.value) + traceback.format_exception(given.value))
