"""Which column is which: by the usual names, or by the publishers' layouts where there is no header."""

import re
import shlex
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from fastpoi.data.options import ReadOptions
from fastpoi.data.read.stamps import TIME_OF_DAY
from fastpoi.data.read.table import Table
from fastpoi.data.text import quoted, terminal_text
from fastpoi.data.zones import cell_zone
from fastpoi.errors import InputError

_PLACE = "(poi|venue|location|loc|place|item|business|spot|geo)"
_CATEGORY = "(category|categories|cat)"
_TIME = "(time|timestamp|datetime)"
_PARENT = "(parent|top|toplevel|main|root|super)"

# For each role, patterns of a simplified name. An earlier pattern beats a later one; two matches of one are a tie.
_NAMES = {
    "user": ("(user|entity|customer|person|visitor|member)id|uid|user", "username|customer|person|visitor|deviceid"),
    "poi": (f"{_PLACE}id|pid|poi|venue", "location|place|item|business|spot", f"{_PLACE}name"),
    "time": (
        f"(checkin)?(utc{_TIME}|{_TIME}utc)|utc",
        f"(checkin|visit|event|unix|epoch)?{_TIME}(s|ms|seconds)?|(checkedin|visited)at|ts|epoch|unix|timeofday",
        f"local{_TIME}|{_TIME}local",
        "createdat|when|start(ed)?(at|time)|arrival(time)?|(time(in)?)?min(ute)?s?|trackedat",
    ),
    "date": ("(checkin|visit|utc|local)?date(utc|local)?",),
    "latitude": (f"({_PLACE}|gps)?(latitude|lat)(deg|degrees)?",),
    "longitude": (f"({_PLACE}|gps)?(longitude|lon|lng|long)(deg|degrees)?",),
    "point": ("geom|geometry|wkt|point|center",),
    "offset": ("(utc|timezone|tz|time)offset(in)?(min|mins|minutes|hours|h|seconds|s)?", "timezone|tz", "zone|offset"),
    "name": (f"{_PLACE}(name|title)", "name"),
    "split": ("(data)?split(tag|name)?|partition", "part|subset|set"),
    "trajectory": ("(pseudo)?(session)?(trajectory|traj|trail)(id)?", "(session|sequence|trip)id"),
    "category_id": (f"{_PLACE}?(sub)?{_CATEGORY}id",),
    "category": (f"{_PLACE}?(sub|child){_CATEGORY}(name)?|child", f"{_PLACE}?{_CATEGORY}(name)?"),
    "parent_category": (
        f"{_PLACE}?({_PARENT}{_CATEGORY}|{_CATEGORY}(parent|group))(name)?",
        f"parent({_CATEGORY}?id)?",
    ),
}
_PATTERNS = {role: [re.compile(pattern) for pattern in patterns] for role, patterns in _NAMES.items()}
SPLIT_ROLES = ("split", "trajectory")
CHECKIN_ROLES = tuple(role for role in _NAMES if role not in SPLIT_ROLES)
CATEGORY_ROLES = ("category_id", "category", "parent_category")
POI_ROLES = ("poi", "latitude", "longitude", "point", "name", *CATEGORY_ROLES)


@dataclass(frozen=True)
class Layout:
    """The columns of a file with no header."""

    title: str
    names: tuple[str, ...]
    encoding: str | None = None


CHECKIN_LAYOUTS = (
    Layout(
        "Foursquare NYC and Tokyo (Latin-1)",
        ("user", "poi", "category_id", "category", "latitude", "longitude", "utc_offset", "utc_time"),
        "latin-1",
    ),
    Layout("SNAP", ("user", "time", "latitude", "longitude", "poi")),
    Layout("Foursquare global", ("user", "poi", "utc_time", "utc_offset")),
    Layout("user, POI, time", ("user", "poi", "time")),
)
POI_LAYOUTS = (
    Layout("Foursquare global POIs", ("poi", "latitude", "longitude", "category", "country")),
    Layout("POI, place, category", ("poi", "latitude", "longitude", "category")),
    Layout("POI, place", ("poi", "latitude", "longitude")),
)
_DEGREES = re.compile(r"[+\N{MINUS SIGN}-]?\d{1,3}([.,]\d+)?([eE][+-]?\d+)?")
_MINUTES = re.compile(r"[+-]?(0|\d\d?[05])([.,]0+)?")
_STAMP = re.compile(r".*\d:\d\d.*|\d+[-/.]\d+[-/.]\d+|\d{9,}(\.\d+)?")


def fits(layout: Layout, row: Sequence[str]) -> bool:
    """Whether a row has a time, degrees and an offset where the layout has them."""
    width = len(layout.names)
    return (
        len(row) >= width
        and not any(row[width:])
        and all(
            (not name.endswith("time") or _STAMP.fullmatch(cell))
            and (not name.endswith("itude") or _DEGREES.fullmatch(cell))
            and (not name.endswith("offset") or _MINUTES.fullmatch(cell))
            for name, cell in zip(layout.names, row, strict=False)
        )
    )


def simplified(name: str) -> str:
    """A name without its case, spaces and marks, or RecBole's `:token`."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r":(token|float)(_seq)?\s*$|[\W_]", "", name)


def column_setting(options: ReadOptions, role: str) -> str | None:
    return getattr(options, f"{role}_column", None)


def _candidates(names: Sequence[str], role: str) -> list[int]:
    """The columns that match the role's best pattern; `names` are simplified."""
    for pattern in _PATTERNS[role]:
        if found := [i for i, name in enumerate(names) if pattern.fullmatch(name)]:
            return found
    return []


