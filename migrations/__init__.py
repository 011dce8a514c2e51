"""Alembic migrations for the schema `fanout`. Each revision runs the files in its folder under sql/."""
