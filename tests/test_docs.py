"""The manual's examples run, its links lead somewhere, and its tables are the stored results."""

import re
import shlex
from pathlib import Path

import pytest

from bench import report
from fastpoi import Config, cli
from fastpoi.data.options import ReadOptions
from tests.cities import EVERY_MODEL, MODELS, PUBLISHED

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


def has_default(config, name, cells, index, column):
    values = cells[column].replace("`", "").split(", ")
    value = values[min(index, len(values) - 1)].replace(",", "")
    if name not in config.names():
        return value == "-"
    value = None if value == "none" and getattr(config, name) is None else value
    return Config(model=config.model, **{name: value}) == config


def test_the_manual_has_every_setting_with_its_default():
    """An empty cell, or none, means the value of msan-plus."""
    main, published = settings_table("models.md", "Setting"), settings_table("baselines.md", "Setting")
    names = set().union(*(Config(model=model).names() for model in (*EVERY_MODEL, "custom")))
    assert main.keys() | published.keys() == names - {"model", *ReadOptions.names()}
    for listed, models in ((main, MODELS), (published, PUBLISHED)):
        for column, config in enumerate(Config(model=model) for model in models):
            for name in listed.keys() | (main.keys() & config.names()):
                cells, index = listed.get(name, ([""] * len(models), 0))
                shown = (cells, index, column) if cells[column] else (*main[name], 0)
                assert has_default(config, name, *shown), (config.model, name)
    reading = set(re.findall(r"`(\w+)`|--set (\w+)=|--(\w+)", (ROOT / "docs" / "data.md").read_text()))
    assert set(ReadOptions.names()) <= set(map("".join, reading))
