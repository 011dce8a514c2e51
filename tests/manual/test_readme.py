import csv
import re
import shlex

from tests.manual import stand_ins
from tests.manual.pages import save_files
from tests.support.fleet import ROOT
from tests.support.llm import MockLLM, completion


def test_the_readmes_job_runs_with_the_readmes_command(fleet):
    save_files(fleet.folder, "README.md")
    (fleet.folder / "papers.csv").write_text(stand_ins.FILES["papers.csv"])
    [line] = re.findall(r"^fanout (run .*)", (ROOT / "README.md").read_text(), re.M)
    assert line in (ROOT / "README.zh-CN.md").read_text()

    with MockLLM(model="gpt-6-luna") as llm:
        llm.script += [completion("short")] * 2
        settings = {"OPENAI_BASE_URL": llm.url, "OPENAI_API_KEY": llm.key, "FANOUT_DATABASE_URL": None}
        assert fleet.run(*shlex.split(line), "--processes=1", **settings).returncode == 0
    with (fleet.folder / "summaries.csv").open(encoding="utf-8-sig") as file:
        assert [(row["doi"], row["result"]) for row in csv.DictReader(file)] == [
            ("10.1/a", "short"),
            ("10.1/b", "short"),
        ]
