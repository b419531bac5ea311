"""Pairs of numbers, such as a user and a POI, as one int64 each, which sorts by the first and then the second."""

import numpy as np


def pair_keys(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Both must be from 0 to 2**31 - 1."""
    return np.left_shift(first, 32, dtype=np.int64) | second


def split_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return keys >> 32, keys & 0xFFFFFFFF


def distinct_keys(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """In order. It is several times quicker than np.unique, which hashes."""
    keys = pair_keys(first, second).ravel()
    keys.sort()
    return keys[np.append(True, keys[1:] != keys[:-1])[: len(keys)]]


def find(ordered: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The index of each wanted value among distinct `ordered` ones, or -1."""
    if not len(ordered):
        return np.full(wanted.shape, -1)
    index = np.minimum(np.searchsorted(ordered, wanted), len(ordered) - 1)
    return np.where(ordered[index] == wanted, index, -1)


def ragged(row: np.ndarray, values: np.ndarray, rows: int, padding: float) -> np.ndarray:
    """`values`, sorted by `row`, as [rows, the most in one row]."""
    counts = np.bincount(row, minlength=rows)
    out = np.full((rows, counts.max(initial=0)), padding, values.dtype)
    out[np.arange(out.shape[1]) < counts[:, None]] = values
    return out


def renumber(size: int, *ids: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The distinct values of `ids` with 0 first, and each array as indices into them. No work grows with `size`."""
    flat = np.concatenate([np.zeros(1, np.int64), *(part.ravel() for part in ids)])
    index = np.empty(size, np.int32)  # only the entries that are written are read
    order = np.arange(len(flat), dtype=np.int32)
    index[flat] = order
    distinct = np.sort(flat[index[flat] == order])
    index[distinct] = order[: len(distinct)]
    return distinct, [index[part].astype(np.int64) for part in ids]
