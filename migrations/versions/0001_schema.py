"""The tables, and the functions that make each transition one round trip."""

from pathlib import Path

from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    connection = op.get_bind().execution_options(no_parameters=True)
    for path in sorted((Path(__file__).parents[1] / "sql" / revision).glob("*.sql")):
        connection.exec_driver_sql(path.read_text(encoding="utf-8"))
