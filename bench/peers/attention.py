"""Causal attention with the bias in plain PyTorch, and two layers from other papers."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from bench.peers import curves


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout_p: float, causal: bool = True) -> Tensor:
    """With a dense bias. On the CPU the plain products beat SDPA, whose fused kernel has no gradient for a mask."""
    n, size = q.shape[-2:]
    if causal:
        bias = bias + torch.full((n, n), -torch.inf, device=q.device).triu(1)
    if not q.is_cuda:
        return functional.dropout(((q * size**-0.5) @ k.mT + bias).softmax(-1), dropout_p) @ v
    return padded_sdpa(q, k, v, attn_mask=bias.to(q.dtype), dropout_p=dropout_p)


def padded_sdpa(q: Tensor, k: Tensor, v: Tensor, **options: object) -> Tensor:
    """CUDA's fused kernels want a head size that is a multiple of 8."""
    size = q.shape[-1]
    if q.is_cuda and size % 8:
        q, k, v = (functional.pad(x, (0, -size % 8)) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, scale=size**-0.5, **options)[..., :size]


def as_written(
    q: Tensor, k: Tensor, v: Tensor, seconds: Tensor, points: Tensor, bounds: Tensor, units: tuple[float, float]
) -> Tensor:
    """MSAN's equations 1 and 5, which are also STAN's layer: a vector [B, n, n, d] for each pair, then its sum."""
    gap, far = curves.intervals(seconds, points)
    total = 0
    for interval, (lower, upper), most in zip((gap.abs(), far), bounds, units, strict=True):
        interval = interval.clamp(max=most)[..., None]
        total = total + (lower * (most - interval) + upper * interval) / most
    return attend(q, k, v, total.sum(-1)[:, None], 0.0)


def flashback(states: Tensor, seconds: Tensor, points: Tensor, per_day: float, per_km: float) -> Tensor:
    """Flashback's average of earlier states (Yang et al., IJCAI 2020), with distance in km."""
    gap, far = curves.intervals(seconds, points)
    days = gap.abs() / 86_400
    weights = ((1 + (2 * math.pi * days).cos()) / 2 * (-per_day * days - per_km * far).exp() + 1e-10).tril()
    return (weights @ states) / weights.sum(-1, keepdim=True)


def flex(
    seconds: Tensor, points: Tensor, units: tuple[float, float], options: dict[str, int] | None
) -> Callable[..., Tensor]:
    """FlexAttention with the same learnable curves, as a function of q, k, v, time and distance."""
    n = seconds.shape[1]
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, n, n, device=seconds.device)
    # As in our kernels: coordinates in units of the curve, a short series for the arc, and no logarithm.
    radius = curves.EARTH_KM / units[1]
    x, y, z = (plane * radius for plane in points)
    kernel = functools.partial(flex_attention, kernel_options=options)
    if seconds.is_cuda:
        kernel = torch.compile(kernel, dynamic=False)

    def lookup(values: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        # A learnable tensor may be indexed only once, so intercepts and slopes are apart.
        last, rise = values.shape[1] - 1, values.diff()
        if last == 1:  # the intercept adds the same to a whole row, which a softmax ignores
            only = rise[:, 0].contiguous()
            return lambda head, position: only[head] * position.clamp(max=2)
        intercept, slope = values[:, :-1] - rise, rise * 0.5 ** torch.arange(last, device=values.device)

        def at(head: Tensor, position: Tensor) -> Tensor:
            position = position.clamp(max=2.0**last * (1 - 2**-24))
            segment = (position.view(torch.int32) >> 23) - 127  # the exponent, since knots double
            return intercept[head, segment] + slope[head, segment] * position

        return at

    def run(q: Tensor, k: Tensor, v: Tensor, time: Tensor, distance: Tensor) -> Tensor:
        of_time, of_distance, size = lookup(time), lookup(distance), q.shape[-1]

        def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            square = (x[b, i] - x[b, j]).square() + (y[b, i] - y[b, j]).square() + (z[b, i] - z[b, j]).square()
            far = square * (square + 1e-30).rsqrt() * (1 + square * (1 / (24 * radius**2)))
            gap = (seconds[b, i] - seconds[b, j]).float().abs()
            return score + of_time(h, 1 + gap * (1 / units[0])) + of_distance(h, 1 + far)

        if size % 16:
            q, k, v = (functional.pad(part, (0, -size % 16)) for part in (q, k, v))
        return kernel(q, k, v, score_mod=score_mod, block_mask=mask, scale=size**-0.5)[..., :size]

    return run
