"""The tables and indexes of the first release."""

from alembic import op

from fanout_migrations import apply_revision

revision = "0001"
down_revision = None


def upgrade() -> None:
    apply_revision(op.get_bind(), revision)
