"""Ask OpenAI's half-price Batch API: upload, sleep and poll, collect. Set OPENAI_API_KEY.

Each item is a text file with one question on a line, and becomes one of the provider's batches. Its answers are the
item's result, which may be 4 MiB, so keep a file to a few thousand questions.

fanout run questions --app provider_batch:app --param folder=FOLDER --out answers.jsonl
"""

import itertools
import json
from pathlib import Path

from openai import OpenAI

from fanout_core import Fanout, Item, PermanentError

MODEL, ENDPOINT = "gpt-6-luna", "/v1/chat/completions"
USD_IN, USD_OUT = 0.075e-6, 0.30e-6  # For a token. Put today's prices here.
ENDED = ("completed", "expired", "cancelled", "failed")

app, client = Fanout(), OpenAI(max_retries=0)


def upload(path):
    requests = (
        {
            "custom_id": str(number),
            "method": "POST",
            "url": ENDPOINT,
            "body": {"model": MODEL, "messages": [{"role": "user", "content": question}]},
        }
        for number, question in enumerate(path.read_text(encoding="utf-8").split("\n"), 1)
        if question.strip()
    )
    content = "".join(json.dumps(request) + "\n" for request in requests)
    return client.files.create(file=("requests.jsonl", content.encode()), purpose="batch").id


def order(file_id):
    return client.batches.create(input_file_id=file_id, endpoint=ENDPOINT, completion_window="24h").id


def collect(batch_id, ctx):
    """Answers and errors by line number. A batch that expired has both, and its lines come in any order."""
    batch = client.batches.retrieve(batch_id)
    if batch.status == "failed":
        raise PermanentError(f"the provider refused {batch_id}: {batch.errors.data[0].message}")
    answers, errors, usd = {}, {}, 0
    for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
        for line in map(json.loads, client.files.content(file_id).content.splitlines()):
            body = line["response"] and line["response"]["body"]
            if error := line["error"] or body.get("error"):
                errors[line["custom_id"]] = error["message"]
            else:
                answers[line["custom_id"]] = body["choices"][0]["message"]["content"]
                usd += body["usage"]["prompt_tokens"] * USD_IN + body["usage"]["completion_tokens"] * USD_OUT
    ctx.spend(usd=round(usd, 9))
    return {"answers": answers, "errors": errors}


@app.job("questions", permanent=UnicodeDecodeError)
def questions(item, ctx):
    # The handler starts from the top after each sleep, on any worker. Its steps are not repeated.
    file_id = ctx.step("upload", lambda: upload(Path(item.data)))
    batch_id = ctx.step("order", lambda: order(file_id))
    for poll in itertools.count():
        ctx.sleep("wait", min(float(ctx.params.get("first_wait", 60)) * 2**poll, 1800))
        if ctx.step("status", lambda: client.batches.retrieve(batch_id).status, key=poll) in ENDED:
            return ctx.step("collect", lambda: collect(batch_id, ctx))


@questions.items
def files(params):
    return (Item(path.name, str(path.resolve())) for path in sorted(Path(params["folder"]).glob("*.txt")))
