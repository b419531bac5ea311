"""What attention and the return head share: a tile's scores in base 2, and the running softmax over tiles."""

import math

import triton
import triton.language as tl

from fastpoi.kernels.curves import add_bias, find_positions

LOG2_E = tl.constexpr(math.log2(math.e))
INFINITY = tl.constexpr(math.inf)
# A finite floor for a running maximum, so that a row that has seen no key yet never computes inf - inf.
FLOOR = tl.constexpr(-3e38)


@triton.jit
def score_tile(
    dots: tl.tensor,
    query: tl.tuple,
    key: tl.tuple,
    tables: tl.tuple,
    rates: tl.tuple,
    scale: tl.tensor,
    P: tl.constexpr,
) -> tuple:
    """A tile's scores, and its pairs' positions on the curves."""
    positions = find_positions(query, key, rates, dots, P)
    return add_bias(dots * (scale * LOG2_E), tables, positions, P), positions


@triton.jit
def hide(
    scores: tl.tensor, real: tl.tensor, query_slots: tl.tensor, key_slots: tl.tensor, lead: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """Mask an edge tile. `real` is for its columns: a padded row spoils only itself, and is cleared at the end."""
    seen = real[None, :]
    if P.causal:
        seen = seen & (key_slots <= query_slots + lead)
    return tl.where(seen, scores, -INFINITY)


@triton.jit
def empty_softmax(P: tl.constexpr) -> tuple:
    """Each row's (peak, mass): its log-sum-exp is peak + log2(mass)."""
    return tl.full([P.own], FLOOR, tl.float32), tl.full([P.own], 0.0, tl.float32)


@triton.jit
def extend_softmax(softmax: tl.tuple, scores: tl.tensor) -> tuple:
    """(the softmax with a tile added, the tile's weights, the factor by which the earlier weights shrank)."""
    peak = tl.maximum(softmax[0], tl.max(scores, 1))
    weights, decay = tl.exp2(scores - peak[:, None]), tl.exp2(softmax[0] - peak)
    return (peak, softmax[1] * decay + tl.sum(weights, 1)), weights, decay


@triton.jit
def log2_sum(softmax: tl.tuple) -> tl.tensor:
    empty = softmax[1] == 0
    return tl.where(empty, -INFINITY, softmax[0] + tl.log2(tl.where(empty, 1.0, softmax[1])))