def has_role(name: str) -> bool:
    """Whether a simplified name is one of the usual ones. A bare "name" may be anybody's."""
    return name != "name" and any(_candidates([name], role) for role in _NAMES)


def known_names(row: Sequence[str], options: ReadOptions) -> int:
    """How many roles the cells of a row name: the more, the more likely it is the header."""
    names = [simplified(cell) for cell in row]
    chosen = {role: column_setting(options, role) for role in CHECKIN_ROLES}
    return ("id" in names) + sum(
        bool(_candidates(names, role) or (name and not name.isdigit() and simplified(name) in names))
        for role, name in chosen.items()
    )


def listed(names: Sequence[str], limit: int = 20) -> str:
    shown = [terminal_text(name[:40]) for name in names if name]
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "")


def named_columns(names: Sequence[str], wanted: str) -> list[int]:
    """The columns of that very name, or else of that name in another spelling."""
    exact = [i for i, name in enumerate(names) if name == wanted]
    return exact or [i for i, name in enumerate(names) if simplified(name) == simplified(wanted) != ""]


def assign_roles(
    table: Table,
    roles: Collection[str],
    options: ReadOptions,
    strict: Collection[str] = (),
) -> dict[str, int]:
    """Role to column. A setting for a `strict` role must name a column."""
    names, simple = table.names, [simplified(name) for name in table.names]
    found: dict[str, list[int]] = {}
    for role in roles:
        wanted = column_setting(options, role)
        if wanted is None:
            continue
        if columns := named_columns(names, wanted):
            found[role] = columns
        elif role in strict and wanted.isdecimal() and 0 < int(wanted) <= len(names):
            found[role] = [int(wanted) - 1]
        elif wanted.lower() in ("", "none"):
            found[role] = []
        elif role in strict:
            raise InputError(f"{role}_column is {quoted(wanted)}, but the columns are: {listed(names)}")
    chosen = set(found)
    taken = {i for columns in found.values() for i in columns}
    free = ["" if i in taken else name for i, name in enumerate(simple)]
    # A blank column must not hide one that has something in it.
    filled = ["" if has_role(name) and table.is_blank(i) else name for i, name in enumerate(free)]
    for role in set(roles) - chosen:
        found[role] = _candidates(filled, role) or ([] if role in CATEGORY_ROLES else _candidates(free, role))
    found = {role: found[role] for role in roles}
    if found.get("latitude") and found.get("longitude"):
        found["point"] = []

    def some_cell(role: str, test: Callable[[str], object]) -> bool:
        return any(test(cell) for i in found[role] for cell in table.sample(i))

    if "offset" in found.keys() - chosen and all(simple[i] in ("zone", "offset") for i in found["offset"]):
        found["offset"] = found["offset"] if some_cell("offset", cell_zone) else []  # a zone may be a district
    if "date" in found:
        if not found["time"]:
            found["time"], found["date"] = found["date"], []
        elif found["date"] and "date" not in chosen and not some_cell("time", re.compile(TIME_OF_DAY, re.I).fullmatch):
            found["date"] = []
    if "parent_category" not in chosen and not found["parent_category"]:
        # Beside a subcategory, the plain category is the parent.
        others = ["" if i in found["category"] else name for i, name in enumerate(filled)]
        if any("sub" in simple[i] for i in found["category"]):
            found["parent_category"] = _candidates(others, "category")
    if "poi" in found and "user" not in found and "poi" not in chosen and "id" in free:
        by_id = [i for i in found["poi"] if simple[i].endswith("id")]
        found["poi"] = by_id or [free.index("id")]

    if "name" in found.keys() - chosen:
        found["name"] = [i for i in found["name"] if i not in found["poi"]][:1]

    for role, columns in found.items():
        if len(columns) > 1:
            tied = [names[i] for i in columns]
            choices = [shlex.quote(names[i][:40]) if tied.count(names[i]) == 1 else i + 1 for i in columns[:4]]
            settings = terminal_text(" or ".join(f"--set {role}_column={choice}" for choice in choices))
            raise InputError(f"several columns could be the {spoken(role)}: {listed(tied)}; add {settings}")
    assigned = {role: columns[0] for role, columns in found.items() if columns}
    if "point" in roles and "geoid" in simple and "coordinates" in simple and "latitude" not in assigned:
        assigned["point"] = simple.index("coordinates")  # LibCity's [longitude, latitude]
    return assigned


def spoken(role: str) -> str:
    return {"poi": "POI", "name": "POI name", "offset": "UTC offset"}.get(role, role.replace("_", " "))


def require_roles(names: Sequence[str], found: Collection[str], needed: Sequence[str]) -> None:
    missing = [role for role in needed if role not in found]
    if not missing:
        return
    if not any(names):
        raise InputError("it is empty")
    wanted = " or ".join(map(spoken, missing))
    if names[0] == "1":
        settings = " ".join(f"--set {role}_column=NUMBER" for role in missing)
        raise InputError(f"no header, and no known layout of {len(names)} columns; add a header line, or {settings}")
    settings = " ".join(f"--set {role}_column=NAME" for role in missing)
    raise InputError(f"no column for the {wanted} among: {listed(names)}; add {settings}")
