"""The counter-based generator that every back end's dropout replays, as a PyTorch reference.

Each row and each column of a stream gets a well-mixed 32-bit key, once. A pair then costs two multiplications.
No counter holds a flat offset, so nothing overflows at 2^31 pairs, and no tile size changes a mask.
"""

import torch
from torch import Tensor

WORD = 0xFFFFFFFF
GOLDEN, FIRST, SECOND = 0x9E3779B9, 0x7FEB352D, 0x846CA68B


def draw_seed(dropout_p: float, device: torch.device) -> Tensor | None:
    """An int64 [1] from torch's generator, or None without dropout. Drawn outside the op, or compile merges calls."""
    if not 0 <= dropout_p < 1:
        raise ValueError(f"the dropout probability is {dropout_p}; it must be at least 0 and below 1")
    return torch.randint(1 << 62, (1,), device=device) if dropout_p else None


def _scramble(x: Tensor) -> Tensor:
    x = (x * FIRST) & WORD
    return ((x ^ (x >> 15)) * SECOND) & WORD


def _mix(x: Tensor) -> Tensor:
    x = x & WORD
    x = _scramble(x ^ (x >> 16))
    return x ^ (x >> 16)


def keep_mask(seed: Tensor, dropout_p: float, sequences: int, heads: int, rows: int, columns: int) -> Tensor:
    """Bool [sequences, heads, rows, columns], true where a value is kept. Rows and columns count slots."""
    sequence, head, row, column = (torch.arange(n, device=seed.device) for n in (sequences, heads, rows, columns))
    stream = _mix(_mix(seed + sequence * GOLDEN)[:, None] + (seed >> 32) + head * GOLDEN)[..., None]
    row_key = _mix(stream + 2 * row * GOLDEN)
    column_key = _mix(stream + (2 * column + 1) * GOLDEN)
    return _scramble(row_key[..., None] ^ column_key[..., None, :]) >= int(dropout_p * 2**32)
