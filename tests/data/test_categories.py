import json

import pytest

from fastpoi.errors import InputError


def visits(columns, *cells):
    return f"user,poi,time,lat,lon,{columns}\n" + "".join(f"u,p,1709280000,1,2,{cell}\n" for cell in cells)


def parents(checkins):
    categories = checkins.categories
    names = [*categories.parent_names, None]
    return {name: names[parent] for name, parent in zip(categories.names, categories.parent, strict=True)}


def node(identifier, name, *children):
    return {"id": identifier, "name": name, "categories": list(children)}


TREE = [
    node("1", "Eating", node("2", "Noodles", node("3", "Soba")), node("4", "Kiosk")),
    node("5", "Buying", node("6", "Kiosk")),
]


@pytest.mark.parametrize("tree", [TREE, {"response": {"categories": TREE}}])
def test_a_tree_gives_top_levels_by_id(read, save, tree):
    checkins, report = read(visits("category_id", 1, 3, 6, 9), categories=save(json.dumps(tree), ".json"))
    assert parents(checkins) == {"Eating": "Eating", "Soba": "Eating", "Kiosk": "Buying", "9": None}
    assert "no parent for 1 of the categories" in report.lines(short=True)[-1]


def test_a_name_under_several_parents_gets_none(read, save):
    checkins, _ = read(visits("category", "SOBA", "Kiosk"), categories=save(json.dumps(TREE), ".json"))
    assert parents(checkins) == {"SOBA": "Eating", "Kiosk": None}


@pytest.mark.parametrize(
    "table",
    [
        "Soba,Eating\nKiosk,Buying\n",
        "category,parent\nSoba,Noodles\nNoodles,Eating\nEating,\nKiosk,Buying\n",
        "Parent category;Name\nEating;Soba\nBuying;Kiosk\n",
        "Our categories\n\nCategory\tSubcategory\nEating\tSoba\nBuying\tKiosk\n",
        "category_id,category_name,parent_id\n1,Eating,\n2,Buying,\n3,Soba,1\n4,Kiosk,2\n",
    ],
)
def test_a_table_gives_parents(read, table):
    checkins, _ = read(visits("category", "Soba", "Kiosk"), categories=table)
    assert parents(checkins) == {"Soba": "Eating", "Kiosk": "Buying"}


@pytest.mark.parametrize("columns", ["category,parent_category", "subcategory,category"])
def test_a_column_gives_the_commonest_parent(read, columns):
    checkins, _ = read(visits(columns, "Soba,Buying", "Soba,Eating", "Soba,Eating", "Kiosk,", ",Buying"))
    assert parents(checkins) == {"Soba": "Eating", "Kiosk": None}


def nested(depth):
    return '[{"name": "x", "categories": ' * depth + "[]" + "}]" * depth


@pytest.mark.parametrize(
    ("content", "suffix", "message"),
    [
        (nested(21), ".json", "more than 20 deep"),
        (nested(50_000), ".json", "more than 20 deep"),
        ("[{", ".json", "not valid JSON"),
        ('{"Soba": 1}', ".json", "not a category tree"),
        ("Soba,Eating\nEating,Soba\n", ".csv", "circle"),
        ("Soba,Eating\nSoba,Buying\n", ".csv", "two parents"),
        ("Soba,Eating\nKiosk,Buying\nInn,Bed,Board\n", ".csv", "line 3 has 3 fields"),
        ("Soba\n", ".csv", "expected two columns"),
        ("", ".csv", "no categories"),
        ("Tea,Drinking\n", ".csv", "none of its categories, such as 'Soba'"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unusable_hierarchy_is_refused(read, save, content, suffix, message):
    with pytest.raises(InputError, match=message):
        read(visits("category", "Soba"), categories=save(content, suffix))


def test_a_hierarchy_without_a_category_column_is_refused(read):
    with pytest.raises(InputError, match="no category column"):
        read(visits("note", "x"), categories="Soba,Eating\n")
