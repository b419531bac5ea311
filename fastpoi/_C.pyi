"""The extension. Its callers are fastpoi.ops and fastpoi.nn, which check shapes; it is not a public interface."""

from collections.abc import Callable
from typing import Any

import numpy as np

_Array = np.ndarray | None
_Fields = tuple[Any, ...]

def instruction_sets() -> list[str]: ...
def use_instruction_set(name: str, /) -> None: ...
def prepare_trajectory(*arguments: Any) -> int: ...
def prepare_float_trajectory(*arguments: Any) -> int: ...

# The kernels, whose arguments are in csrc/bindings.cpp.
def __getattr__(name: str) -> Callable[..., None]: ...

class Crowd:
    def __init__(
        self, user_offsets: _Array, pois: _Array, times: _Array, points: _Array, categories: _Array, threads: int, /
    ) -> None: ...
    def describe(self, asking: _Fields, candidates: _Array, out: _Array, threads: int, /) -> None: ...
    def list(self, asking: _Fields, threads: int, /) -> tuple[np.ndarray, np.ndarray]: ...

class Sampler:
    def __init__(
        self,
        points: _Array,
        counts: _Array,
        popularity_weight: float,
        power: float,
        decay_km: float,
        exclude_anchor: bool,
        visited: _Array,
        nearest: int,
        threads: int,
        /,
    ) -> None: ...
    def draw(
        self, anchors: _Array, users: _Array, seed: int, ids: _Array, log_weights: _Array, threads: int, /
    ) -> None: ...
    def log_weight(self, anchors: _Array, ids: _Array, log_weights: _Array, threads: int, /) -> None: ...
