import csv
import re
import shlex

from tests.support.fleet import ROOT


def test_the_readmes_job_runs_with_the_readmes_command(fleet):
    readme = (ROOT / "README.md").read_text()
    (fleet.folder / "words.py").write_text(re.search(r"```python\n(.*?)```", readme, re.S)[1])
    (fleet.folder / "docs").mkdir()
    (fleet.folder / "docs/a.md").write_text("one two three")
    command = shlex.split(re.search(r"^fanout (run .*)", readme, re.M)[1])

    assert fleet.run(*command, FANOUT_DATABASE_URL=None, FANOUT_APP=None).returncode == 0
    with (fleet.folder / "words.csv").open(encoding="utf-8-sig") as file:
        assert [(row["key"], row["words"]) for row in csv.DictReader(file)] == [("a.md", "3")]
