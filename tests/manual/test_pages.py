"""The pages' links and commands exist, and the index leaves no page out."""

import re
import subprocess

from tests.manual.pages import PAGES, name_of, without_blocks
from tests.release import surface
from tests.support.fleet import ROOT

NAMING = ["CHANGELOG.md", "Makefile", "examples", "fanout_core", "helm", "migrations", "workers"]


def links(page):
    """Each relative link, as a path and an anchor."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", without_blocks(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", without_blocks(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{name_of(page)}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_page_and_heading_that_is_named_outside_the_manual_exists():
    """The changelog, the alerts, the chart and comments name them."""
    found = subprocess.run(
        ["grep", "-rIohE", r"\bdocs/[A-Za-z-]+\.md(#[a-z0-9-]+)?", *NAMING], cwd=ROOT, capture_output=True, text=True
    )
    named = {name.partition("#")[::2] for name in found.stdout.split()}
    assert len(named) > 20
    assert [
        (page, anchor)
        for page, anchor in sorted(named)
        if not (ROOT / page).exists() or (anchor and anchor not in anchors(ROOT / page))
    ] == []


def test_the_index_lists_every_page_and_none_is_long():
    index = ROOT / "docs/README.md"
    listed = {target for target, _ in links(index)} | {index}
    assert [page.name for page in PAGES if page.parent == index.parent and page not in listed] == []
    assert [page.name for page in PAGES if len(page.read_text().splitlines()) > 350] == []


def test_every_command_and_option_that_a_page_shows_exists():
    known = {line.removeprefix("command ").partition(" = ")[0] for line in surface.commands()}
    unknown = []
    for page in PAGES:
        for line in re.findall(r"(?:^|`|\| |-- )fanout ([a-z][^`#\n]*)", page.read_text(), re.MULTILINE):
            first, *rest = line.split()
            command = f"fanout {first}"
            if rest and not rest[0].startswith("-") and f"{command} {rest[0]}" in known:
                command += f" {rest[0]}"
            used = [command, *(f"{command} {flag}" for flag in re.findall(r" (--[a-z-]+)", line))]
            unknown += [f"{name_of(page)}: {each}" for each in used if each not in known]
    assert unknown == []
