"""What `mask` hides, and what it leaves alone."""

import json

import httpx
import pytest

from fanout_core import InvalidInput
from fanout_core.model.encoding import storable
from fanout_core.model.masking import mask

S = "Zq7xW2pL9vK4mN8rT3yB6cD1fG5hJ0sA"


@pytest.mark.parametrize(
    "shape",
    [
        "postgresql://me:%@db:5432/name?application_name=a@b",
        "redis://:%@cache/0",
        "smtp://me@example.org:%@mail",
        "https://%@git.example/repo",
        "Client error '401' for url 'https://llm.example/v1?key=%&alt=sse'",
        "Max retries exceeded with url: /v1?page=2&api_key=% (Caused by)",
        "https://b.example/a.pdf?X-Amz-Credential=%&X-Amz-Expires=60&X-Amz-Security-Token=%&X-Amz-Signature=%",
        "https://b.example/a.pdf?sv=2024&amp;sig=%",
        "https://f.example/run?code=%",
        "host=db password=% user=me",
        "host=db password='%' user=me",
        "Server=db;Uid=me;Pwd=%;",
        "AccountName=a;AccountKey=%;Suffix=b",
        "OPENAI_API_KEY=%",
        "Authorization: Bearer %\nAccept: */*",
        "authorization: Basic %",
        "Illegal header value b'Bearer %'",
        "x-api-key: % was refused",
        "Cookie: %",
        "{'Authorization': '%', 'Accept': 'a'}",
        '{"client_secret":"%","access_token": "%"}',
        r'"{\"api_key\": \"%\"}"',
        "[(b'x-goog-api-key', b'%')]",
        'client = Client(api_key="%", retries=0)',
        "Incorrect API key provided: sk-%.",
        "hf_% gsk_% ghp_% AIza% ya29.%",
        *(f"{start}%" for start in ["xoxb-", "sk_live_", "rk_live_", "sk_test_", "github_pat_", "glpat-"]),
        *(f"{start}%" for start in ["xai-", "llx-", "pplx-", "https://discord.com/api/webhooks/"]),
        "https://hooks.slack.com/services/%",
        "-----BEGIN RSA PRIVATE KEY-----%-----END RSA PRIVATE KEY-----",
    ],
)
def test_the_credential_goes_and_the_rest_stays(shape):
    masked = mask(shape.replace("%", f"id={S}; b=c" if shape.startswith("Cookie") else S))
    assert masked == shape.replace("%", "***") == mask(masked)


def test_aws_ids_and_web_tokens_are_known_by_their_shape():
    assert mask(f"AKIA{S[:16].upper()} and eyJ{S}.{S}.{S}") == "AKIA*** and eyJ***"


@pytest.mark.parametrize("password", ["x", "p@ss", "a/b+c", "12ab", "a:b", "it's", "é#?"])
def test_a_password_may_hold_anything(password):
    assert mask(f"cannot reach postgresql://me:{password}@db/name") == "cannot reach postgresql://me:***@db/name"


@pytest.mark.parametrize(
    "text",
    [
        "https://example.org:8443/users/@me?page=2&code=404",
        "http://[::1]:80/a@b and ssh://git@example.org/repo",
        "Unexpected token: '}' with max_tokens=4096 and tokens: 1200000",
        "KeyError: 'api_key'",
        "the key 'a.pdf' is given twice; key=a.pdf",
        "FANOUT_API_TOKEN: Input should be a valid string",
        'password authentication failed for user "me"',
        'Client(api_key=os.environ["KEY"], password=None).get(f"/v1?key={key}")',
        "send a bearer token",
        "task-0123456789abcdef0123 and hf_hub_download_with_retries in Asia",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert mask(text) == text


def test_values_are_masked_by_their_names_and_keep_their_shape():
    given = {"headers": {"X-Api-Key": "abc"}, "pairs": [("authorization", "abc")], "key": "a.pdf", "max_tokens": 5}
    given |= {"token": " the", "url": httpx.URL(f"https://a.example/?key={S}"), "other": httpx.URL("https://a.example")}
    assert mask(given) == given | {
        "headers": {"X-Api-Key": "***"},
        "pairs": [("authorization", "***")],
        "url": "URL('https://a.example/?key=***')",
    }
    assert given["headers"] == {"X-Api-Key": "abc"}
    assert json.loads(mask(json.dumps({"password": 'a "b" c', "n": 1}))) == {"password": "***", "n": 1}


def test_a_key_of_no_known_shape_is_found_in_the_environment(monkeypatch):
    assert mask(f"{S} is wrong") == f"{S} is wrong"
    monkeypatch.setenv("PARSER_KEY", S)
    monkeypatch.setenv("OTHER_PASSWORD", "wrong")
    assert mask(f"{S} is wrong") == "*** is wrong"


def test_a_cut_leaves_no_part_of_a_password():
    assert storable(f"postgresql://me:{S}@db/name", 22) == "postgresql://me:***@db"


def test_fanouts_own_errors_show_none():
    assert str(InvalidInput(f"cannot read https://a.example/?sig={S}")) == "cannot read https://a.example/?sig=***"


@pytest.mark.slow
@pytest.mark.parametrize(
    "unit",
    ["://a:", "://", "://a:b@", "?a", "&key", "password='", "token: a", "eyJa-", "sk-", "cookie: ", "bearer ", "@"],
)
def test_no_text_makes_it_slow(unit):
    """In quadratic time, these would take hours."""
    text = "://a:key=" + unit * (1_000_000 // len(unit))
    assert mask(f"{text}\n?key={S}").endswith("\n?key=***")
