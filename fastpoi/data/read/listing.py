"""What a table says of POIs besides their check-ins: their names, and those that nobody has visited yet."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastpoi.data.pois import commonest
from fastpoi.data.read.cells import Labels
from fastpoi.data.read.coordinates import PoiFile, in_range


def find_unvisited(listed: PoiFile, visited: pa.Array, coords: np.ndarray) -> np.ndarray:
    """The entries with no check-in. A file may list the whole world, so those far from all `coords` are left out."""
    entries = np.ones(len(listed.ids), bool)
    found = listed.find(Labels(np.arange(len(visited)), visited))
    entries[found[found >= 0]] = False
    placed, own = in_range(listed.coords), np.concatenate([coords, listed.coords[found[found >= 0]]])
    if len(own := own[in_range(own)]):
        # Whole degrees of latitude and longitude that have a check-in, and their neighbours.
        near = np.zeros((183, 360), bool)
        near[_degrees(own)] = True
        for axis in (0, 1):
            near |= np.roll(near, 1, axis) | np.roll(near, -1, axis)
        entries[placed] &= near[_degrees(listed.coords[placed])]
    return np.flatnonzero(entries)


def _degrees(coords: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (coords[:, 0] + 91).astype(np.int16), (coords[:, 1] + 180).astype(np.int16) % 360


def find_names(labels: Mapping[str, Labels], listed: PoiFile | None) -> tuple[pa.Array, pa.Array] | None:
    """POI ids and their names: the commonest among its check-ins, or else that of the POI file.

    A column of the check-ins that follows the user more closely than the POI holds people's names, and is not read.
    """
    found = []
    if (names := labels.get("name")) is not None:
        by_poi, by_user = (
            commonest(labels[role].codes, names.codes, len(labels[role].values)) for role in ("poi", "user")
        )
        fits_poi, fits_user = (
            np.count_nonzero(usual[labels[role].codes] == names.codes)
            for usual, role in ((by_poi, "poi"), (by_user, "user"))
        )
        if fits_poi >= fits_user:
            found.append((labels["poi"].values, Labels(by_poi, names.values)))
    if listed is not None and "name" in listed.labels:
        found.append((pa.array(listed.ids, pa.string()), listed.labels["name"]))
    ids = [own.filter(column.codes >= 0) for own, column in found]
    if not sum(map(len, ids)):
        return None
    texts = [pc.take(column.values, column.codes[column.codes >= 0]) for _, column in found]
    return pa.concat_arrays(ids), pa.concat_arrays(texts)
