"""The manual's examples run, its links lead somewhere, and its tables are the stored results."""

import re
import shlex
from pathlib import Path

import pytest

from bench import report
from fastpoi import Config, cli
from fastpoi.data.options import ReadOptions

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


def settings_table(page, first_cell):
    """Each setting that a table's first column names, with the other cells of its row and its index in them."""
    table = (ROOT / "docs" / page).read_text().partition(f"| {first_cell} |")[2].partition("\n\n")[0]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]
    return {name: (row[1:], i) for row in rows for i, name in enumerate(re.findall(r"`(\w+)`", row[0]))}


def test_the_manual_has_every_setting_with_its_default():
    listed = settings_table("models.md", "Setting")
    configs = [Config(model=name) for name in ("msan-plus", "msan", "bilstm", "custom")]
    assert listed.keys() == set().union(*(config.names() for config in configs)) - {"model", *ReadOptions.names()}
    for name, (cells, index) in listed.items():
        for config, cell in zip(configs[:3], cells, strict=False):
            values = (cell or cells[0]).replace("`", "").split(", ")
            value = values[min(index, len(values) - 1)].replace(",", "")
            value = None if value == "none" and getattr(config, name) is None else value
            assert (
                value == "-" if name not in config.names() else Config(model=config.model, **{name: value}) == config
            ), name
    reading = set(re.findall(r"`(\w+)`|--set (\w+)=|--(\w+)", (ROOT / "docs" / "data.md").read_text()))
    assert set(ReadOptions.names()) <= set(map("".join, reading))
