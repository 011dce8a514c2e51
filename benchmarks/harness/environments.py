"""Installs an environment the first time it is needed, and again when its pins change."""

import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.systems import Environment

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "benchmarks" / ".envs"


def program(name: str, needed_by: str) -> str:
    """Find a program on PATH, or say who needs it."""
    path = shutil.which(name)
    if path is None:
        raise BenchmarkError(f"{needed_by} needs {name} on PATH: install it, or leave {needed_by} out of --systems")
    return path


def interpreter(environment: Environment | None) -> str:
    """Return the Python or Node that runs programs in the environment, having installed it if need be."""
    if environment is None:
        return sys.executable
    folder = FOLDER / environment.name
    if environment.installer == "npm":
        runner = program("node", environment.name)
        steps = [[program("npm", environment.name), "install", "--no-package-lock", "--prefix", str(folder)]]
    else:
        runner = str(folder / "bin" / "python")
        steps = [[sys.executable, "-m", "venv", str(folder)], [runner, "-m", "pip", "install"]]
    steps[-1] += environment.packages

    stamp, pins = folder / "pins.txt", "\n".join((sys.version, *environment.packages))
    if not stamp.exists() or stamp.read_text() != pins:
        print(f"Installing {' '.join(environment.packages)}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for step in steps:
            done = subprocess.run(step, capture_output=True, text=True)
            if done.returncode:
                raise BenchmarkError(f"could not install {environment.name}:\n{done.stderr.strip()}")
        stamp.write_text(pins)
    return runner
