"""A `~` that the shell has left alone means the home folder."""

import pytest
import typer
from typer.testing import CliRunner

from fanout_core import files
from fanout_core.cli import options
from fanout_core.documents.folders import list_folder, locate
from fanout_core.model.errors import PermanentError


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.txt").write_text("one")
    return tmp_path


def test_in_a_folder_of_documents(home):
    assert list(list_folder("~", remote=False)) == [("a.txt", home / "a.txt", True)]


def test_not_under_a_documents_root(home):
    with pytest.raises(PermanentError, match=r"~/a\.txt does not exist"):
        locate("~/a.txt", home)


def test_in_a_file_of_items(home):
    assert [item.data for item in files.read_items("~/a.txt")] == ["one"]


def test_in_the_file_of_results(home):
    cli, seen = typer.Typer(), []

    @cli.command()
    def command(out: options.Out = None):
        seen.append(out)

    for arguments in (["--out=~/a.csv"], ["--out=~a.csv"], []):
        CliRunner().invoke(cli, arguments, catch_exceptions=False)
    assert seen == [str(home / "a.csv"), "~a.csv", None]
