"""The dense time and distance bias, for attention layers other than ours."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastpoi.ops.backend import choose_backend
from fastpoi.ops.curves import Curve
from fastpoi.ops.operator import FusedOp
from fastpoi.ops.relation import CURVES, Relation, make_relation
from fastpoi.ops.relation_reference import bias_reference
from fastpoi.ops.trajectory import Trajectory, X, Z, full_spans

MAX_ELEMENTS = 2**34


class Bias(NamedTuple):
    relation: Relation
    dtype: torch.dtype
    backend: str


def relation_bias(
    trajectory: Trajectory,
    time: Curve | None = None,
    distance: Curve | None = None,
    daily: Tensor | None = None,
    query_trajectory: Trajectory | None = None,
    backend: str = "auto",
) -> Tensor:
    """time(gap) + distance(km) + daily(gap mod 24 h) for every pair; see `relation_attention` for the arguments.

    Returns:
        [B, H, n_q, n] in the curves' dtype: not causal, and zero at padding. Packed sequences come out padded on
        the right to `max_length`.
    """
    given = [x.values if isinstance(x, Curve) else x for x in (time, distance, daily) if x is not None]
    if not given:
        raise ValueError("time, distance and daily are all None; pass at least one curve")
    dtypes = [x.dtype for x in given if isinstance(x, Tensor)] or [torch.float32]
    dtype = dtypes[0]
    for other in dtypes[1:]:
        dtype = torch.promote_types(dtype, other)
    wide = torch.promote_types(dtype, torch.float32)
    relation = make_relation(trajectory, query_trajectory, time, distance, daily, None, wide)
    batch, heads, rows, columns = _shape(relation)
    if batch * heads * rows * columns > MAX_ELEMENTS:
        raise ValueError(
            f"the bias would be {[batch, heads, rows, columns]}, past 2**34 values; use relation_attention"
        )
    return dense_bias(Bias(relation, dtype, choose_backend(backend, trajectory.device, dtype)))


def distance_bias(curve: Curve, origins: Tensor, points: Tensor) -> Tensor:
    """A one-row `curve` [G, n_q, n] at the km between unit vectors [3, G, n_q] and [3, G, n]."""
    sides = []
    for vectors in (origins, points):
        planes = vectors.new_ones(6, *vectors.shape[1:])
        planes[X : Z + 1] = vectors
        sides += [planes, full_spans(vectors[0])]
    values = curve.values.to(torch.promote_types(curve.values.dtype, torch.float32)).contiguous()
    curves = None, values, None, None, 1.0, float(curve.unit)
    relation = Relation._make([*sides, *curves, origins.shape[2], points.shape[2], False])
    kernels = ("cpp", "triton") if origins.dtype == points.dtype == torch.float32 else ()
    return dense_bias(Bias(relation, values.dtype, choose_backend("auto", points.device, values.dtype, kernels)))[:, 0]


def _shape(relation: Relation) -> tuple[int, int, int, int]:
    heads = [values.shape[0] for values in relation.curves if values is not None]
    return relation.key_spans.shape[0], heads[0], relation.query_length, relation.key_length


dense_bias = FusedOp(
    "bias",
    Bias,
    lambda call: bias_reference(call.relation, torch.promote_types(call.dtype, torch.float32)).to(call.dtype),
    lambda call: [call.relation.key_planes.new_empty(_shape(call.relation), dtype=call.dtype)],
    CURVES,
)
