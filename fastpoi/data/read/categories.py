"""The category list, and its parents from a column, Foursquare's tree or a two-column table."""

import json
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastpoi.data.checkins import Categories
from fastpoi.data.options import ReadOptions
from fastpoi.data.pois import commonest
from fastpoi.data.read.cells import Labels, as_labels, look_up, merge_labels
from fastpoi.data.read.columns import CATEGORY_ROLES, SPLIT_ROLES, assign_roles, listed, simplified, spoken
from fastpoi.data.read.delimited import open_bytes, open_text
from fastpoi.data.read.sources import Source, existing_file, open_table
from fastpoi.data.text import quoted
from fastpoi.errors import InputError

MAX_CATEGORIES = 100_000
MAX_DEPTH = 20
MAX_TREE_CHARACTERS = 20_000_000
_TOO_DEEP = f"categories are nested more than {MAX_DEPTH} deep, which is the limit"
_TOO_MANY = f"more than {MAX_CATEGORIES:,} categories, which is the limit"


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


@dataclass(frozen=True)
class Hierarchy:
    by_id: dict[str, tuple[str, str]]  # to the name and the top-level ancestor
    by_name: dict[str, set[str]]  # folded, to the top-level ancestors of all categories of that name

    def add(self, identifier: str, name: str, top: str) -> None:
        self.by_id[identifier] = name, top
        self.by_name.setdefault(_folded(name), set()).add(top)
        if len(self.by_id) > MAX_CATEGORIES:
            raise InputError(_TOO_MANY)

    def find(self, identifier: str, name: str) -> tuple[str, str | None]:
        """A category's name and parent. A name under several parents gives none."""
        if identifier in self.by_id:
            known_name, top = self.by_id[identifier]
            return (known_name if name == identifier else name), top
        tops = self.by_name.get(_folded(name), set())
        return name, (next(iter(tops)) if len(tops) == 1 else None)


def read_hierarchy(source: Source, options: ReadOptions) -> Hierarchy:
    if isinstance(source, str | PathLike) and ".json" in map(str.lower, Path(source).suffixes[-2:]):
        return _read_tree(existing_file(source))
    return _read_pairs(source, options)


def _read_tree(path: Path) -> Hierarchy:
    with open_text(partial(open_bytes, path), None) as file:
        text = file.read(MAX_TREE_CHARACTERS + 1)
    if len(text) > MAX_TREE_CHARACTERS:
        raise InputError(f"longer than {MAX_TREE_CHARACTERS:,} characters, which is the limit for a category tree")
    try:
        tree = json.loads(text)
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except ValueError as error:
        raise InputError(f"not valid JSON: {error}") from None
    for wrapper in ("response", "categories"):  # as Foursquare's API returns it
        tree = tree.get(wrapper, tree) if isinstance(tree, dict) else tree
    hierarchy = Hierarchy({}, {})

    def walk(nodes: Any, top: str | None, depth: int) -> None:
        if not isinstance(nodes, list) or not all(
            isinstance(n, dict) and isinstance(n.get("name"), str) for n in nodes
        ):
            raise InputError('not a category tree: expected a list of {"id": ..., "name": ..., "categories": [...]}')
        if nodes and depth > MAX_DEPTH:
            raise InputError(_TOO_DEEP)
        for node in nodes:
            name = node["name"].encode(errors="replace").decode().strip()
            hierarchy.add(str(node.get("id", f"{top}/{name}")), name, top or name)
            walk(node.get("categories") or [], top or name, depth + 1)

    walk(tree, None, 1)
    return hierarchy


