"""Negatives drawn by popularity and distance."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi import _C
from fastpoi.data.pairs import distinct_keys
from fastpoi.ops.operator import uncompiled
from fastpoi.ops.trajectory import require_degrees, unit_vectors

MAX_IDS = 2**31 - 2
MAX_DRAWS = 2**31
MAX_NEIGHBOURS = 20_000
_NEVER = -math.inf  # the count that marks an excluded id
_STATE = ("coords", "counts", "visited", "settings")


def _tensor(values: Any, dtype: torch.dtype) -> Tensor:
    """A private CPU copy of a tensor, an array or a list."""
    given = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    return given.to("cpu", dtype, copy=True).contiguous()


def _ids(name: str, ids: Tensor) -> np.ndarray:
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dtype == torch.bool:
        raise TypeError(f"{name} must be a tensor of integers")
    return np.ascontiguousarray((ids if ids.is_cpu else ids.cpu()).numpy(), np.int64).ravel()


def _visit_keys(visited: tuple[Any, Any] | None, pois: int) -> Tensor:
    """Sorted, distinct user * 2**32 + poi."""
    if visited is None:
        return torch.zeros(0, dtype=torch.int64)
    users, visits = (_ids("visited", torch.as_tensor(ids)) if len(ids) else np.zeros(0, np.int64) for ids in visited)
    if users.shape != visits.shape:
        raise ValueError(f"visited has {len(users)} user ids and {len(visits)} POI ids; pass one of each a visit")
    for name, ids, stop in (("user", users, MAX_IDS + 1), ("POI", visits, pois)):
        if ((ids < 0) | (ids >= stop)).any():
            raise ValueError(f"visited has a {name} id outside 0 to {stop - 1}")
    return torch.from_numpy(distinct_keys(users, visits))


class NegativeSampler(nn.Module):
    """Exact draws, with replacement, in proportion to

        popularity_weight * (counts[j] / counts.max())**power + (1 - popularity_weight) * exp(-km(anchor, j) / decay_km)

    It works on the CPU in full precision, whatever `.to()` is told, and returns results on the anchors' device.

    Args:
        coords: [P, 2] degrees; may be None when `popularity_weight` is 1.
        counts: [P] visits.
        exclude_anchor: never draw the anchor itself.
        visited: (user_ids, poi_ids). A call with `users` never draws a user's own POIs.
        exclude: ids that are never drawn, such as padding. Their counts are not read, and they may be anchors.
    """

    _neighbours = 0

    def __init__(
        self,
        coords: Any,
        counts: Any,
        popularity_weight: float = 0.5,
        power: float = 1.0,
        decay_km: float = 1.0,
        exclude_anchor: bool = False,
        visited: tuple[Any, Any] | None = None,
        *,
        exclude: Any = None,
    ) -> None:
        super().__init__()
        # Plain attributes, not buffers: `.half()` would round those, and DistributedDataParallel broadcast them.
        self.counts = _tensor(counts, torch.float64)
        never = (
            _ids("exclude", torch.as_tensor(exclude))
            if exclude is not None and torch.as_tensor(exclude).numel()
            else np.zeros(0, int)
        )
        if self.counts.dim() == 1:
            if ((never < 0) | (never >= len(self.counts))).any():
                raise ValueError(f"exclude has an id outside 0 to {len(self.counts) - 1}")
            self.counts[self.counts == _NEVER] = torch.nan  # refused below
            self.counts[never] = _NEVER
        self.coords = torch.zeros(0, 2, dtype=torch.float64) if coords is None else _tensor(coords, torch.float64)
        self.visited = _visit_keys(visited, self.counts.numel())
        settings = [popularity_weight, power, decay_km, exclude_anchor, visited is not None, self._neighbours]
        self.settings = torch.tensor(settings, dtype=torch.float64, device="cpu")
        self._build()

    def _build(self) -> None:
        popularity_weight, power, decay_km, exclude_anchor, self._knows_visits, *neighbours = self.settings.tolist()
        counts, coords = self.counts, self.coords
        if counts.dim() != 1 or not 1 <= len(counts) <= MAX_IDS:
            raise ValueError(f"counts has shape {list(counts.shape)}; expected [P], with 1 <= P < 2**31 - 1")
        if not ((counts.isfinite() & (counts >= 0)) | (counts == _NEVER)).all():
            raise ValueError("counts has a value that is negative or not finite")
        if not 0 <= popularity_weight <= 1:
            raise ValueError(f"popularity_weight is {popularity_weight}; it must be from 0 to 1")
        if not 0 <= power < math.inf:
            raise ValueError(f"power is {power}; it must be at least 0")
        if not 1e-6 <= decay_km < math.inf:
            raise ValueError(f"decay_km is {decay_km}; it must be finite and at least 1e-6")
        if coords.shape != (len(counts), 2) and (coords.numel() or popularity_weight < 1 or any(neighbours)):
            raise ValueError(f"coords has shape {list(coords.shape)}; counts calls for {[len(counts), 2]}")
        require_degrees(coords)
        self._native = _C.Sampler(
            unit_vectors(coords).T.contiguous().numpy(),
            counts.numpy(),
            popularity_weight,
            power,
            decay_km,
            bool(exclude_anchor),
            self.visited.numpy(),
            int(sum(neighbours)),
            torch.get_num_threads(),
        )

    @uncompiled
    def forward(
        self,
        anchors: Tensor,
        num_negatives: int,
        users: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Tensor]:
        """POI ids and their `log_weight`, both of shape anchors.shape + (num_negatives,).

        `users` has the anchors' shape, with 1 for any size. The seed comes from `generator`, or from torch's default.
        """
        flat = _ids("anchors", anchors)
        if not isinstance(num_negatives, int | np.integer) or not 0 <= num_negatives <= MAX_DRAWS // max(len(flat), 1):
            raise ValueError(f"num_negatives is {num_negatives}; pass a whole number >= 0, for at most 2**31 draws")
        if (users is not None) != bool(self._knows_visits):
            raise ValueError("users goes with visited: pass both, to the call and to the constructor, or neither")
        owners = None
        if users is not None:
            _ids("users", users)
            if users.dim() != anchors.dim() or any(
                a not in (1, b) for a, b in zip(users.shape, anchors.shape, strict=True)
            ):
                raise ValueError(
                    f"users has shape {list(users.shape)}; expected {list(anchors.shape)}, with 1 for any size"
                )
            owners = _ids("users", users.expand(anchors.shape))
        seed = torch.randint(1 << 62, (), generator=generator, device="cpu" if generator is None else generator.device)
        ids, log_weight = (np.empty((*anchors.shape, num_negatives), kind) for kind in (np.int64, np.float32))
        self._native.draw(flat, owners, int(seed), ids.ravel(), log_weight.ravel(), torch.get_num_threads())
        drawn = torch.from_numpy(ids), torch.from_numpy(log_weight)
        return drawn if anchors.is_cpu else (drawn[0].to(anchors.device), drawn[1].to(anchors.device))

    @uncompiled
    def log_weight(self, anchors: Tensor, ids: Tensor) -> Tensor:
        """The formula's logarithm, not normalised and ignoring exclusions. `ids` is shaped as anchors, or + (k,)."""
        flat, chosen = _ids("anchors", anchors), _ids("ids", ids)
        if anchors.shape not in (ids.shape, ids.shape[:-1]):
            raise ValueError(f"ids has shape {list(ids.shape)}; expected {list(anchors.shape)}, or one more dimension")
        out = np.empty(len(chosen), np.float32)
        self._native.log_weight(flat, chosen, out, torch.get_num_threads())
        return torch.from_numpy(out).view(ids.shape).to(anchors.device)

    def __getstate__(self) -> dict[str, Any]:
        # Arrays, because torch would move tensors to shared memory, from under the native object that reads them.
        state = {name: value for name, value in self.__dict__.items() if name != "_native"}
        return state | {name: state[name].numpy() for name in _STATE}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {name: torch.from_numpy(state[name]) for name in _STATE})
        self._build()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: getattr(self, name).clone() for name in _STATE})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        missing_keys = rest[2]
        absent = [prefix + name for name in _STATE if prefix + name not in state_dict]
        missing_keys.extend(absent)
        if not absent:
            # Built aside, so that a state that is refused leaves this sampler whole.
            given = {name: _tensor(state_dict[prefix + name], getattr(self, name).dtype).numpy() for name in _STATE}
            loaded = object.__new__(NegativeSampler)
            loaded.__setstate__(self.__getstate__() | given)
            self.__dict__.update(loaded.__dict__)

    def extra_repr(self) -> str:
        popularity_weight, power, decay_km, *_ = self.settings.tolist()
        return f"{len(self.counts)} POIs, {popularity_weight=}, {power=}, {decay_km=}"


