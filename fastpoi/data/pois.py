"""One place and one category for each POI."""

import numpy as np

from fastpoi.data.checkins import Checkins


def commonest(group: np.ndarray, value: np.ndarray, groups: int) -> np.ndarray:
    """int32 [groups]: each group's commonest value that is not negative, the lowest among equals; -1 for none."""
    known = value >= 0
    if not known.all():
        group, value = group[known], value[known]
    result = np.full(groups, -1, np.int32)
    result[group] = value
    mixed = _in_mixed_group(group, value != result[group], groups)
    if mixed.any():
        width = int(value.max()) + 1
        pairs, counts = np.unique(group[mixed].astype(np.int64) * width + value[mixed], return_counts=True)
        pairs = pairs[np.lexsort((-counts, pairs // width))]
        owners, first = np.unique(pairs // width, return_index=True)
        result[owners] = pairs[first] % width
    return result


def _in_mixed_group(group: np.ndarray, differs: np.ndarray, groups: int) -> np.ndarray:
    """Most POIs have the same value in every row, so only the rows of the others need sorting."""
    mixed = np.zeros(groups, bool)
    mixed[group[differs]] = True
    return mixed[group]


def _median(group: np.ndarray, degrees: np.ndarray, groups: int) -> np.ndarray:
    result = np.full(groups, np.nan)
    result[group] = degrees
    mixed = _in_mixed_group(group, degrees != result[group], groups)
    if not mixed.any():
        return result
    group, degrees = group[mixed], degrees[mixed]
    # A group on both sides of the date line is counted from 0 to 360. Latitudes never differ by over 180.
    across = _in_mixed_group(group, np.abs(degrees - result[group]) > 180, groups)
    degrees[across & (degrees < 0)] += 360
    # Two plain sorts are several times quicker than lexsort.
    by_value = np.argsort(degrees)
    keys = group[by_value].astype(np.int64) << 32
    keys |= np.arange(len(keys))
    keys.sort()
    counts = np.bincount(group, minlength=groups)
    owners = np.flatnonzero(counts)
    counts = counts[owners]
    starts = np.cumsum(counts) - counts
    low, high = (degrees[by_value[keys[starts + middle] & 0xFFFFFFFF]] for middle in ((counts - 1) // 2, counts // 2))
    middle = (low + high) / 2
    result[owners] = np.where(middle > 180, middle - 360, middle)
    return result


def median_places(group: np.ndarray, coords: np.ndarray, groups: int, rows: np.ndarray) -> np.ndarray:
    """float64 [groups, 2]: the median latitude and longitude over the `rows` (a mask) of each group; NaN for none."""
    group = group[rows]
    return np.stack([_median(group, coords[:, axis][rows], groups) for axis in range(2)], axis=1)


def poi_attributes(checkins: Checkins, preferred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each POI's median place, float64 [P, 2], and commonest category, int32 [P].

    They come from a POI's `preferred` rows (bool [N]) where it has any, and from all its rows otherwise.
    """
    pois = len(checkins.poi_ids)
    has_preferred = np.zeros(pois, bool)
    has_preferred[checkins.poi[preferred]] = True
    rows = preferred | ~has_preferred[checkins.poi]
    coords = median_places(checkins.poi, checkins.coords, pois, rows & ~np.isnan(checkins.coords[:, 0]))
    return coords, commonest(checkins.poi[rows], checkins.category[rows], pois)
