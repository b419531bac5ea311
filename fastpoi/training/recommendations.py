"""From histories to a table of recommendations."""

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from fastpoi.data.batches import Sequences
from fastpoi.models.ranking import Ranker, ragged
from fastpoi.ops.curves import arc_km
from fastpoi.ops.trajectory import unit_vectors
from fastpoi.training.requests import Histories

When = tuple[int, int | None] | None  # Unix seconds, and the UTC offset in minutes if it is known


def windows(histories: Histories, users: np.ndarray, context: int, when: When) -> Sequences:
    """The model's input for `users`. Without an offset of its own, `when` is read on each user's last clock."""
    sequences = histories.recent(users, context)
    if when is None:
        return sequences
    offset = (
        histories.utc_offset_minutes[histories.offsets[users + 1] - 1].astype(np.int64) if when[1] is None else when[1]
    )
    return sequences.asking_at(when[0], when[0] + 60 * offset)


def recommend(ranker: Ranker, histories: Histories, k: int, when: When, new_only: bool) -> pd.DataFrame:
    """See Run.recommend. Check-ins after `when` are left out."""
    corpus = ranker.model.corpus
    histories = histories if when is None else histories.until(when[0])
    k, has_history = min(k, corpus.pois), np.diff(histories.offsets) > 0
    visited = np.unique((histories.owner << 32 | histories.poi)[histories.poi < corpus.pois])
    ids, scores = np.empty((len(has_history), k), np.int64), np.empty((len(has_history), k))
    if len(users := np.flatnonzero(has_history)):
        exclude = ragged(visited >> 32, visited & 0xFFFFFFFF, len(has_history), -1)[users] if new_only else None
        ids[users], scores[users] = ranker.top(windows(histories, users, ranker.model.config.context, when), k, exclude)
    if not has_history.all():
        ids[~has_history] = popular = corpus.most_popular[:k]
        scores[~has_history] = corpus.poi_counts[popular] / corpus.poi_counts.sum()

    user, rank = np.nonzero(ids >= 0)
    poi = ids[user, rank]
    coords, category = corpus.poi_coords[poi], corpus.poi_category[poi]
    here = np.full((len(has_history), 2), np.nan)
    here[users] = histories.coords[histories.offsets[users + 1] - 1]
    km = arc_km(*unit_vectors(torch.from_numpy(np.stack([here[user], coords]))).unbind(1))
    names = corpus.category_names.take(pa.array(category, mask=category < 0)).fill_null("")
    columns = {
        "user": histories.user_ids.take(user).to_numpy(zero_copy_only=False),
        "rank": rank + 1,
        "poi": corpus.poi_ids.take(poi).to_numpy(zero_copy_only=False),
        "score": scores[user, rank],
        "category": names.to_numpy(zero_copy_only=False),
        "latitude": coords[:, 0],
        "longitude": coords[:, 1],
        "distance_km": km.numpy(),
        "is_return": np.isin(user << 32 | poi, visited),
        "source": np.array(["popular", "model"], object)[has_history[user].astype(np.int64)],
    }
    return pd.DataFrame(columns, copy=False)
