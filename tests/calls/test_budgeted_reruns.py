"""Answers that a task inherits are free, which is no sign that its budget measures nothing."""


def test_a_rerun_that_pays_for_nothing_completes_under_its_budget(app, vendor, ask):
    job = app.job("asks")(lambda item, ctx: ask(f"about {item.data}"))
    first = job.run(range(30), budget={"usd": 1000}, progress=False)
    status = first.rerun().run(progress=False).status()
    assert (status.succeeded, status.spent, len(vendor.answered)) == (30, {}, 30)
