"""What the launchers share. They fill the ops' preallocated buffers, and never wait for the device.

A `call` is an op's arguments, by name. Kernels take their many scalars as tuples, with every integer passed through
`conceal`:

    strides     for each [B, H, n, d] argument in turn, (sequence, head, row) in units of `Plan.vector`
    layout      (heads, blocks in a row of the grid, packed, sequences that share that row)
    relation    a RelationArguments
    partials    for each curve, float32 [rows of the grid, H, blocks, knots]
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpoi.kernels.plan import NEAR_KM, Plan, Tiling
from fastpoi.kernels.tiles import INTERPRETED, conceal

MAX_ROW_STRIDE = 2**23  # offsets within a tile have 32 bits
_CURVES = ("time", "distance", "daily", "steps")


class RelationArguments(NamedTuple):
    queries: tuple[Tensor, Tensor, int, int]  # planes, spans, slots in a plane, most slots in a sequence
    keys: tuple[Tensor, Tensor, int, int]
    curves: tuple[Tensor, ...]
    rates: tuple[float, float]  # 1 / unit


def _vector(x: Tensor) -> int:
    """The elements in the widest load, of up to 16 bytes, that divides a row."""
    return math.gcd(x.shape[-1], 16 // x.element_size())


def readable(x: Tensor) -> Tensor:
    """`x`, copied if its rows cannot be read in whole vectors. So a layout never selects another binary."""
    if x.shape[3] % 2:
        # Loads of one element cannot be prefetched, and their addresses overflow the registers.
        x = torch.nn.functional.pad(x, (0, -x.shape[3] % 8))
    vector = _vector(x)
    aligned = math.gcd(*x.stride()[:3]) % vector == 0 and x.data_ptr() % (vector * x.element_size()) == 0
    if aligned and x.stride(3) == 1 and x.stride(2) <= MAX_ROW_STRIDE:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def aligned(x: Tensor) -> Tensor:
    """`x`, copied unless it is contiguous from a multiple of 16 bytes. Triton compiles anew for other addresses."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


@contextmanager
def writable(size: int, *buffers: Tensor) -> Iterator[Sequence[Tensor]]:
    """The buffers, or stand-ins of head size `size` where `readable` padded the inputs."""
    if size == buffers[0].shape[3]:
        yield buffers
        return
    padded = [x.new_empty(*x.shape[:3], size) for x in buffers]
    yield padded
    for buffer, result in zip(buffers, padded, strict=True):
        buffer.copy_(result[..., : buffer.shape[3]])


def with_strides(relation: Any, *tensors: Tensor) -> tuple[Any, ...]:
    """The tensors, then their `strides`. A packed sequence is found by its first row, a padded one by its number."""
    vector = _vector(tensors[0])
    axes = (2 if relation.packed else 0, 1, 2)
    return *tensors, tuple(tuple(conceal(x.stride(axis) // vector) for axis in axes) for x in tensors)


def curves_plan(curves: Sequence[Tensor | None], distance_unit: float, **features: Any) -> Plan:
    knots = tuple(0 if values is None else values.shape[1] for values in curves)
    return Plan(knots, knots[1] > 0 and distance_unit * (2 ** (knots[1] - 1) - 1) > NEAR_KM, **features)


def tensor_core_width(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def softmax_plan(q: Tensor, relation: Any, **features: Any) -> Plan:
    """For scores that are q.k plus the curves."""
    # Three TF32 products keep float32's precision, and still run on the tensor cores.
    exact = q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return curves_plan(
        relation.curves,
        relation.distance_unit,
        softmax=True,
        size=q.shape[3],
        width=tensor_core_width(q.shape[3]),
        vector=_vector(q),
        precision="tf32x3" if exact else "tf32",
        **features,
    )


class Grid:
    """The programs of a kernel over pairs. Each owns a block of one sequence's "query" or "key" slots, in one head.

    Unless `padded`, packed sequences get only about as many blocks as they fill.
    """

    def __init__(self, relation: Any, heads: int, side: str, tiling: Tiling, padded: bool = False) -> None:
        self.relation, self.tiling = relation, tiling
        sequences, blocks = relation.key_spans.shape[0], -(-getattr(relation, f"{side}_length") // tiling.own)
        shared_blocks = getattr(relation, f"{side}_planes").shape[2] // tiling.own + sequences
        sharing = relation.packed and not padded and shared_blocks < sequences * blocks
        self.shape = (1, heads, shared_blocks) if sharing else (sequences, heads, blocks)
        self.layout = tuple(map(conceal, (heads, self.shape[2], relation.packed, sequences * sharing)))

    def launch(self, kernel: Any, buffers: tuple[Any, ...], plan: Plan, *scalars: Any) -> None:
        """Run kernel(*buffers, relation, layout, *scalars, plan)."""
        relation = self.relation
        shared = RelationArguments(
            _side(relation.query_planes, relation.query_spans, relation.query_length),
            _side(relation.key_planes, relation.key_spans, relation.key_length),
            tuple(relation.key_planes if values is None else values for values in relation.curves),
            (1 / relation.time_unit, 1 / relation.distance_unit),
        )
        arguments = *buffers, shared, self.layout, *scalars
        start(kernel, math.prod(self.shape), arguments, plan, self.tiling)

    @contextmanager
    def partials(self, grads: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, ...]]:
        """Buffers for each program's share of the curves' gradients, which are then summed into `grads`."""
        unread, curves = self.relation.key_planes, self.relation.curves
        partials = tuple(unread if x is None else x.new_empty(*self.shape, x.shape[1]) for x in curves)
        yield partials
        for name, partial in zip(_CURVES, partials, strict=True):
            if name in grads:
                torch.sum(partial, (0, 2), out=grads[name])


def _side(planes: Tensor, spans: Tensor, length: int) -> tuple[Tensor, Tensor, int, int]:
    return planes.contiguous(), spans.contiguous(), conceal(planes.shape[1] * planes.shape[2]), conceal(length)


def start(kernel: Any, programs: int, arguments: tuple[Any, ...], plan: Plan, tiling: Tiling) -> None:
    """Run kernel(*arguments, plan) on the device of its first argument."""
    run(kernel, programs, (*arguments, plan._replace(own=tiling.own, step=tiling.step)), tiling, arguments[0].device)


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
