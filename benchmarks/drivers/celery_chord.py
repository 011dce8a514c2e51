"""A Celery chord on Redis. Results stay in Redis, and the close reaches the submitter by publish and subscribe."""

from typing import Any

from celery import Celery, chord, signals

from benchmarks.drivers.protocol import READY, Driver, Outcome, Result, child, option, say

app = Celery("bench", broker=option("url"), backend=option("url"))
app.conf.update(worker_prefetch_multiplier=64, worker_enable_remote_control=False)

run_item = app.task(name="child")(child)


@app.task(name="close", bind=True)
def close(self: Any, results: list[Result]) -> None:
    app.backend.client.incr(f"closes:{self.request.id}")


class CeleryChord(Driver):
    def work(self) -> None:
        signals.worker_ready.connect(lambda **_: say(READY), weak=False)
        app.worker_main(["worker", "--pool=solo", "--without-gossip", "--without-mingle", "--without-heartbeat"])

    def submit(self, items: int, seconds: float) -> Any:
        return chord([run_item.s(n, seconds) for n in range(items)])(close.s())

    def wait(self, task: Any) -> None:
        # The callback fails if a child does, so there is no need to fetch each child's state as well.
        task.get(follow_parents=False)

    def outcome(self, task: Any) -> Outcome:
        stored = app.backend.mget([app.backend.get_key_for_task(item.id) for item in task.parent.results])
        return {
            "closes": int(app.backend.client.get(f"closes:{task.id}") or 0),
            "results": [app.backend.decode_result(value)["result"] for value in stored if value],
        }


if __name__ == "__main__":
    CeleryChord().main()
