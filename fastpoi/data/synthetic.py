"""A seeded synthetic city of any size."""

from os import PathLike
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from fastpoi.errors import InputError
from fastpoi.files import write_atomically

MAX_POIS = 10_000_000
MAX_USERS = 10_000_000
MAX_CHECKINS = 100_000_000

_CENTRE_DEGREES = (35.0, -40.0)  # open sea, so that nobody takes the city for a real one
_KM_PER_DEGREE = 111.195
_UTC_OFFSET_MINUTES = -180
_FIRST_MIDNIGHT = 1_704_067_200 - 60 * _UTC_OFFSET_MINUTES  # 1 January 2024, local time
_POIS_PER_DISTRICT = 100
_KINDS_PER_PARENT = 5
_PARENT_HOURS = {"cafe": 8.0, "work": 10.0, "food": 12.5, "shop": 15.5, "sport": 18.0, "nightlife": 21.0}
_DAYS = 365
_CHECKINS_PER_DAY = 5
_EXPLORE_SHARE = 0.3
_FAVOURITES = 4  # of each user, for each parent category
_CHUNK_ROWS = 1 << 20


class _City:
    """POIs in districts. Those of one district and parent category, a pool, have consecutive numbers."""

    def __init__(self, pois: int, random: np.random.Generator) -> None:
        parents = len(_PARENT_HOURS)
        self.districts = max(pois // _POIS_PER_DISTRICT, 1)
        self.side = int(np.ceil(np.sqrt(self.districts)))
        self.pool_starts = np.arange(self.districts * parents + 1) * pois // (self.districts * parents)
        district, self.parent = np.divmod(np.searchsorted(self.pool_starts, np.arange(pois), "right") - 1, parents)
        self.category = self.parent * _KINDS_PER_PARENT + random.integers(_KINDS_PER_PARENT, size=pois)
        # Districts lie on a shaken grid, row by row, which makes a neighbour a small step in their numbers.
        grid = np.stack(np.divmod(np.arange(self.districts), self.side), axis=1) - (self.side - 1) / 2
        centres_km = 1.5 * grid + random.normal(0, 0.3, grid.shape)
        km = centres_km[district] + random.normal(0, 0.2, (pois, 2))
        degrees = km / _KM_PER_DEGREE / [1, np.cos(np.radians(_CENTRE_DEGREES[0]))]
        self.coords = np.round(degrees + _CENTRE_DEGREES, 6)
        self.appeal = np.append(0, np.cumsum(1 + np.minimum(random.pareto(1.1, pois), 1000)))

    def near(self, district: np.ndarray, spread: float, random: np.random.Generator) -> np.ndarray:
        steps = np.rint(random.normal(0, spread, (2, *district.shape))).astype(np.int64)
        row, column = np.clip(np.divmod(district, self.side) + steps, 0, self.side - 1)
        moved = row * self.side + column
        return np.where(moved < self.districts, moved, district)

    def draw(self, district: np.ndarray, parent: np.ndarray, evenly: float, random: np.random.Generator) -> np.ndarray:
        """A POI from each pool: by appeal, or with the chance `evenly` any one."""
        pool = district * len(_PARENT_HOURS) + parent
        start, stop, share = self.pool_starts[pool], self.pool_starts[pool + 1], random.random(pool.shape)
        poi = start + (share * (stop - start)).astype(np.int64)
        choosy = random.random(pool.shape) >= evenly
        low, high = self.appeal[start[choosy]], self.appeal[stop[choosy]]
        poi[choosy] = np.searchsorted(self.appeal, low + share[choosy] * (high - low), "right") - 1
        return np.minimum(poi, len(self.parent) - 1)


def _visits(
    city: _City, homes: np.ndarray, counts: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The POIs and times of some users' check-ins, by user and time."""
    users, parents = len(homes), len(_PARENT_HOURS)
    user = np.repeat(np.arange(users), counts)
    # Everyone's days out are spread over the same year, so that a split by time finds every user on both sides.
    days_out = np.clip(counts // _CHECKINS_PER_DAY, 1, _DAYS)[user]
    day_out = np.floor(random.random(len(user)) * days_out) + random.random(users)[user]
    day = (day_out * _DAYS / days_out).astype(np.int64)
    parent = random.integers(parents, size=len(user))
    early_or_late = random.normal(0, 0.7, users)
    hour = np.array(list(_PARENT_HOURS.values()))[parent] + early_or_late[user] + random.normal(0, 0.6, len(user))
    seconds = day * 86_400 + (np.clip(hour, 0, 23.99) * 3600).astype(np.int64)
    order = np.argsort(user << 32 | seconds, kind="stable")
    parent, seconds = parent[order], seconds[order]

    shape = (users, parents, _FAVOURITES)
    haunts = city.near(np.broadcast_to(homes[:, None, None], shape), 0.7, random)
    favourites = city.draw(haunts, np.arange(parents)[:, None], 0.0, random)
    poi = favourites[user, parent, np.minimum(random.geometric(0.6, len(user)), _FAVOURITES) - 1]
    # Exploring starts from the district of the last return.
    exploring = random.random(len(user)) < _EXPLORE_SHARE
    anchor = np.maximum.accumulate(np.where(exploring & (np.diff(user, prepend=-1) == 0), 0, np.arange(len(user))))
    district = (np.searchsorted(city.pool_starts, poi[anchor[exploring]], "right") - 1) // parents
    poi[exploring] = city.draw(city.near(district, 0.5, random), parent[exploring], 0.7, random)
    return poi, _FIRST_MIDNIGHT + seconds


def _names(prefix: str, count: int, index: np.ndarray) -> pa.Array:
    digits = pc.utf8_lpad(pa.array(np.arange(count)).cast(pa.string()), len(str(count - 1)), "0")
    return pa.DictionaryArray.from_arrays(index, pc.utf8_replace_slice(digits, 0, 0, prefix))


def _check_sizes(pois: int, users: int, checkins: int, seed: int) -> None:
    for name, value, most in (
        ("pois", pois, MAX_POIS),
        ("users", users, MAX_USERS),
        ("checkins", checkins, MAX_CHECKINS),
    ):
        if not 1 <= value <= most:
            raise InputError(f"{name} is {value:,}; it must be from 1 to {most:,}")
    if checkins < users:
        raise InputError(f"checkins is {checkins:,}, fewer than the {users:,} users; each user needs at least one")
    if seed < 0:
        raise InputError(f"seed is {seed}; it must not be negative")


def synthetic_city(pois: int, users: int, checkins: int, seed: int = 0) -> pa.Table:
    """Exactly `checkins` rows of `users` users, by user and time, at `pois` POIs if there are rows enough.

    POIs cluster in districts and have heavy-tailed appeal. Each parent category has its hour of the day. Users mostly
    return to their favourites for that hour, and sometimes try a place near the last one.
    """
    _check_sizes(pois, users, checkins, seed)
    random = np.random.default_rng(seed)
    city = _City(pois, random)
    activity = random.lognormal(0, 0.6, users)
    least = min(checkins // users, 3)
    counts = least + random.multinomial(checkins - least * users, activity / activity.sum())
    homes = random.permutation(max(users, city.districts))[:users] % city.districts
    ends = np.cumsum(counts)
    # Users are taken a few at a time, so that the working arrays stay small.
    cuts = np.flatnonzero(np.diff((ends + _FAVOURITES * len(_PARENT_HOURS) * np.arange(users)) // _CHUNK_ROWS)) + 1
    poi, time = np.empty(checkins, np.int32), np.empty(checkins, np.int64)
    for some in np.split(np.arange(users), cuts):
        rows = slice(ends[some[0]] - counts[some[0]], ends[some[-1]])
        poi[rows], time[rows] = _visits(city, homes[some], counts[some], random)
    _visit_the_rest(poi, pois)

    kinds = [f"synthetic {parent} {kind + 1}" for parent in _PARENT_HOURS for kind in range(_KINDS_PER_PARENT)]
    parents = [f"synthetic {parent}" for parent in _PARENT_HOURS]
    return pa.table(
        {
            "user_id": _names("synthetic-user-", users, np.repeat(np.arange(users, dtype=np.int32), counts)),
            "poi_id": _names("synthetic-poi-", pois, poi),
            "utc_time": pa.array(time, pa.timestamp("s", "UTC")),
            "utc_offset_minutes": np.full(checkins, _UTC_OFFSET_MINUTES, np.int16),
            "latitude": city.coords[:, 0][poi],
            "longitude": city.coords[:, 1][poi],
            "category": pa.DictionaryArray.from_arrays(city.category.astype(np.int8)[poi], kinds),
            "parent_category": pa.DictionaryArray.from_arrays(city.parent.astype(np.int8)[poi], parents),
        }
    )


def _visit_the_rest(poi: np.ndarray, pois: int) -> None:
    """Give each POI that nobody drew one spare visit of a POI close in number, and so in place and kind."""
    counts = np.bincount(poi, minlength=pois)
    unvisited = np.flatnonzero(counts == 0)
    spare_ends = np.cumsum(np.maximum(counts - 1, 0))
    if not len(unvisited) or len(unvisited) > spare_ends[-1] // 2:
        return
    # Spare visits are numbered by POI. Each taker gets the first one at or after its own place that is still free.
    steps = np.arange(len(unvisited))
    spare = np.minimum(np.maximum.accumulate(spare_ends[unvisited] - steps), spare_ends[-1] - len(steps)) + steps
    donor = np.searchsorted(spare_ends, spare, "right")
    is_donor = np.zeros(pois, bool)
    is_donor[donor] = True
    rows = np.flatnonzero(is_donor[poi])
    rows = rows[np.argsort(poi[rows], kind="stable")]
    last_rows = np.cumsum(counts * is_donor)[donor]
    poi[rows[last_rows - (spare_ends[donor] - spare)]] = unvisited


def write_city(path: str | PathLike[str], pois: int, users: int, checkins: int, seed: int = 0) -> None:
    """Write a city as Parquet or CSV, by the suffix. The file appears whole or not at all."""
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if suffix not in (".parquet", ".csv"):
        raise InputError(f"{path}: the name must end in .parquet or .csv")
    if path.exists():
        raise InputError(f"{path} already exists; delete it, or choose another name")
    _check_sizes(pois, users, checkins, seed)

    def write(draft: Path) -> None:
        table = synthetic_city(pois, users, checkins, seed)
        # As plain text: Parquet would store a whole dictionary of ids again with every group of rows.
        schema = pa.schema([(f.name, pa.string() if pa.types.is_dictionary(f.type) else f.type) for f in table.schema])
        with (pq.ParquetWriter if suffix == ".parquet" else pyarrow.csv.CSVWriter)(draft, schema) as writer:
            for start in range(0, checkins, _CHUNK_ROWS):
                writer.write_table(table.slice(start, _CHUNK_ROWS).cast(schema))

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, write, private=False)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror or error}") from None
