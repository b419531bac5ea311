"""What attention, the dense bias and the return head share: two trajectories and their curves, checked."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastpoi.ops.curves import HOURS, Curve, check_curve, check_values
from fastpoi.ops.trajectory import Trajectory, full_spans

CURVES = ("time", "distance", "daily", "steps")


class Relation(NamedTuple):
    """The pairs and their curves, as every back end takes them. See Trajectory for the layouts."""

    query_planes: Tensor
    query_spans: Tensor
    key_planes: Tensor
    key_spans: Tensor
    time: Tensor | None  # contiguous [H, K], float32 for a kernel
    distance: Tensor | None
    daily: Tensor | None
    steps: Tensor | None  # over the slots between query and key, with unit 1; only the return head has it
    time_unit: float
    distance_unit: float
    query_length: int  # bounds on the slots of one sequence
    key_length: int
    packed: bool

    @property
    def curves(self) -> tuple[Tensor | None, ...]:
        return self.time, self.distance, self.daily, self.steps

    def take(self, queries: Tensor, keys: Tensor) -> "Relation":
        """From packed check-ins, the padded batch of those numbered [G, n_q] and [G, n]. The total means padding."""
        return self._replace(
            query_planes=functional.pad(self.query_planes[:, 0], (0, 1))[:, queries],
            query_spans=full_spans(queries),
            key_planes=functional.pad(self.key_planes[:, 0], (0, 1))[:, keys],
            key_spans=full_spans(keys),
            query_length=queries.shape[1],
            key_length=keys.shape[1],
            packed=False,
        )


def make_relation(
    trajectory: Trajectory,
    query_trajectory: Trajectory | None,
    time: Curve | None,
    distance: Curve | None,
    daily: Tensor | None,
    heads: int | None,
    dtype: torch.dtype,
) -> Relation:
    """Check the arguments, and give each curve `heads` rows (by default, the most that any has) of `dtype`."""
    keys, queries = trajectory, trajectory if query_trajectory is None else query_trajectory
    for name, given in (("trajectory", keys), ("query_trajectory", queries)):
        if not isinstance(given, Trajectory):
            raise TypeError(f"{name} is a {type(given).__name__}; pass Trajectory(times, coords)")
        if given.planes.dtype != torch.float32:
            raise TypeError(f"{name} was cast to {given.planes.dtype}, which loses its times; keep it out of casts")
        if distance is not None and not given.has_coords:
            raise ValueError(f"distance is given, but {name} has no coords; pass coords or drop the curve")
        if query_trajectory is None:
            break
    else:
        if queries.is_packed != keys.is_packed or queries.spans.shape[0] != keys.spans.shape[0]:
            raise ValueError(f"query_trajectory is {queries} and trajectory is {keys}; give them one layout and batch")
        if queries.device != keys.device:
            raise ValueError(f"query_trajectory is on {queries.device} and trajectory on {keys.device}; use one device")

    if time is not None:
        check_curve("time", time, keys.device)
    if distance is not None:
        check_curve("distance", distance, keys.device)
    if daily is not None:
        check_values("daily", daily, range(HOURS, HOURS + 1), keys.device)
    named = {
        "time": None if time is None else time.values,
        "distance": None if distance is None else distance.values,
        "daily": daily,
    }
    if heads is None:
        heads = max([1] + [values.shape[0] for values in named.values() if values is not None])
    for name, values in named.items():
        if values is not None:
            if values.shape[0] != 1 and values.shape[0] != heads:
                raise ValueError(f"{name} has {values.shape[0]} rows for {heads} heads; pass 1 row or {heads}")
            values = values if values.shape[0] == heads else values.expand(heads, -1)
            named[name] = (values if values.dtype == dtype else values.to(dtype)).contiguous()
    return Relation(
        queries.planes,
        queries.spans,
        keys.planes,
        keys.spans,
        named["time"],
        named["distance"],
        named["daily"],
        None,
        1.0 if time is None else float(time.unit),
        1.0 if distance is None else float(distance.unit),
        queries.max_length,
        keys.max_length,
        keys.is_packed,
    )