def _read_pairs(source: Source, options: ReadOptions) -> Hierarchy:
    table = open_table(source, ReadOptions(encoding=options.encoding), ())
    roles = assign_roles(table, CATEGORY_ROLES, ReadOptions())
    child, parent = roles.get("category_id", roles.get("category")), roles.get("parent_category")
    filled = [i for i, name in enumerate(table.names) if name and any(table.sample(i))]
    if not filled:
        raise InputError("it has no categories")
    if len(filled) == 2 and (child is None or parent is None):
        child = next(i for i in filled if i != parent) if child is None else child
        parent = next(i for i in filled if i != child)
    if child is None or parent is None:
        raise InputError(f"expected two columns, category and parent_category, but found: {listed(table.names)}")
    label = roles.get("category", child)
    parents: dict[str, str] = {}
    names: dict[str, str] = {}
    rows = 0
    for batch in table.batches((child, label, parent)):
        rows += len(batch.lines) + len(batch.ragged)
        if rows > MAX_CATEGORIES:
            raise InputError(_TOO_MANY)
        for line, fields, text in batch.ragged:
            if parents or not len(batch.lines) or line > batch.lines[0]:  # above the first row, it is a title
                raise InputError(f"line {line:,} has {fields} fields, not {len(table.names)}: {quoted(text)}")
        for key, name, above in zip(*(_texts(as_labels(batch.cells[i])) for i in (child, label, parent)), strict=True):
            names[key] = name or key
            if key and parents.setdefault(key, above or key) != (above or key):
                raise InputError(f"{quoted(key)} has two parents, {quoted(parents[key])} and {quoted(above)}")
    hierarchy = Hierarchy({}, {})
    for key in parents:
        top = key
        for _ in range(MAX_DEPTH - 1):
            top = parents.get(top, top)
        if parents.get(top, top) != top:
            raise InputError(f"the parents of {quoted(key)} go round in a circle, or {_TOO_DEEP}")
        hierarchy.add(key, names[key], names.get(top, top))
    return hierarchy


def _texts(labels: Labels) -> list[str]:
    return look_up(np.array(labels.values.to_pylist(), object), labels.codes, "").tolist()  # type: ignore[arg-type]


def category_key(labels: Mapping[str, Labels]) -> Labels | None:
    """The column that tells categories apart: the id, else the name, else the parent as the only level."""
    key, names = next((labels[role] for role in CATEGORY_ROLES if role in labels), None), labels.get("category")
    if key is None or names is None or not (nameless := (key.codes < 0) & (names.codes >= 0)).any():
        return key
    # A row with only a name gets the id that other rows give that name, or else goes by the name.
    usual = commonest(names.codes[names.codes >= 0], key.codes[names.codes >= 0], len(names.values))
    own = np.where(usual >= 0, usual, len(key.values) + np.arange(len(usual), dtype=np.int32))
    codes = np.where(nameless, own[names.codes], key.codes)
    return merge_labels([Labels(codes, pa.concat_arrays([key.values, names.values]))])


def read_labels(cells: Mapping[str, pa.Array], names: Mapping[str, str]) -> dict[str, Labels]:
    """The columns of ids and names among `cells`. Both are by role."""
    labels = {
        role: as_labels(cells[role], spoken(role) if role in ("user", "poi", "category_id") else None)
        for role in ("user", "poi", "name", *CATEGORY_ROLES, *SPLIT_ROLES)
        if role in cells
    }
    if "category" in labels and simplified(names["category"]).endswith("categories"):  # a list, as Yelp writes it
        first = pc.replace_substring_regex(labels["category"].values, r"^[\[\s'\"]*(.*?)[\]\s'\"]*(?:[,;|].*)?$", r"\1")
        named = as_labels(first)
        labels["category"] = Labels(look_up(named.codes, labels["category"].codes), named.values)
    return labels


def build_categories(labels: Mapping[str, Labels], hierarchy: Hierarchy | None) -> Categories:
    """`labels` are merged columns by role. A category with several names or parents gets the commonest."""
    key = category_key(labels)
    if key is None:
        if hierarchy is not None:
            raise InputError("no category column for --categories to apply to; name it with --set category_column=NAME")
        return Categories([], [], np.empty(0, np.int32), [])
    if len(key.values) > MAX_CATEGORIES:
        raise InputError(f"{_TOO_MANY}; name another column with --set category_column=NAME, or none")
    ids: list[str] = key.values.to_pylist()

    def usual(role: str) -> list[str]:
        column = labels.get(role)
        if column is None or column is key:
            return [""] * len(ids)
        # Rows with no category make up one more group.
        return _texts(Labels(commonest(key.codes % (len(ids) + 1), column.codes, len(ids) + 1)[:-1], column.values))

    names = [name or identifier for name, identifier in zip(usual("category"), ids, strict=True)]
    parents = usual("parent_category")
    if hierarchy is not None and ids:
        found = [hierarchy.find(identifier, name) for identifier, name in zip(ids, names, strict=True)]
        if not any(top for _, top in found):
            raise InputError(f"none of its categories, such as {quoted(ids[0])}, is in the --categories file")
        names = [name for name, _ in found]
        parents = [top or parent for (_, top), parent in zip(found, parents, strict=True)]
    parent_names = sorted(set(parents) - {""})
    index = {name: i for i, name in enumerate(parent_names)}
    return Categories(ids, names, np.array([index.get(name, -1) for name in parents], np.int32), parent_names)
