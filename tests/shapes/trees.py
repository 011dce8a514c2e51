"""A tree of tasks, and ways to look at it."""

from fanout_core import PermanentError
from tests.support.results import results


def tree(app, task):
    return [task, *(each for sub in app.tasks(parent=task.id) for each in tree(app, sub))]


def states(app, task):
    return {each.status().state for each in tree(app, task)}


def three_levels(app, leaf, **options):
    """A root item has two chapters, and each of those has three pages. A parent fails if a part did."""
    page = app.job("page", "pages" if "pages" in app.catalog.queues else "default", **options)(leaf)

    def gather(task):
        if task.status().succeeded < task.status().total:
            raise PermanentError("a part failed")
        return sum(results(task))

    @app.job("chapter", **options)
    async def chapter(item, ctx):
        return gather(await ctx.amap("pages", page, [[item.data, n] for n in range(3)]))

    return app.job("book", **options)(lambda item, ctx: gather(ctx.map("chapters", "chapter", [item.data] * 2)))
