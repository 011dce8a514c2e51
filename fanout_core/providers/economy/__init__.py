"""Economy: calls that wait for a provider's batch API, at half price. Here, one of its batches is an *order*."""

from collections.abc import Mapping

from fanout_core.providers.provider import Provider
from fanout_core.runtime.run.run import Run


def take_turn(providers: Mapping[str, Provider], run: Run) -> None:
    """The body of a job's collector. httpx2 and the price list are imported only when it runs."""
    from fanout_core.providers.economy.collector import Collector

    Collector(run, providers).take_turn()
