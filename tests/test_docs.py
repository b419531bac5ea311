"""The manual's examples run, its links lead somewhere, and its tables are the stored results."""

import re
import shlex
from pathlib import Path

import pytest

from bench import report
from fastpoi import cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Python blocks, and the `fastpoi` lines of shell blocks, in order."""
    for language, block in re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            yield block
        else:
            yield from (
                shlex.split(line, comments=True)[1:] for line in block.splitlines() if line.startswith("fastpoi ")
            )


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for example in examples(page):
        if isinstance(example, str):
            exec(compile(example, str(page), "exec"), names)
        else:
            assert not cli.app(example, standalone_mode=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_tables_are_current(page):
    text = page.read_text()
    assert [link for link in re.findall(r"\]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()] == []
    assert report.filled(text) == text, "run `make report`"


def test_every_setting_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in vars(cli.fastpoi.Config()) if name not in manual] == []
