"""Check-ins as flat arrays."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

PARTS = ("train", "validation", "test")


@dataclass(frozen=True)
class Categories:
    """The category list. Without categories all three are empty; without a hierarchy there are no parents."""

    ids: list[str]  # [C] as the user's file spells them
    names: list[str]  # [C]
    parent: np.ndarray  # int32 [C] index into parent_names, -1 for none
    parent_names: list[str]


@dataclass(frozen=True)
class Unvisited:
    """The POIs of a POI file that have no check-in."""

    ids: pa.Array
    coords: np.ndarray  # NaN for none
    category: np.ndarray


@dataclass(frozen=True)
class Checkins:
    """N check-ins sorted by user, then time. Users and POIs are numbered in the order of their ids."""

    user_offsets: np.ndarray  # int64 [U + 1]; user u owns rows user_offsets[u]:user_offsets[u + 1]
    poi: np.ndarray  # int32 [N]
    time: np.ndarray  # int64 [N] Unix seconds
    utc_offset_minutes: np.ndarray  # int16 [N]; local time is time + 60 * this
    coords: np.ndarray  # float64 [N, 2] latitude and longitude, as each row gave them; NaN for none
    category: np.ndarray  # int32 [N] index into categories, -1 for none
    user_ids: pa.Array  # [U] text
    poi_ids: pa.Array  # [P] text
    categories: Categories
    part: np.ndarray | None = None  # int8 [N] index into PARTS, where the files give the split
    trajectory: np.ndarray | None = None  # int32 [N] numbers of their trajectory ids, if they have any
    names: tuple[pa.Array, pa.Array] | None = None  # POI ids and their names; of two entries the first counts
    unvisited: Unvisited | None = None

    def names_of(self, ids: pa.Array) -> pa.Array:
        """Empty for a POI that has none."""
        if self.names is None:
            return pa.repeat("", len(ids))
        return self.names[1].take(pc.index_in(ids, self.names[0])).fill_null("")
