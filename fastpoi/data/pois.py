"""One location and one category for each POI."""

import numpy as np
import pandas as pd

from fastpoi.data.checkins import Checkins
from fastpoi.data.geometry import distance_km
from fastpoi.data.pairs import pair_keys, split_keys
from fastpoi.data.sequences import owners
from fastpoi.data.text import quoted
from fastpoi.errors import InputError

APART_KM = 200  # rows of one POI that are so far apart are strays, or another POI's


def commonest(group: np.ndarray, value: np.ndarray, groups: int) -> np.ndarray:
    """int32 [groups]: each group's commonest value that is not negative, the lowest among equals; -1 for none."""
    known = value >= 0
    if not known.all():
        group, value = group[known], value[known]
    result = np.full(groups, -1, np.int32)
    result[group] = value
    mixed = _in_mixed_group(group, value != result[group], groups)
    if mixed.any():
        keys, counts = np.unique(pair_keys(group[mixed], value[mixed]), return_counts=True)
        groups_met, values = split_keys(keys[np.lexsort((-counts, split_keys(keys)[0]))])
        groups_met, first = np.unique(groups_met, return_index=True)
        result[groups_met] = values[first]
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
    middle = pd.Series(degrees).groupby(group).median()
    result[middle.index] = np.where(middle > 180, middle - 360, middle)
    return result


def median_places(group: np.ndarray, coords: np.ndarray, groups: int, rows: np.ndarray) -> np.ndarray:
    """float64 [groups, 2]: the median latitude and longitude over the `rows` (a mask) of each group; NaN for none."""
    group = group[rows]
    return np.stack([_median(group, coords[:, axis][rows], groups) for axis in range(2)], axis=1)


def poi_attributes(checkins: Checkins, preferred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each POI's median location, float64 [P, 2] or NaN, and commonest category, int32 [P].

    They come from a POI's `preferred` rows (bool [N]) where it has any, and from all its rows otherwise.
    """
    pois = len(checkins.poi_ids)
    has_preferred = np.zeros(pois, bool)
    has_preferred[checkins.poi[preferred]] = True
    rows = preferred | ~has_preferred[checkins.poi]
    coords = median_places(checkins.poi, checkins.coords, pois, rows & ~np.isnan(checkins.coords[:, 0]))
    return coords, commonest(checkins.poi[rows], checkins.category[rows], pois)


def nearest_placed(user: np.ndarray, placed: np.ndarray, forwards: bool | None = None) -> np.ndarray:
    """For rows by user and time: the user's last `placed` row up to each, or the next one on; -1 for none.

    By default the first of those two that exists.
    """
    if forwards is None:
        earlier = nearest_placed(user, placed, False)
        return np.where(earlier >= 0, earlier, nearest_placed(user, placed, True))
    rows = np.arange(len(user))
    if forwards:
        found = np.minimum.accumulate(np.where(placed, rows, len(rows) - 1)[::-1])[::-1]
    else:
        found = np.maximum.accumulate(rows * placed)
    return np.where(placed[found] & (user[found] == user), found, -1)


def borrow_coords(coords: np.ndarray, user: np.ndarray, poi: np.ndarray) -> np.ndarray:
    """`coords` [P, 2] with its NaNs filled from training rows, which come by user and time.

    A POI borrows the median of the check-ins just before and after its own, or else that of all. With no coordinates
    at all, every POI is at one spot.
    """
    known = ~np.isnan(coords[:, 0])
    if known.all() or not known[poi].any():
        return coords if known.all() else np.nan_to_num(coords)
    rows = np.flatnonzero(~known[poi])
    around = np.concatenate([nearest_placed(user, known[poi], forwards)[rows] for forwards in (False, True)])
    borrowed = median_places(np.tile(poi[rows], 2), coords[poi[around]], len(coords), around >= 0)
    usual = median_places(np.zeros(len(poi), np.int32), coords[poi], 1, known[poi])
    return np.where(known[:, None], coords, np.where(np.isnan(borrowed), usual, borrowed))


def find_namesakes(
    poi: np.ndarray, coords: np.ndarray, pois: int, user_offsets: np.ndarray | None = None
) -> tuple[int, float] | None:
    """A POI whose rows form two groups over APART_KM apart, and that distance.

    Far rows are strays unless they lie together, and are many of the POI's rows or are where their users live.
    Without `user_offsets` the rows are a list of POIs, in which they must be outnumbered.
    """
    placed = ~np.isnan(coords[:, 0])
    if not placed.any() or max(np.nanmax(coords[:, axis]) - np.nanmin(coords[:, axis]) for axis in (0, 1)) < 1:
        return None
    one = np.zeros((pois, 2), np.float32)
    one[poi[placed]] = coords[placed]
    differs = (np.abs(coords[:, 0] - one[poi, 0]) > 0.4) | (np.abs(coords[:, 1] - one[poi, 1]) > 0.4)
    rows = np.flatnonzero(_in_mixed_group(poi, differs, pois) & placed)
    if not len(rows):
        return None
    km = _km_from_centre(poi[rows], coords[rows], pois)
    far, km, counts = rows[km > APART_KM], km[km > APART_KM], np.bincount(poi[rows], minlength=pois)
    together = _km_from_centre(poi[far], coords[far], pois) < APART_KM / 2
    far, km = far[together], km[together]
    grouped = np.bincount(poi[far], minlength=pois)[poi[far]]
    if user_offsets is None:
        second = 2 * grouped >= counts[poi[far]]
    else:
        lengths, user = np.diff(user_offsets), owners(user_offsets)
        homes = median_places(user, coords, len(lengths), placed & np.isin(user, user[far]))
        resident = (distance_km(homes[user[far]], coords[far]) < APART_KM / 2) & (lengths[user[far]] > 2)
        repeated = (np.bincount(poi[far[resident]], minlength=pois)[poi[far]] > 1) | (resident.sum() >= 10)
        second = ((grouped >= 3) & (5 * grouped >= counts[poi[far]])) | (resident & repeated)
    return (int(poi[far[second.argmax()]]), float(km[second.argmax()])) if second.any() else None


def _km_from_centre(poi: np.ndarray, coords: np.ndarray, pois: int) -> np.ndarray:
    """From the POI's row that is nearest to its median, since that of two equal groups lies between them."""
    km = distance_km(coords, median_places(poi, coords, pois, np.ones(len(poi), bool))[poi])
    order, centre = np.lexsort((km, poi)), np.zeros(pois, np.int64)
    present, first = np.unique(poi[order], return_index=True)
    centre[present] = order[first]
    return distance_km(coords, coords[centre[poi]])


def namesake_error(poi_id: str, km: float) -> InputError:
    return InputError(
        f"the POI id {quoted(poi_id)} stands for places {km:,.0f} km apart; "
        "give each place an id of its own, such as by putting its city before it"
    )
