"""Starts servers and workers, checks results and reports figures."""
