"""Local time for fresh rows and for requests, as the run's training file had it."""

from functools import cached_property
from typing import Any

import numpy as np

from fastpoi.config import Config
from fastpoi.data.corpus import Corpus
from fastpoi.data.zones import local_offsets, zone_offsets

_SAMPLE_ROWS = 2000


class Clocks:
    """The run's `timezone`; else the zone of the place; else, if the file had other clocks, a user's last offset."""

    def __init__(self, config: Config, data: dict[str, Any], corpus: Corpus) -> None:
        self.timezone, self.data, self.corpus = config.timezone, data, corpus

    @cached_property
    def follow_places(self) -> bool:
        """Whether most of the stored rows are within an hour of their places' clocks."""
        corpus, rows = self.corpus, slice(None, None, len(self.corpus.poi) // _SAMPLE_ROWS + 1)
        if self.timezone or self.data.get("utc_clocks") or not corpus.poi_placed.any():
            return False
        found = local_offsets(corpus.poi_coords[corpus.poi[rows]], corpus.time[rows])
        return bool(np.mean(np.abs(found - corpus.utc_offset_minutes[rows]) <= 60) > 0.5)

    def last_offsets(self, users: np.ndarray) -> np.ndarray:
        """Each user's in the run; for a new user, -1, the commonest of the file's last week."""
        last = self.corpus.utc_offset_minutes[self.corpus.user_offsets[users + 1] - 1]
        return np.where(users >= 0, last, self.data["usual_utc_offset_minutes"])

    def offsets(self, seconds: np.ndarray, wall_clock: bool, coords: np.ndarray, last: np.ndarray) -> np.ndarray:
        """UTC offsets in minutes, for users who were last at `coords` with the offsets `last`."""
        if self.timezone:
            return zone_offsets(self.timezone, seconds, wall_clock=wall_clock)
        return local_offsets(coords, seconds, wall_clock) if self.follow_places else last
