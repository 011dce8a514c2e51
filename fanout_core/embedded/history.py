"""Telling the files that a server left when it stopped from a copy of them, which Postgres itself cannot do.

A server is told the name of its history at each start. Task ids count on while that name stays, and skip ahead when it
changes: see migrations/functions/failover.sql.
"""

import uuid
from contextlib import suppress
from pathlib import Path


def resume(data_folder: Path) -> str:
    """The name that `keep` stored, if nothing has touched the files since, and otherwise a new one."""
    with suppress(OSError):
        name, _, stamp = _record(data_folder).read_text(errors="replace").partition(" ")
        if stamp == _stamp(data_folder):
            return name
    return uuid.uuid4().hex


def keep(data_folder: Path, name: str) -> None:
    """Call it once the server has stopped. If it fails, ids merely skip."""
    with suppress(OSError):
        _record(data_folder).write_text(f"{name} {_stamp(data_folder)}")


def _record(data_folder: Path) -> Path:
    return data_folder.with_name("history")


def _stamp(data_folder: Path) -> str:
    # Postgres writes this file at every start and stop, and no program that copies it can set its ctime.
    control = (data_folder / "global" / "pg_control").stat()
    return f"{control.st_ino} {control.st_ctime_ns}"
