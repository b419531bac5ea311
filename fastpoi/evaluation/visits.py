"""The distinct POIs that a user has visited before a row."""

import numpy as np

from fastpoi.data.corpus import Corpus
from fastpoi.data.pairs import pair_keys
from fastpoi.data.sequences import owners, spread


class Visits:
    """Numbers the first visits in the order of their rows, so that those before any row of a user are one range."""

    def __init__(self, corpus: Corpus) -> None:
        user = owners(corpus.user_offsets)
        _, firsts, visit = np.unique(pair_keys(user, corpus.poi), return_index=True, return_inverse=True)
        self.is_first = np.zeros(len(user), bool)
        self.is_first[firsts] = True
        self.corpus, self.poi = corpus, corpus.poi[self.is_first]
        self._earlier = np.cumsum(self.is_first, dtype=np.int32) - self.is_first
        self.number = self._earlier[firsts][visit]  # [N] of each row's first visit

    def ranges(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = self._earlier[self.corpus.user_offsets[self.corpus.user_of(rows)]]
        return starts.astype(np.int64), self._earlier[rows].astype(np.int64)

    def before(self, rows: np.ndarray) -> np.ndarray:
        """Keys of the index into `rows` and the POI, in the order of that index."""
        offsets, numbers = spread(*self.ranges(rows))
        return pair_keys(owners(offsets), self.poi[numbers])
