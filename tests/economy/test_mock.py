"""The vendors' own SDKs can use the mock's batch APIs, and find every field that their types require."""

import json

from anthropic import Anthropic
from openai import OpenAI

from tests.support.vendor import KEY, MODEL, refusal

BODY = {"model": MODEL, "max_tokens": 9}


def asking(prompt):
    return BODY | {"messages": [{"role": "user", "content": f"Q:{prompt}"}]}


def test_openais_sdk(shop):
    shop.vendor.instead = lambda asked: refusal(400) if asked.prompt == "Q:b" else None
    client, path = (
        OpenAI(base_url=f"{shop.url}/v1", api_key=KEY, _strict_response_validation=True),
        "/v1/chat/completions",
    )
    lines = [json.dumps({"custom_id": name, "method": "POST", "url": path, "body": asking(name)}) for name in "ab"]
    file = client.files.create(file=("in.jsonl", "\n".join(lines).encode()), purpose="batch")

    def create():
        return client.batches.create(input_file_id=file.id, endpoint=path, completion_window="24h", metadata={"a": "b"})

    batch = client.batches.retrieve(create().id)
    [good], [bad] = (
        map(json.loads, client.files.content(each).iter_lines()) for each in (batch.output_file_id, batch.error_file_id)
    )
    assert (batch.status, batch.metadata, good["custom_id"], bad["response"]["status_code"]) == (
        "completed",
        {"a": "b"},
        "a",
        400,
    )
    shop.held, shop.queue = lambda batch: True, 2
    cancelled, failed = create(), create()
    assert client.batches.cancel(cancelled.id).status == "cancelling"
    assert client.batches.retrieve(failed.id).errors.data[0].code == "token_limit_exceeded"
    assert [each.status for each in client.batches.list()] == ["failed", "cancelled", "completed"]
    assert [each.id for each in client.files.list(purpose="batch")] == [file.id]
    assert [client.files.delete(each.id).deleted for each in list(client.files.list())] == [True] * 4


def test_anthropics_sdk(shop):
    shop.vendor.instead = lambda asked: refusal(400) if asked.prompt == "Q:b" else None
    batches = Anthropic(base_url=shop.url, api_key=KEY, _strict_response_validation=True).messages.batches

    def create():
        return batches.create(requests=[{"custom_id": name, "params": asking(name)} for name in "ab"])

    first = create()
    assert (first.processing_status, first.request_counts.processing) == ("in_progress", 2)
    assert {each.custom_id: each.result.type for each in batches.results(first.id)} == {
        "a": "succeeded",
        "b": "errored",
    }
    shop.held = lambda batch: True
    second, third = create(), create()
    assert batches.cancel(second.id).processing_status == "canceling"
    assert [each.result.type for each in batches.results(second.id)] == ["canceled"] * 2
    assert [each.id for each in batches.list()] == [third.id, second.id, first.id]
    assert batches.delete(first.id).message_batch_id == first.id
