"""The harness's one error."""


class BenchmarkError(Exception):
    """A run that could not be made, or whose results were wrong. It yields no figure."""
