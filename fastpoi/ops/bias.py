"""The dense time and distance bias, for attention layers other than ours."""

from typing import Any

import torch
from torch import Tensor

from fastpoi.ops.backend import choose_backend, launchers
from fastpoi.ops.curves import Curve
from fastpoi.ops.operator import operator
from fastpoi.ops.relation import SCHEMA, TENSORS, Relation, empty_curve_gradients, make_relation, relation_gradients
from fastpoi.ops.relation_reference import bias_reference
from fastpoi.ops.trajectory import Trajectory

MAX_ELEMENTS = 2**34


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
    backend = choose_backend(backend, trajectory.device, dtype)
    if backend == "reference":
        return bias_reference(relation, wide).to(dtype)
    return _forward(*relation, dtype, backend)


def _shape(relation: Relation) -> tuple[int, int, int, int]:
    heads = [values.shape[0] for values in relation.curves if values is not None]
    return relation.key_spans.shape[0], heads[0], relation.query_length, relation.key_length


def _forward_buffer(*arguments: Any) -> Tensor:
    relation = Relation(*arguments[:-2])
    return relation.key_planes.new_empty(_shape(relation), dtype=arguments[-2])


def _forward_kernel(*arguments: Any) -> Tensor:
    out = _forward_buffer(*arguments)
    launchers(arguments[-1]).bias_forward(Relation(*arguments[:-2]), out)
    return out


def _backward_kernel(grad: Tensor, *rest: Any) -> list[Tensor]:
    relation = Relation(*rest[:-1])
    grads = empty_curve_gradients(relation)
    launchers(rest[-1]).bias_backward(relation, grad, grads)
    return grads


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:TENSORS])
    ctx.scalars, ctx.backend = inputs[TENSORS:-2], inputs[-1]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    relation = Relation(*ctx.saved_tensors, *ctx.scalars)
    return *relation_gradients(relation, _backward(grad, *relation, ctx.backend)), None, None


_forward = operator(
    "bias",
    _forward_kernel,
    _forward_buffer,
    f"({SCHEMA}, ScalarType dtype, str backend) -> Tensor",
    (_remember, _differentiate),
)
_backward = operator(
    "bias_backward",
    _backward_kernel,
    lambda grad, *rest: empty_curve_gradients(Relation(*rest[:-1])),
    f"(Tensor grad, {SCHEMA}, str backend) -> Tensor[]",
)