class NearestSampler(NegativeSampler):
    """GeoSAN's sampler: exact draws among the anchor's nearest other POIs, uniformly or by log(1 + count).

    Its calls are NegativeSampler's. Its memory is linear in P; building it takes time in P times `neighbours`.

    Args:
        counts: [P] visits, or None for uniform draws.
        neighbours: counted among the POIs that are not in `exclude`. Equally far POIs are taken in a fixed order.
    """

    def __init__(
        self,
        coords: Any,
        counts: Any = None,
        neighbours: int = 2000,
        visited: tuple[Any, Any] | None = None,
        *,
        exclude: Any = None,
    ) -> None:
        if not isinstance(neighbours, int | np.integer) or not 1 <= neighbours <= MAX_NEIGHBOURS:
            raise ValueError(f"neighbours is {neighbours!r}; pass a whole number from 1 to {MAX_NEIGHBOURS:,}")
        if coords is None:
            raise ValueError("coords is None, but neighbours are found by distance; pass [P, 2] degrees")
        self._neighbours = neighbours
        weights = torch.ones(len(coords)) if counts is None else _tensor(counts, torch.float64).log1p()
        super().__init__(coords, weights, 1.0, exclude_anchor=True, visited=visited, exclude=exclude)

    def extra_repr(self) -> str:
        return f"{len(self.counts)} POIs, neighbours={int(self.settings[5])}"
