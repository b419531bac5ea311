"""Which POIs a request may be answered with."""

from __future__ import annotations

import math
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from fastpoi.data.corpus import Corpus
from fastpoi.data.geometry import EARTH_RADIUS_KM, distance_km, unit_vectors
from fastpoi.data.pois import APART_KM
from fastpoi.errors import InputError


class Filters(NamedTuple):
    """See Run.recommend. POIs and categories are by their numbers."""

    min_visitors: int = 2
    new_only: bool = False
    within_km: float | None = None
    categories: tuple[int, ...] | None = None
    candidates: np.ndarray | None = None
    exclude: np.ndarray | None = None

    def passes(self, pois: np.ndarray, categories: np.ndarray, km: np.ndarray) -> np.ndarray:
        """For POIs that the user has visited, which need no visitors."""
        passing = np.ones(len(pois), bool) if self.within_km is None else km <= self.within_km
        for values, listed, wanted in (
            (categories, self.categories, True),
            (pois, self.candidates, True),
            (pois, self.exclude, False),
        ):
            if listed is not None:
                passing &= np.isin(values, listed, invert=not wanted)
        return passing


class Offers:
    """Applies filters to a run's whole catalogue. Threads may share it."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus, self._shared = corpus, lru_cache(16)(self._by_kind)

    def mask(self, filters: Filters, origins: np.ndarray) -> np.ndarray:
        """Bool [1, P], or with a radius [B, P] for the users at `origins` [B, 2]."""
        offered, pois = (
            self._shared(filters.min_visitors if filters.candidates is None else 0, filters.categories),
            self.corpus.pois,
        )
        if filters.candidates is not None:
            listed, everything, offered = filters.candidates[filters.candidates < pois], offered, np.zeros(pois, bool)
            offered[listed] = everything[listed]
        if filters.exclude is not None:
            offered = offered.copy()
            offered[filters.exclude[filters.exclude < pois]] = False
        if filters.within_km is None:
            return offered[None]
        centres = origins[:1] if (origins == origins[:1]).all() else origins
        mask = np.zeros((len(centres), pois), bool)
        for row, centre in zip(mask, centres, strict=True):
            inside = self._within(centre, filters.within_km)
            row[inside] = offered[inside]
        return mask

    def _by_kind(self, min_visitors: int, categories: tuple[int, ...] | None) -> np.ndarray:
        offered = self.corpus.poi_visitors >= min_visitors
        return offered if categories is None else offered & np.isin(self.corpus.poi_category, categories)

    @cached_property
    def _by_latitude(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The POIs that have coordinates of their own, their latitudes, and their unit vectors [3, any]."""
        pois = np.flatnonzero(self.corpus.poi_placed)
        pois = pois[np.argsort(self.corpus.poi_coords[pois, 0])]
        coords = self.corpus.poi_coords[pois]
        return pois, coords[:, 0].copy(), unit_vectors(coords).T.copy()

    def _within(self, centre: np.ndarray, km: float) -> np.ndarray:
        """Cosines decide for all but the POIs on the edge, which are measured as the results are."""
        (pois, latitudes, points), angle = self._by_latitude, min(km / EARTH_RADIUS_KM, math.pi)
        reach = math.degrees(angle) + 1e-9
        band = slice(*np.searchsorted(latitudes, [centre[0] - reach, centre[0] + reach]))
        # Not a matrix product, whose threads would contend with torch's.
        margin = np.einsum("a,ap->p", unit_vectors(centre[None])[0], points[:, band]) - math.cos(angle)
        inside, edge = margin > 0, np.flatnonzero(np.abs(margin) < 1e-14)
        if len(edge):
            inside[edge] = distance_km(centre, self.corpus.poi_coords[pois[band][edge]]) <= km
        return pois[band][inside]

    def position(self, near: Any) -> np.ndarray:
        """`near` as degrees [2], checked."""
        try:
            place = np.array(near.replace(",", " ").split() if isinstance(near, str) else near, np.float64)
        except (TypeError, ValueError):
            place = np.zeros(0)
        if place.shape != (2,) or not (abs(place[0]) <= 90 and abs(place[1]) <= 180):
            raise InputError(f"near is {near!r}; give a latitude from -90 to 90, and then a longitude from -180 to 180")
        if not len(self._by_latitude[0]):
            raise InputError("the run's POIs have no coordinates, so nothing is near; leave the position out")
        usual = self._by_latitude[0][len(self._by_latitude[0]) // 2]
        if np.abs(place - self.corpus.poi_coords[usual]).max() > 1 and abs(place[1]) <= 90:
            own, swapped = (len(self._within(own, APART_KM)) for own in (place, place[::-1]))
            if swapped and not own:
                raise InputError(f"near is {near!r}, far from every POI; give the latitude first, then the longitude")
        return place


def checked_radius(within_km: Any) -> float | None:
    if within_km is not None and (not isinstance(within_km, Real) or not float(within_km) >= 0):
        raise InputError(f"within_km is {within_km!r}; it must be a number of kilometres, from 0 up")
    return None if within_km is None else float(within_km)
