"""A command that lacks an extra names it in one line."""

import os
import subprocess
import sys


def test_the_demo_without_the_documents_extra(url, tmp_path):
    program = "import sys; sys.modules['pypdfium2'] = None; from fanout_core.cli import main; main()"
    environment = {**os.environ, "FANOUT_DATABASE_URL": url, "TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", program, "demo"], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stderr == "error: pypdfium2 is not installed: pip install 'fanout-core[documents]'\n"
    assert done.returncode == 1
    assert not list(tmp_path.glob("fanout-demo-*"))
