"""Checks on the repository itself: its generated files and its links."""

import re

import yaml

from harness.program import run
from harness.specs import CHART, ROOT
from tools.generate import generated_files


def test_generated_files_match_the_code():
    generated = generated_files()
    assert generated
    assert [path for path, text in generated.items() if path.read_text() != text] == [], "run `make generate`"


def test_the_command_prints_the_charts_crds():
    printed = {each["metadata"]["name"]: each for each in yaml.load_all(run("crds").stdout, yaml.CSafeLoader)}
    committed = [yaml.load(path.read_text(), yaml.CSafeLoader) for path in (CHART / "crds").iterdir()]
    assert printed == {each["metadata"]["name"]: each for each in committed}


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^-\w ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_between_documents_leads_to_a_file_and_to_its_heading():
    links = [
        (page.parent / file if file else page, anchor)
        for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert any(anchor for _, anchor in links)
    assert [file for file, _ in links if not file.exists()] == []
    assert [f"{file.name}#{anchor}" for file, anchor in links if anchor and anchor not in anchors_of(file)] == []
