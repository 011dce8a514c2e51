"""The tables and indexes that the third release adds or changes."""

from alembic import op

from fanout_migrations import apply_revision

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    apply_revision(op.get_bind(), revision)
