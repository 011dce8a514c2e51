"""Measures Fanout and its peers on one Postgres. Run `python -m benchmarks --help`."""
