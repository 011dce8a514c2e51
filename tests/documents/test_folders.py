"""Listing a folder, and staying inside the documents root."""

import os
from pathlib import Path

import pytest

from fanout_core.documents.folders import documents_root, list_folder, locate
from fanout_core.model.errors import PermanentError
from fanout_core.model.settings import load_settings
from fanout_core.testing import call_handler
from fanout_workers import extract_documents


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("text")


def keys(folder):
    return [key for key, _, is_document in list_folder(str(folder), remote=False) if is_document]


def test_documents_are_listed_in_a_stable_order_without_clutter(tmp_path):
    wanted = ["B.PDF", "a.txt", "文.md", "a/z.pdf", "a/deep/x.pdf", "b.pdf/inner.txt"]
    clutter = ["._a.pdf", ".git/a.txt", "__MACOSX/a.pdf", "~$a.txt", "Thumbs.db"]
    others = ["a.pdf.bak", "photo.gif"]
    make(tmp_path, *reversed(wanted), *clutter, *others)
    listed = list(list_folder(str(tmp_path), remote=False))
    assert [each for each in listed if each[2]] == [(name, tmp_path / name, True) for name in wanted]
    assert [key for key, _, is_document in listed if not is_document] == others


def test_a_relative_folder_gives_absolute_paths(tmp_path, monkeypatch):
    make(tmp_path, ".hidden/a.pdf")
    monkeypatch.chdir(tmp_path)
    assert list(list_folder(".hidden/", remote=False)) == [("a.pdf", tmp_path / ".hidden/a.pdf", True)]


def test_listing_streams(tmp_path):
    make(tmp_path, "a/1.pdf", "b/2.pdf")
    listing = list_folder(str(tmp_path), remote=False)
    next(listing)
    make(tmp_path, "b/3.pdf")
    assert [key for key, _, _ in listing] == ["b/2.pdf", "b/3.pdf"]


def test_links_are_followed_and_each_folder_is_listed_once(tmp_path):
    make(tmp_path, "docs/real/a.pdf", "elsewhere/b.pdf", "neighbour.pdf")
    links = {"alias": "real", "far": "../elsewhere", "far2": "../elsewhere", "real/loop": "..", "up": ".."}
    links |= {"copy.pdf": "real/a.pdf", "broken.pdf": "gone", "self.pdf": "self.pdf"}
    for name, target in links.items():
        (tmp_path / "docs" / name).symlink_to(target)
    assert keys(tmp_path / "docs") == ["broken.pdf", "copy.pdf", "self.pdf", "real/a.pdf", "far/b.pdf"]
    for name, reason in [("broken.pdf", "does not exist"), ("self.pdf", "symbolic links")]:
        with pytest.raises(PermanentError, match=reason):
            locate(str(tmp_path / "docs" / name), None)


def test_awkward_names_get_valid_unique_keys(tmp_path):
    deep = "/".join(["文" * 80] * 5)
    names = [os.fsdecode(b"caf\xe9.pdf"), os.fsdecode(b"caf\xe8.pdf"), "caf\ufffd.pdf", "line\nbreak.pdf"]
    names += [f"a/{deep}/x.pdf", f"b/{deep}/x.pdf"]
    make(tmp_path, *names)
    listed = {key: path for key, path, _ in list_folder(str(tmp_path), remote=False)}
    assert sorted(listed.values()) == sorted(tmp_path / name for name in names)
    assert all(len(key.encode()) <= 1024 and ".pdf" in key for key in listed)


def test_a_folder_that_cannot_be_listed_is_one_item(tmp_path, monkeypatch):
    make(tmp_path, "locked/a.pdf", "open/b.pdf")
    scandir = os.scandir

    # Permissions do not bind root, whom the tests may run as.
    def refuse_locked(path):
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refuse_locked)
        assert keys(tmp_path) == ["locked", "open/b.pdf"]
        with pytest.raises(PermanentError, match="Permission denied"):
            keys(tmp_path / "locked")


@pytest.mark.parametrize(
    ("name", "reason"),
    [("gone", "gone does not exist"), ("a.pdf", "Not a directory"), ("a\0", "possible"), ("n" * 300, "too long")],
)
def test_a_bad_folder_is_permanent(tmp_path, name, reason):
    make(tmp_path, "a.pdf")
    with pytest.raises(PermanentError, match=reason):
        keys(tmp_path / name)


@pytest.fixture
def root(tmp_path, monkeypatch):
    make(tmp_path, "root/in/a.pdf", "root-private/secret.pdf")
    links = {"out": "../root-private", "out.pdf": "../root-private/secret.pdf", "ok.pdf": "in/a.pdf", "loop": "loop"}
    for name, target in links.items():
        (tmp_path / "root" / name).symlink_to(target)
    (tmp_path / "mount").symlink_to("root")
    monkeypatch.setenv("FANOUT_DOCUMENTS_ROOT", str(tmp_path / "mount"))
    return documents_root(load_settings(), remote=True)


def test_paths_inside_the_root_are_found(root):
    for given in ("in/a.pdf", "in/../ok.pdf", f"{root}/in/a.pdf", f"{root.parent}/mount/in/a.pdf"):
        assert locate(given, root).samefile(root / "in/a.pdf")
    assert keys("in") == ["a.pdf"]


@pytest.mark.parametrize(
    "given", ["..", "../root-private/secret.pdf", "../gone", "{root}-private", "out", "out/secret.pdf", "out.pdf"]
)
def test_paths_outside_the_root_are_refused(root, given):
    with pytest.raises(PermanentError, match="outside FANOUT_DOCUMENTS_ROOT"):
        locate(given.format(root=root), root)


def test_a_loop_does_not_hide_a_link_out_of_the_root(root):
    with pytest.raises(PermanentError):
        locate("loop/../out.pdf", root)


def test_a_link_out_of_the_root_is_an_item_and_is_not_entered(root):
    assert keys(".") == ["ok.pdf", "out.pdf", "in/a.pdf", "out"]


def test_a_remote_task_reads_an_upload_with_no_root_and_nothing_beside_it(tmp_path, monkeypatch):
    make(tmp_path, "uploads/1/0.txt", "secret.txt")
    monkeypatch.setenv("FANOUT_UPLOADS", str(tmp_path / "uploads"))
    assert call_handler(extract_documents, f"{tmp_path}/uploads/1/0.txt", remote=True).result["text"] == "text"
    with pytest.raises(PermanentError, match="FANOUT_DOCUMENTS_ROOT"):
        call_handler(extract_documents, f"{tmp_path}/uploads/../secret.txt", remote=True)


def test_a_remote_task_needs_a_root_that_exists(tmp_path, monkeypatch):
    monkeypatch.setenv("FANOUT_DOCUMENTS_ROOT", "")
    assert documents_root(load_settings(), remote=False) is None
    with pytest.raises(PermanentError, match=r"over HTTP .* FANOUT_DOCUMENTS_ROOT"):
        documents_root(load_settings(), remote=True)
    monkeypatch.setenv("FANOUT_DOCUMENTS_ROOT", str(tmp_path / "gone"))
    with pytest.raises(PermanentError, match=r"FANOUT_DOCUMENTS_ROOT .* not a folder"):
        documents_root(load_settings(), remote=False)
