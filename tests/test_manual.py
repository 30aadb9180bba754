"""The manual names what exists, and all that is public."""

import ast
import dataclasses
import re
import typing
from pathlib import Path

import autopar
from autopar.ir.options import CHOICES, SWITCHES, Options
from autopar.options import PlanOptions

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs/reference.md").read_text()
    assert not [name for name in autopar.__all__ if f"`autopar.{name}" not in text]


def test_troubleshooting_quotes_messages_that_exist():
    nodes = (node for path in ROOT.glob("autopar/**/*.py") for node in ast.walk(ast.parse(path.read_text())))
    strings = "\n".join(x.value for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str))
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    quotes = [quote for cell in cells for quote in re.findall(r"`(.*?)`", cell)]
    assert len(quotes) > 30 and not [quote for quote in quotes if quote not in strings]


def test_an_editor_shows_the_options_that_there_are():
    shown = typing.get_type_hints(PlanOptions)
    assert shown.keys() == {field.name for field in dataclasses.fields(Options)} - {"outside"} | {*SWITCHES}
    for name in CHOICES.keys() - {"inference"}:
        assert set(re.findall(r"'([\w-]+)'", str(shown[name]))) == set(CHOICES[name]) - {None}
