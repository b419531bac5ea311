"""Launchers of the C++ attention and bias kernels, and the way tensors reach the extension."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastpoi import _C
from fastpoi.ops.relation import Relation


def view(tensor: Tensor | None) -> np.ndarray | None:
    """`tensor` as the kernels read it: half precision widened, and a last stride of 1."""
    if tensor is None:
        return None
    if tensor.dtype in (torch.float16, torch.bfloat16):
        tensor = tensor.float()
    return (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).numpy(force=True)


@contextmanager
def filling(*tensors: Tensor) -> Iterator[list[np.ndarray]]:
    """Float32 arrays to write results to. Those of half-precision tensors are narrowed at the end."""
    wide = [x if x.dtype == torch.float32 else torch.empty_like(x, dtype=torch.float32) for x in tensors]
    yield [x.numpy() for x in wide]
    for tensor, result in zip(tensors, wide, strict=True):
        if result is not tensor:
            tensor.copy_(result)


def seed_value(seed: Tensor | None) -> int:
    return 0 if seed is None else int(seed)


def relation_fields(relation: Relation, steps: Tensor | None = None) -> tuple[Any, ...]:
    return (
        view(relation.query_planes.flatten(1)),
        view(relation.query_spans),
        view(relation.key_planes.flatten(1)),
        view(relation.key_spans),
        [view(values) for values in (*relation.curves, steps)],
        *relation[7:],
    )


def curve_buffers(grads: Sequence[Tensor]) -> list[np.ndarray | None]:
    """The buffers for the time, distance, daily and steps curves, with None for those that are absent."""
    return [grad.numpy() if grad.dim() == 2 else None for grad in grads] + [None] * (4 - len(grads))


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
    inputs = view(q), view(k), view(v), relation_fields(relation), seed_value(seed), causal, scale, dropout_p
    with filling(out, lse) as results:
        _C.attention_forward((*inputs, *results), torch.get_num_threads())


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
    inputs = view(q), view(k), view(v), relation_fields(relation), seed_value(seed), causal, scale, dropout_p
    saved = (*inputs, view(out), view(lse))
    with filling(*grads[:3]) as (dq, dk, dv):
        _C.attention_backward(saved, view(grad), dq, dk, dv, curve_buffers(grads[3:]), torch.get_num_threads())


def bias_forward(relation: Relation, out: Tensor) -> None:
    with filling(out) as (result,):
        _C.bias_forward(relation_fields(relation), result, torch.get_num_threads())


def bias_backward(relation: Relation, grad: Tensor, grads: list[Tensor]) -> None:
    _C.bias_backward(relation_fields(relation), view(grad), curve_buffers(grads), torch.get_num_threads())
