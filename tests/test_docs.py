"""The manual keeps up with the code."""

import re
from pathlib import Path

import pytest

from nbmem import options
from nbmem.kernel.settings import NbMem

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_each_finding_code_has_a_section_and_is_in_the_index():
    source = "".join(path.read_text() for path in (ROOT / "nbmem").rglob("*.py"))
    codes = set(re.findall(r'Finding\(\s*(?:code=)?"([a-z-]+)"', source))
    sections = {
        code for page in PAGES for code in re.findall(r"(?m)^### `(.*)`$", page.read_text())
    }
    indexed = set(re.findall(r"\[`([a-z-]+)`\]", (ROOT / "docs/findings.md").read_text()))

    assert len(codes) > 40
    assert codes <= sections == indexed


def test_the_reference_has_every_command_and_setting():
    reference = (ROOT / "docs/reference.md").read_text()

    assert [name for name in options.magic_commands() if f"%nbmem {name}" not in reference] == []
    assert [name for name in NbMem.class_own_traits() if f"`{name}`" not in reference] == []
