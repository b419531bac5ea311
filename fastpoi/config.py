"""Every setting of a run. A model's name is a preset of them."""

from __future__ import annotations

import difflib
import math
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from fastpoi.data.options import ReadOptions
from fastpoi.errors import InputError


@dataclass(frozen=True)
class Config(ReadOptions):
    """The defaults are msan-plus. Use `Config.create`, which applies a model's preset. docs/models.md explains each."""

    model: str = "msan-plus"
    seed: int = 0

    protocol: str = "last"
    min_user_checkins: int = 0
    min_poi_checkins: int = 0
    min_user_pois: int = 0
    min_poi_users: int = 0

    dim: int = 64
    context: int = 512
    dropout: float = 0.1
    poi_dropout: float = 0.9
    target_time: bool = False
    heads: int = 1
    layers: int = 1
    knots: int = 16
    geography: str = "grid"
    intention: bool = False
    category_levels: int = 2
    history_features: bool = True
    distance_term: bool = True
    return_heads: int = 8
    session_gap_hours: float = 24.0

    loss: str = "softmax"
    poi_loss_weight: float = 0.7
    bpr_regularization: float = 0.01
    negatives: int = 16
    category_negatives: int = 1
    exclude: str = "none"
    popularity_weight: float = 0.5
    power: float = 1.0
    decay_km: float = 1.0

    epochs: int = 0
    max_epochs: int = 100
    patience: int = 4
    stop_on: str = "mrr"
    refit: bool = False
    batch_checkins: int = 4096
    last_window_only: bool = False
    learning_rate: float = 0.005
    curve_learning_rate: float = 0.01
    embedding_learning_rate: float = 0.0004
    weight_decay: float = 1.0
    embedding_weight_decay: float = 0.0
    average_decay: float = 0.99
    validation_users: int = 5000
    checkpoint_seconds: float = 120.0

    @classmethod
    def create(cls, **settings: Any) -> Config:
        """The preset of `settings["model"]`, changed by the other settings. Values may be text, as from `--set`."""
        given = parse_settings(settings)
        return cls(**(PRESETS.get(given.get("model", cls.model), {}) | given))

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} is {getattr(self, name)!r}; choose one of {', '.join(choices)}")
        for field in fields(self):
            least, most = _RANGES.get(field.name, (0, 10**9))
            if field.type in ("int", "float") and not least <= getattr(self, field.name) <= most:
                raise InputError(f"{field.name} is {getattr(self, field.name)}; it must be from {least} to {most}")
        if self.dim % self.heads:
            raise InputError(f"dim is {self.dim}; it must be a multiple of heads, {self.heads}")
        if self.loss == "softmax" and self.exclude != "none":
            raise InputError("loss=softmax needs every POI to be drawable; set exclude=none")
        if self.return_heads and self.loss != "softmax":
            raise InputError("the return head mixes probabilities, so it needs loss=softmax; or set return_heads=0")
        for name in _MSAN_ONLY if self.model == "bilstm" else ("session_gap_hours",):
            if getattr(self, name) != PRESETS[self.model].get(name, getattr(Config, name)):
                raise InputError(f"{name} is not a setting of {self.model}")


_PAPER = {
    "history_features": False,
    "distance_term": False,
    "return_heads": 0,
    "dropout": 0.5,
    "poi_dropout": 0.0,
    "weight_decay": 0.0,
    "average_decay": 0.0,
    "stop_on": "acc@20",
    "patience": 6,
}
PRESETS: dict[str, dict[str, Any]] = {
    "msan-plus": {},
    "msan": _PAPER
    | {
        "dim": 50,
        "context": 100,
        "layers": 2,
        "knots": 2,
        "geography": "quadkey",
        "intention": True,
        "loss": "bce",
        "negatives": 10,
        "exclude": "visited",
        "popularity_weight": 1.0,
        "power": 0.0,
        "learning_rate": 0.001,
        "curve_learning_rate": 0.001,
        "embedding_learning_rate": 0.005,
        "embedding_weight_decay": 0.1,
    },
    "bilstm": _PAPER
    | {
        "context": 80,
        "loss": "bpr-max",
        "exclude": "anchor",
        "negatives": 32,
        "decay_km": 20.0,
        "learning_rate": 0.003,
        "embedding_learning_rate": 0.01,
    },
}
_MSAN_ONLY = (
    "heads",
    "layers",
    "knots",
    "geography",
    "intention",
    "category_levels",
    "history_features",
    "return_heads",
    "poi_loss_weight",
    "category_negatives",
)
_CHOICES = {
    "model": tuple(PRESETS),
    "protocol": ("last", "trajectory"),
    "geography": ("quadkey", "grid", "none"),
    "loss": ("softmax", "bce", "bpr", "bpr-max"),
    "stop_on": ("mrr", "acc@1", "acc@5", "acc@10", "acc@20"),
    "exclude": ("none", "visited", "anchor"),
}
_RANGES: dict[str, tuple[float, float]] = {
    "seed": (0, 2**63 - 1),
    "dim": (1, 256),
    "context": (1, 8192),
    "heads": (1, 32),
    "layers": (1, 32),
    "knots": (2, 16),
    "category_levels": (1, 2),
    "return_heads": (0, 16),
    "negatives": (1, 4096),
    "category_negatives": (1, 4096),
    "decay_km": (1e-6, 1e6),
    "batch_checkins": (1, 2**18),
    **dict.fromkeys(("max_epochs", "patience", "validation_users"), (1, 10**9)),
    **dict.fromkeys(("poi_loss_weight", "popularity_weight"), (0, 1)),
    **dict.fromkeys(("dropout", "poi_dropout"), (0, 0.99)),
    "average_decay": (0, 0.9999),
}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def parse_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` with each value in its field's type. Those that are None are left out."""
    kinds = {field.name: field.type for field in fields(Config)}
    parsed = {}
    for spelled, value in settings.items():
        name = spelled.strip().lower().replace("-", "_")
        if name not in kinds:
            close = difflib.get_close_matches(name, kinds, 3)
            hint = f"did you mean {' or '.join(close)}?" if close else f"the settings are {', '.join(kinds)}"
            raise InputError(f"there is no setting {spelled!r}; {hint}")
        if value is not None:
            parsed[name] = _parse(name, kinds[name], value)
    return parsed


def _parse(name: str, kind: object, value: Any) -> Any:
    try:
        if kind == "bool":
            return _TRUTH[str(value).strip().lower()]
        if kind == "int" and isinstance(value, str | Integral):
            return int(value)
        if kind == "float" and isinstance(value, str | Real) and math.isfinite(float(value)):
            return float(value)
        if kind not in ("int", "float"):
            return str(value).strip().lower() if name in _CHOICES else str(value)
    except (KeyError, ValueError):
        pass
    wanted = {"bool": "true or false", "int": "a whole number"}.get(str(kind), "a number")
    raise InputError(f"{name} is {value!r}; give {wanted}")
