"""The releases, built from this repository's history and run beside today's code."""

import subprocess
import sys
import tarfile
from typing import NamedTuple

from tests.support.fleet import ROOT
from tests.support.programs import lacking


class Release(NamedTuple):
    version: str
    revision: str
    commit: str


FIRST = Release("0.1.0", "0001", "8212bcbc3cc25fedd82a6372b513e850eeac5bb3")
LAST = Release("0.2.0", "0002", "18bb86f19d3f40851d260960ba29eaa1386ef773")


def unpack(release, folder):
    """Write its source tree under `folder`, and return the tree's root."""
    archive, source = folder / "source.tar", folder / "source"
    try:
        subprocess.run(
            ["git", "-C", ROOT, "archive", "--output", archive, release.commit], check=True, capture_output=True
        )
    except (FileNotFoundError, subprocess.CalledProcessError):
        lacking(
            f"the upgrade tests need git and the commit {release.commit[:7]}. In a clone, run: git fetch --unshallow"
        )
    with tarfile.open(archive) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(source)
    return source


def install(release, folder):
    """Build its wheel, install that alone under `folder`, and return the variables that make a command run it."""
    source, packages = unpack(release, folder), folder / "packages"
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "--wheel-dir", folder, source], check=True)
    subprocess.run([*pip, "install", *offline, "--target", packages, *folder.glob("*.whl")], check=True)
    return {"PYTHONPATH": f"{packages}:{ROOT}"}
