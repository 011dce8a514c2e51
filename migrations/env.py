"""Alembic's entry point. `fanout_core.store.migration.schema.migrate` supplies the connection and its transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table_schema="fanout")
context.run_migrations()
