"""The real clients of HTTP and of LLM providers, each making one call to a local server that refuses it.

The large ones are imported at first use, since every test process collects this file and few call them.
"""

import asyncio
import importlib
import json
import os
import threading
import urllib.request
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import httpx
import pytest
import requests

from tests.support.programs import lacking

MESSAGES = [{"role": "user", "content": "hello"}]
# Without these, LiteLLM fetches its price list and other tables, and botocore asks the cloud's metadata service.
OFFLINE = {
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "*",
}


class Refuser(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, body = self.server.answer
        if status == "silence":
            self.rfile.read()
        if isinstance(status, int):
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    def refusal(self, client, status, headers=None, body=None):
        """What the client raises for this answer. In place of a status, "hang up" and "silence" give no answer."""
        self.answer = status, headers or {}, body or {"error": {"message": "no", "type": "refused", "code": "refused"}}
        return raised_by(client, self.server_port, timeout=0.1 if status == "silence" else 60)


@contextmanager
def refusing_server():
    with mock.patch.dict(os.environ, OFFLINE), Server(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def raised_by(client, port, timeout=60):
    try:
        CLIENTS[client](f"http://127.0.0.1:{port}", timeout)
    except Exception as error:
        return error
    pytest.fail(f"{client} raised nothing")


async def _aiohttp(url, timeout):
    import aiohttp

    async with aiohttp.ClientSession(raise_for_status=True, timeout=aiohttp.ClientTimeout(timeout)) as session:
        await (await session.get(url)).read()


@cache
def _sdk(module, name, url, timeout):
    return getattr(importlib.import_module(module), name)(base_url=url, api_key="test", max_retries=0, timeout=timeout)


def _openai(url, timeout, **options):
    client = _sdk("openai", "OpenAI", url, timeout)
    return list(client.chat.completions.create(model="m", messages=MESSAGES, **options))


def _anthropic(url, timeout, **options):
    client = _sdk("anthropic", "Anthropic", url, timeout)
    return list(client.messages.create(model="m", max_tokens=1, messages=MESSAGES, **options))


def _client_library(name):
    """One that `make test-minimums` leaves out."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        lacking(f"{name} is not installed. To get it, run: pip install --editable '.[dev]'")


@cache
def _gemini(url, timeout):
    genai = _client_library("google.genai")

    options = {"base_url": url, "timeout": int(timeout * 1000), "retry_options": {"attempts": 1}}
    return genai.Client(vertexai=False, api_key="test", http_options=options)


async def _gemini_async(url, timeout):
    async with _gemini.__wrapped__(url, timeout).aio as client:
        await client.models.generate_content(model="m", contents="hello")


def _litellm(model):
    def call(url, timeout):
        litellm = _client_library("litellm")
        litellm.suppress_debug_info = True
        litellm.completion(model, MESSAGES, api_base=url, api_key="test", max_retries=0, max_tokens=1, timeout=timeout)

    return call


@cache
def _bedrock(url, timeout):
    import botocore.config
    import botocore.session

    config = botocore.config.Config(retries={"total_max_attempts": 1}, read_timeout=timeout)
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    return botocore.session.Session().create_client(
        "bedrock-runtime", "us-east-1", endpoint_url=url, config=config, **keys
    )


CLIENTS = {
    "httpx": lambda url, timeout: httpx.get(url, verify=False, timeout=timeout).raise_for_status(),
    "requests": lambda url, timeout: requests.get(url, timeout=timeout).raise_for_status(),
    "urllib": lambda url, timeout: urllib.request.urlopen(url, timeout=timeout).read(),
    "aiohttp": lambda url, timeout: asyncio.run(_aiohttp(url, timeout)),
    "openai": _openai,
    "openai stream": lambda url, timeout: _openai(url, timeout, stream=True),
    "anthropic": _anthropic,
    "anthropic stream": lambda url, timeout: _anthropic(url, timeout, stream=True),
    "gemini": lambda url, timeout: _gemini(url, timeout).models.generate_content(model="m", contents="hello"),
    "gemini async": lambda url, timeout: asyncio.run(_gemini_async(url, timeout)),
    "gemini stream": lambda url, timeout: list(
        _gemini(url, timeout).models.generate_content_stream(model="m", contents="hello")
    ),
    "litellm openai": _litellm("openai/m"),
    "litellm anthropic": _litellm("anthropic/m"),
    "litellm gemini": _litellm("gemini/m"),
    "botocore": lambda url, timeout: _bedrock(url, timeout).converse(modelId="m"),
    "botocore stream": lambda url, timeout: list(_bedrock(url, timeout).converse_stream(modelId="m")["stream"]),
}
