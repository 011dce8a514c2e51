"""Calls whose bodies do not tell their cost are priced, and held to a budget by what earlier ones cost."""

import asyncio
from contextlib import closing
from decimal import Decimal

import httpx2
import pytest

from tests.support.vendor import MODEL, PRICES, Vendor, refusal

SOUND = ("a.mp3", b"\xff\xfb" * 5000)
TOKENS = {"usage": {"type": "tokens", "input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}}


def transcribe(model):
    return lambda client, n: client.audio.transcriptions.create(model=model, file=SOUND, prompt=str(n))


def speak(client, n):
    return client.audio.speech.create(model="tts-1", voice="alloy", input=f"{n:01000}")


def name_no_model(client, n):
    return client.post(f"/agents/{n}/invoke", body={}, cast_to=object)


@pytest.mark.parametrize(
    ("call", "answer", "price"),
    [
        (transcribe(MODEL), {"text": ""} | TOKENS, "0.003"),
        (transcribe("whisper-1"), {"text": "", "usage": {"type": "duration", "seconds": 60}}, "0.006"),
        (speak, httpx2.Response(200, content=SOUND[1]), "0.015"),
        (name_no_model, {"model": MODEL} | TOKENS, "0.003"),
    ],
    ids=["by tokens", "by the minute", "by the character", "with no model"],
)
def test_a_budget_holds_for_such_calls_side_by_side(app, vendor, ask, call, answer, price):
    vendor.instead = lambda asked: answer

    @app.job("hears")
    async def hears(item, ctx):
        await asyncio.gather(*(call(ask.aclient, n) for n in range(12)))

    status = hears.run([1], budget={"usd": 4 * Decimal(price)}, progress=False).status()
    assert (status.paused_by, len(vendor.asked), status.spent["usd"]) == ("budget", 4, 4 * Decimal(price))


def test_a_form_whose_model_has_no_price_is_not_sent_under_a_budget(app, vendor, ask):
    job = app.job("hears")(lambda item, ctx: transcribe("unheard-of")(ask.client, 1).text)
    assert ("unheard-of" in job.run([1], budget={"usd": 1}, progress=False).status().error, vendor.asked) == (True, [])


def test_a_fallback_gets_a_form_with_its_own_model(app, vendor, asker):
    with closing(Vendor()) as second:
        ask = asker(
            fallback=app.provider("spare", url=f"{second.url}/v1", model="other", prices={"other": PRICES[MODEL]})
        )
        vendor.instead, second.instead = lambda asked: refusal(402), lambda asked: {"text": "heard"} | TOKENS
        task = app.job("hears")(lambda item, ctx: transcribe(MODEL)(ask.client, 1).text).run([1], progress=False)
    assert (task.item("0").result, task.status().spent["usd"]) == ("heard", Decimal("0.003"))
    assert b'name="model"\r\n\r\nother\r\n' in second.asked[0].body and SOUND[1] in second.asked[0].body


def test_a_sample_projects_no_saving_on_a_form(app, vendor, ask):
    vendor.instead = lambda asked: {"text": ""} | TOKENS
    job = app.job("hears")(lambda item, ctx: transcribe(MODEL)(ask.client, item.data).text)
    status = job.run(range(4), sample=1, progress=False).status()
    assert (status.projected["usd"], status.projected_with_economy) == (Decimal("0.012"), {})
