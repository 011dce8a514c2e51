"""Reaching Postgres: addresses, connections, deadlines and notifications."""
