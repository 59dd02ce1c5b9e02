"""The manual stays short, its links lead somewhere, and its commands have the real flags."""

import re
import shlex
from pathlib import Path

import pytest

from fastweight._cli.app import _build_app

ROOT = Path(__file__).parents[1]
FLAGS = ROOT / "docs" / "flags.md"
MANUAL = [ROOT / "README.md", *sorted(set((ROOT / "docs").glob("*.md")) - {FLAGS})]
MOST_WORDS = 20_000

CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def read(page):
    return page.read_text("utf-8")


def prose(page):
    return CODE_BLOCK.sub("", read(page))


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [target for target in targets if "://" not in target]


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.is_file() and (not anchor or anchor in anchors(target))


def commands(page):
    """The arguments of each `fastweight` in a shell block, or with flags in a sentence."""
    scripts = [code for language, code in CODE_BLOCK.findall(read(page)) if language == "sh"]
    lines = "".join(scripts).replace("\\\n", "").splitlines()
    lines += [code for code in re.findall(r"`([^`]+)`", prose(page)) if " --" in code]
    found = re.findall(r"(?:^| )fastweight ([^|&#\n]+)", "\n".join(lines), re.MULTILINE)
    return [shlex.split(arguments) for arguments in found]


def test_the_manual_keeps_to_its_length():
    words = {page.name: len(read(page).split()) for page in MANUAL}
    assert sum(words.values()) <= MOST_WORDS, words


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    assert [link for link in links(page) if not resolves(page, link)] == []


def test_the_readme_links_to_every_page():
    readme, *pages = MANUAL
    assert {*pages, FLAGS} <= {ROOT / link for link in links(readme)}


def test_commands_parse():
    every = [arguments for page in MANUAL for arguments in commands(page)]
    assert len(every) > 30
    app = _build_app([])
    for arguments in every:
        app.parse_args(arguments, exit_on_error=False, print_error=False)
