"""The dropout mask that every back end replays, as a PyTorch reference.

Each stream (a head of a sequence), each row and each column gets a random 32-bit key from torch's generator. A pair's
word is the product of its three keys, and its high bits decide: multiply-shift hashing, at one multiplication a pair.
No tile size changes a mask.
"""

import torch
from torch import Tensor


def check_probability(dropout_p: float) -> None:
    if not 0 <= dropout_p < 1:
        raise ValueError(f"the dropout probability is {dropout_p}; it must be at least 0 and below 1")


def draw_keys(dropout_p: float, count: int, device: torch.device) -> Tensor | None:
    """Int32 keys of rows, columns and streams, in that order. Drawn outside the op, or compile would merge calls."""
    check_probability(dropout_p)
    return torch.randint(-(2**31), 2**31 - 1, (count,), dtype=torch.int32, device=device) if dropout_p else None


def keep_mask(streams: Tensor, rows: Tensor, columns: Tensor, dropout_p: float) -> Tensor:
    """Bool [*streams.shape, rows, columns] from their keys, true where a value is kept."""
    words = ((streams.long()[..., None] | 1) * rows).int().long()[..., None] * columns
    return (words & 0xFFFFFFFF) >= int(dropout_p * 2**32)
