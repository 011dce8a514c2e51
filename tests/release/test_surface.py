"""A program written against a release keeps working, and the docs name all that is public."""

import re

import fanout_core
from tests.release import surface
from tests.support.fleet import ROOT


def test_the_public_surface_only_grows(app):
    pinned, current = set(surface.PINNED.read_text().splitlines()), surface.surface(app)
    assert sorted(pinned - current) == [], "these were released: removing or changing one breaks users' programs"
    assert sorted(current - pinned) == [], "new: if they are meant to be public, run python -m tests.release.surface"


def test_the_reference_pages_name_everything():
    def missing(page, names):
        text = (ROOT / "docs" / page).read_text()
        return sorted({name for name in names if not re.search(rf"{re.escape(name)}\b", text)})

    commands = [line.removeprefix("command ").partition(" = ")[0] for line in surface.commands()]
    flags = [line.split()[-1] for line in commands if " --" in line]
    assert (
        missing(
            "commands.md",
            [line for line in commands if not re.search(r" (--.*|job|task_id|name|keys?|other|values)$", line)],
        )
        == []
    )
    assert missing("commands.md", flags) == []
    assert missing("settings.md", [line.split()[1] for line in surface.settings()]) == []
    assert missing("python.md", fanout_core.__all__) == []
