"""A batch's tensors by name: made on the CPU from Sequences, then moved to the device."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastpoi.data.sequences import Sequences
from fastpoi.nn.bias import has_coords
from fastpoi.nn.embedding import POIEmbedding, as_array
from fastpoi.ops.trajectory import Trajectory

# Names that end in "_rows" index the embedding's table.
Batch = dict[str, Any]


def as_tensors(batch: Batch) -> Batch:
    return {name: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for name, x in batch.items()}


def to_device(batch: Batch, device: torch.device) -> Batch:
    if device.type == "cpu":
        return batch
    return tree_map_only(Tensor, lambda x: x.to(device, non_blocking=True), batch)


def trajectory_of(sequences: Sequences, times: np.ndarray) -> Trajectory:
    seconds, coords, offsets = map(torch.from_numpy, (times, sequences.coords, sequences.offsets))
    return Trajectory.packed(seconds, coords, offsets, sequences.max_length)


def query_trajectory_of(sequences: Sequences) -> Trajectory:
    """When and where each check-in asks: at the next one's time if that is told, and the last from any `here`."""
    coords = sequences.coords.copy()
    if sequences.here is not None:
        coords[sequences.asking] = sequences.here
    return trajectory_of(
        replace(sequences, coords=coords), sequences.time if sequences.next_time is None else sequences.next_time
    )


def pack(
    embedding: POIEmbedding,
    pois: Tensor,
    trajectory: Trajectory,
    targets: Tensor | None,
    at: Tensor | int | None,
    utc_offset_minutes: Tensor | int | None,
) -> tuple[Sequences, np.ndarray]:
    """A caller's batch without its padding, and the flat index of each slot that is kept.

    With `targets`, `at` is the time of each. Without, it is that of the check-in to follow each sequence.
    """
    has_coords(trajectory)
    lengths = as_array(trajectory.spans[:, 4])
    kept, offsets = np.flatnonzero(as_array(trajectory.mask)), np.append(0, np.cumsum(lengths))
    time = as_array(trajectory.times).ravel()[kept]

    def per_slot(name: str, given: Any, spread: bool = False) -> np.ndarray:
        values = integers(name, given)
        if spread and not values.ndim:
            return np.full(len(kept), values)
        if values.shape != trajectory.shape:
            raise ValueError(f"{name} has shape {list(values.shape)}; the trajectory has {list(trajectory.shape)}")
        return values.ravel()[kept]

    poi = per_slot("pois", pois)
    target = np.full(len(kept), -1) if targets is None else np.maximum(per_slot("targets", targets), -1)
    for name, outside in (("pois", (poi < 0) | (poi >= embedding.pois)), ("targets", target >= embedding.pois)):
        if outside.any():
            raise ValueError(f"{name} has a number outside 0 to {embedding.pois - 1} at a real slot; mask the padding")
    coords = embedding.coords.take(poi, 0)
    if utc_offset_minutes is None:
        shift = (coords[:, 1] * 240).astype(np.int64)  # the sun's time
    else:
        shift = 60 * per_slot("utc_offset_minutes", utc_offset_minutes, spread=True)
    if targets is None and not lengths.all():
        raise ValueError(f"sequence {lengths.argmin()} has no check-in, so nothing can follow it; leave it out")
    next_time = None if at is None else np.where(np.isin(np.arange(1, len(time) + 1), offsets), time, np.roll(time, -1))
    if next_time is not None and targets is not None:
        next_time = np.where(target >= 0, per_slot("at", at, spread=True), next_time)
    elif next_time is not None:
        if (asked := integers("at", at)).shape not in ((), lengths.shape):
            raise ValueError(f"at has shape {list(asked.shape)}; expected one time, or {list(lengths.shape)}")
        next_time[offsets[1:] - 1] = asked
    told = next_time, None if next_time is None else next_time + shift
    users, category = np.full(len(lengths), -1), embedding.category[poi]
    return Sequences(offsets, users, poi, time, time + shift, coords, category, target, *told), kept


def integers(name: str, given: Any) -> np.ndarray:
    values = as_array(given)
    if values.dtype.kind not in "iu":
        raise TypeError(f"{name} is {values.dtype}; pass int64")
    return values.astype(np.int64, copy=False)
