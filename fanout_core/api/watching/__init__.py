"""Waiting for a task and following its events."""
