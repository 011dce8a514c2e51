"""HTTP, the commands and asyncio lead from a parent item to its subtask and back, and say until when an item sleeps."""

import asyncio
from datetime import datetime

import pytest

from fanout_core import Item
from fanout_core.server import editing_models, models
from tests.support.waiting import wait_until
from tests.watching.support import serving


@pytest.mark.slow
def test_each_surface_leads_down_to_a_sleeping_part_and_back(app, start, fleet):
    part = app.job("part")(lambda item, ctx: ctx.sleep("days", item.data))
    whole = app.job("whole")(lambda item, ctx: ctx.map("parts", part, [Item("p", 86400)]))
    start()
    root = whole.submit([Item("a b&c")])
    wait_until(lambda: "sleeping" in getattr(root.waiting(), "message", ""))
    sub = app.task(root.waiting().subtask)
    until = sub.item("p").sleeps_until
    assert abs(sub.waiting().sleeps_until - until).total_seconds() < 1

    with serving(app) as api:
        [top] = api.get("/tasks").json()["tasks"]
        assert (top["id"], top["parent"], top["has_subtasks"]) == (root.id, None, True)
        assert top["waiting"]["subtask"] == sub.id
        [below] = api.get("/tasks", params={"parent": root.id}).json()["tasks"]
        assert (below["id"], below["parent"], below["has_subtasks"]) == (sub.id, root.id, False)
        assert datetime.fromisoformat(below["waiting"]["sleeps_until"]) == sub.waiting().sleeps_until
        assert below.keys() == models.TaskSummary.model_fields.keys()
        parent = api.get(f"/tasks/{root.id}/item", params={"key": below["parent_item"]}).json()
        assert (parent["subtasks"], parent["sleeps_until"]) == ([sub.id], None)
        assert parent.keys() <= editing_models.ItemDetails.model_fields.keys()
        assert api.get(f"/tasks/{sub.id}/item?key=p").json()["sleeps_until"] == until.isoformat()
        assert [api.get("/tasks", params={"parent": bad}).status_code for bad in ("999", "x", "")] == [404] * 3
        assert api.delete(f"/tasks/{sub.id}").status_code == 409

    async def walk():
        [top] = [task async for task in app.aio.tasks()]
        [below] = [task async for task in app.aio.tasks(parent=top.id)]
        return (await top.item("a b&c")).subtasks, (await below.status()).parent

    assert asyncio.run(walk()) == ([sub.id], root.id)

    commands = [("tasks", "--parent", root.id), ("status", root.id), ("status", sub.id)]
    commands += [("item", root.id, "a b&c"), ("item", sub.id, "p")]
    listed, of_root, of_sub, of_parent, of_part = (fleet.run(*command).stdout for command in commands)
    assert listed.splitlines()[-1].split()[:4] == [sub.id, "part", "a", "b&c"]
    assert f"fanout tasks --parent {root.id}" in of_root and f"waiting for its subtask {sub.id}: sleeping" in of_root
    assert f"the item a b&c of task {root.id}" in of_sub
    assert f"subtask    {sub.id} (part) is processing" in of_parent
    assert f"wakes      {until.astimezone():%Y-%m-%d %H:%M:%S}" in of_part
