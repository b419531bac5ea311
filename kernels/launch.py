"""Launchers: they fill the ops' preallocated buffers, and never wait for the device.

Kernels take their many scalars as tuples, with every integer passed through `conceal`:

    strides     for each [B, H, n, d] argument in turn, (sequence, head, row) in units of `Plan.vector`
    layout      (heads, blocks a sequence, packed)
    relation    a RelationArguments
    dropout     a DropoutArguments
    partials    for each curve, float32 [B, H, blocks, knots]
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fastpoi.kernels import attention, bias
from fastpoi.kernels.plan import BIAS_TILING, NEAR_KM, Plan, Tiling, attention_tilings
from fastpoi.kernels.tiles import INTERPRETED, conceal

MAX_ROW_STRIDE = 2**23  # offsets within a tile have 32 bits


class Relation(Protocol):
    """What the launchers read of fastpoi.ops.relation.Relation."""

    @property
    def query_planes(self) -> Tensor: ...
    @property
    def query_spans(self) -> Tensor: ...
    @property
    def key_planes(self) -> Tensor: ...
    @property
    def key_spans(self) -> Tensor: ...
    @property
    def curves(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]: ...
    @property
    def time_unit(self) -> float: ...
    @property
    def distance_unit(self) -> float: ...
    @property
    def query_length(self) -> int: ...
    @property
    def key_length(self) -> int: ...
    @property
    def packed(self) -> bool: ...


class RelationArguments(NamedTuple):
    queries: tuple[Tensor, Tensor, int, int]  # planes, spans, slots in a plane, most slots in a sequence
    keys: tuple[Tensor, Tensor, int, int]
    curves: tuple[Tensor, ...]
    rates: tuple[float, float]  # 1 / unit


class DropoutArguments(NamedTuple):
    seed: Tensor
    threshold: int
    gain: float


def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    relation: Relation,
    seed: Tensor | None,
    causal: bool,
    scale: float,
    dropout_p: float,
    out: Tensor,
    lse: Tensor,
) -> None:
    """Fill `out` and `lse`."""
    q, k, v = (_readable(x) for x in (q, k, v))
    plan = _attention_plan(q, relation, seed, causal)
    tiling = attention_tilings(plan, q.element_size())[0]
    grid = _grid(relation, q.shape[1], relation.query_length, tiling)
    with _writable(q.shape[3], out) as results:
        buffers = (*_with_strides(relation, q, k, v, *results), lse)
        _launch(
            attention.forward_kernel, buffers, relation, grid, tiling, plan, _dropout(relation, seed, dropout_p), scale
        )


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    relation: Relation,
    seed: Tensor | None,
    causal: bool,
    scale: float,
    dropout_p: float,
    out: Tensor,
    lse: Tensor,
    grad: Tensor,
    grads: list[Tensor],
) -> None:
    """Fill `grads`: those of q, k, v and the three curves."""
    q, k, v, out, grad = (_readable(x) for x in (q, k, v, out, grad))
    plan = _attention_plan(q, relation, seed, causal)
    _, by_query, by_key = attention_tilings(plan, q.element_size())
    dropout, delta = _dropout(relation, seed, dropout_p), torch.empty_like(lse)
    with _writable(q.shape[3], *grads[:3]) as (dq, dk, dv):
        grid = _grid(relation, q.shape[1], relation.query_length, by_query)
        partials = _empty_partials(relation, grid)
        buffers = (*_with_strides(relation, q, k, v, out, grad, dq), lse, delta, partials)
        _launch(attention.query_gradient_kernel, buffers, relation, grid, by_query, plan, dropout, scale)

        grid = _grid(relation, q.shape[1], relation.key_length, by_key)
        buffers = (*_with_strides(relation, q, k, v, grad, dk, dv), lse, delta)
        _launch(attention.key_gradient_kernel, buffers, relation, grid, by_key, plan, dropout, scale)
    _sum_partials(relation, partials, grads[3:])


def bias_forward(relation: Relation, out: Tensor) -> None:
    """Fill `out`, a contiguous [B, H, n_q, n]."""
    grid = _grid(relation, out.shape[1], relation.key_length, BIAS_TILING)
    _launch(bias.forward_kernel, (out, tuple(map(conceal, out.stride()))), relation, grid, BIAS_TILING, _plan(relation))


def bias_backward(relation: Relation, grad: Tensor, grads: list[Tensor]) -> None:
    """Fill `grads`: those of the three curves."""
    grad = grad if grad.stride(3) == 1 else grad.contiguous()
    grid = _grid(relation, grad.shape[1], relation.key_length, BIAS_TILING)
    partials = _empty_partials(relation, grid)
    buffers = (grad, tuple(map(conceal, grad.stride())), partials)
    _launch(bias.backward_kernel, buffers, relation, grid, BIAS_TILING, _plan(relation))
    _sum_partials(relation, partials, grads)


def _vector(x: Tensor) -> int:
    """The elements in the widest load, of up to 16 bytes, that divides a row."""
    return math.gcd(x.shape[3], 16 // x.element_size())


def _readable(x: Tensor) -> Tensor:
    """`x`, copied if its rows cannot be read in whole vectors. So a layout never selects another binary."""
    if x.shape[3] % 2:
        # Loads of one element cannot be prefetched, and their addresses overflow the registers.
        x = torch.nn.functional.pad(x, (0, -x.shape[3] % 8))
    vector = _vector(x)
    aligned = math.gcd(*x.stride()[:3]) % vector == 0 and x.data_ptr() % (vector * x.element_size()) == 0
    if aligned and x.stride(3) == 1 and x.stride(2) <= MAX_ROW_STRIDE:
        return x
    return x.clone(memory_format=torch.contiguous_format)


@contextmanager
def _writable(size: int, *buffers: Tensor) -> Iterator[Sequence[Tensor]]:
    """The buffers, or stand-ins of head size `size` where `_readable` padded the inputs."""
    if size == buffers[0].shape[3]:
        yield buffers
        return
    padded = [x.new_empty(*x.shape[:3], size) for x in buffers]
    yield padded
    for buffer, result in zip(buffers, padded, strict=True):
        buffer.copy_(result[..., : buffer.shape[3]])


def _with_strides(relation: Relation, *tensors: Tensor) -> tuple[Any, ...]:
    """The tensors, then their `strides`. A packed sequence is found by its first row, a padded one by its number."""
    vector = _vector(tensors[0])
    axes = (2 if relation.packed else 0, 1, 2)
    return *tensors, tuple(tuple(conceal(x.stride(axis) // vector) for axis in axes) for x in tensors)


def _plan(relation: Relation, **features: Any) -> Plan:
    time, distance, daily = (0 if values is None else values.shape[1] for values in relation.curves)
    far = distance > 0 and relation.distance_unit * (2 ** (distance - 1) - 1) > NEAR_KM
    return Plan(time, distance, daily, far, **features)


def _attention_plan(q: Tensor, relation: Relation, seed: Tensor | None, causal: bool) -> Plan:
    # Three TF32 products keep float32's precision, and still run on the tensor cores.
    exact = q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return _plan(
        relation,
        softmax=True,
        causal=causal,
        dropout=seed is not None,
        size=q.shape[3],
        width=max(16, 1 << (q.shape[3] - 1).bit_length()),
        vector=_vector(q),
        precision="tf32x3" if exact else "tf32",
    )


def _dropout(relation: Relation, seed: Tensor | None, dropout_p: float) -> DropoutArguments:
    unread = relation.key_planes
    return DropoutArguments(unread if seed is None else seed, conceal(int(dropout_p * 2**32)), 1 / (1 - dropout_p))


def _grid(relation: Relation, heads: int, length: int, tiling: Tiling) -> tuple[int, int, int]:
    return relation.key_spans.shape[0], heads, -(-length // tiling.own)


def _empty_partials(relation: Relation, grid: tuple[int, int, int]) -> tuple[Tensor, ...]:
    unread = relation.key_planes
    return tuple(unread if values is None else values.new_empty(*grid, values.shape[1]) for values in relation.curves)


def _sum_partials(relation: Relation, partials: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    for values, partial, grad in zip(relation.curves, partials, grads, strict=True):
        if values is not None:
            torch.sum(partial, (0, 2), out=grad)


def _side(planes: Tensor, spans: Tensor, length: int) -> tuple[Tensor, Tensor, int, int]:
    return planes.contiguous(), spans.contiguous(), conceal(planes.shape[1] * planes.shape[2]), conceal(length)


def _launch(
    kernel: Any,
    buffers: tuple[Any, ...],
    relation: Relation,
    grid: tuple[int, int, int],
    tiling: Tiling,
    plan: Plan,
    *scalars: Any,
) -> None:
    """Run kernel(*buffers, relation, layout, *scalars, plan) on a `grid` of (sequences, heads, blocks)."""
    shared = RelationArguments(
        _side(relation.query_planes, relation.query_spans, relation.query_length),
        _side(relation.key_planes, relation.key_spans, relation.key_length),
        tuple(relation.key_planes if values is None else values for values in relation.curves),
        (1 / relation.time_unit, 1 / relation.distance_unit),
    )
    layout = (conceal(grid[1]), conceal(grid[2]), conceal(relation.packed))
    plan = plan._replace(own=tiling.own, step=tiling.step)
    run(kernel, math.prod(grid), (*buffers, shared, layout, *scalars, plan), tiling, relation.key_planes.device)


def run(kernel: Any, programs: int, arguments: tuple[Any, ...], tiling: Tiling, device: torch.device) -> None:
    """The one place where a kernel starts. bench/gpu_compile.py replaces it, to compile the same calls with no GPU."""
    if device.type != "cuda" and not INTERPRETED:
        raise ValueError(
            f"backend 'triton' cannot take tensors on {device}; move them to a CUDA device, pass backend='auto', "
            "or set TRITON_INTERPRET=1 before Triton is imported to run the kernels in its interpreter"
        )
    if programs:
        # Triton launches on the current device, which need not be the tensors'. A negative index changes nothing.
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            kernel[(programs,)](*arguments, **tiling.options)
