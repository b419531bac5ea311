"""Imports run one way, and models use only what is public."""

import ast
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
FLOORS = [
    {"cli"},
    {"plots", "training", "integrations"},
    {"runs"},
    {"evaluation"},
    {"models"},
    {"nn"},
    {"ops"},
    {"kernels"},
    {"data"},
]


def imports(*paths):
    for path in (file for own in paths for file in ([own] if own.is_file() else own.rglob("*.py"))):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fastpoi"):
                yield from ((node.module, alias.name) for alias in node.names)


def test_imports_run_one_way():
    for number, floor in enumerate(FLOORS):
        for name in floor:
            source = {"cli": ROOT / "fastpoi" / "cli.py", "kernels": ROOT / "kernels"}.get(
                name, ROOT / "fastpoi" / name
            )
            used = {f"{module}.{what}".split(".")[1] for module, what in imports(source)}
            assert used and not used & (set().union(*FLOORS[: number + 1]) - {name}), name


def test_models_use_only_public_and_documented_modules():
    reference = (ROOT / "docs" / "reference.md").read_text()
    for module, name in imports(ROOT / "fastpoi" / "models"):
        assert not module.startswith(("fastpoi.ops", "fastpoi.kernels")), module
        if module == "fastpoi" or module.startswith("fastpoi.nn"):
            assert module in reference and re.search(rf"\b{name}\b", reference), (module, name)


def test_every_folder_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "fastpoi").rglob("__init__.py")}
    assert set(listed) == found | {"fastpoi.kernels"}
