"""The settings of a run, in sections: reading, splitting, training, and the chosen model's.

The defaults here are msan-plus's. A model's own config, beside its class, adds settings and changes defaults.
"""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from fastpoi.data.options import DataSettings
from fastpoi.errors import InputError
from fastpoi.settings import Settings, setting, setting_name, unknown_setting


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(Settings):
    seed: int = setting(0, most=2**63 - 1)
    epochs: int = 0  # exactly so many; 0 stops on validation
    max_epochs: int = setting(100, 1)
    min_steps: int = setting(0, 0, 10**9)  # before which training is not stopped early
    patience: int = setting(3, 1)  # epochs without a better validation score
    tolerance: float = setting(0.003, 0, 1, was=0.0)  # the share by which a score must be better to count for that
    stop_on: str = setting("mrr", choices=("mrr", "acc@1", "acc@5", "acc@10", "acc@20"))  # that score
    validation_users: int = setting(5000, 1)  # the fixed sample that is scored during training
    refit: bool = False  # then train again on all rows
    batch_checkins: int = setting(0, 0, 2**18)  # for each process; 0 is a 64th of them, from 1,024 to 4,096
    balance: float = setting(0.5, 0, 1, was=0.0)  # how far the loss favours short histories and late check-ins
    last_window_only: bool = False  # learn from each user's last `context` check-ins alone
    learning_rate: float = 0.005  # AdamW's, for the dense weights
    weight_decay: float = 1.0
    curve_learning_rate: float = 0.01
    embedding_learning_rate: float = 0.0002  # for the rows of POIs, cells and users
    embedding_weight_decay: float = 0.0
    average_decay: float = setting(0.99, 0, 0.9999)  # of the dense weights' running average; 0 for none
    checkpoint_seconds: float = 120.0


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """What every model has."""

    dim: int = setting(64, 1, 256)
    context: int = setting(512, 1, 8192)  # check-ins of history
    dropout: float = setting(0.1, 0, 0.99)
    poi_dropout: float = setting(0.9, 0, 0.99)  # how often an input hides its POI's own row
    target_time: bool = False  # tell the model when the next check-in happens
    timed_share: float = setting(0.0, 0, 1)  # of the training steps that are told it anyway, so that `at` works
    distance_term: bool = True  # the distance curve in the catalogue's score
    loss: str = setting("softmax", choices=("softmax", "full-softmax", "bce", "weighted-bce", "bpr", "bpr-max"))
    bpr_regularization: float = 0.01  # of BPR-max
    temperature: float = setting(1.0, 1e-6)  # of weighted-bce
    negatives: int = setting(16, 1, 4096)  # for each check-in
    exclude: str = setting("none", choices=("none", "visited", "anchor"))  # what the sampler leaves out
    nearest: int = setting(0, 0, 20_000)  # draw among the target's so many nearest POIs, as NearestSampler does
    popularity_weight: float = setting(0.5, 0, 1)  # this and the next two are NegativeSampler's
    power: float = 1.0
    decay_km: float = setting(1.0, 1e-6, 1e6)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nearest and self.exclude == "visited":
            raise InputError("a user may have visited all of a target's nearest POIs; with nearest, set exclude=none")
        if self.loss == "softmax" and (self.exclude != "none" or self.nearest):
            raise InputError("loss=softmax needs every POI to be drawable; set exclude=none and nearest=0")

    @property
    def takes_time(self) -> bool:
        return self.target_time or self.timed_share > 0


class _ByModel(type):
    """Makes `Config(model=NAME)` that model's config, with the defaults that its given settings call for."""

    def __call__(cls: Any, **settings: Any) -> Any:
        chosen = _config_type(settings.get("model", cls.model)) if cls is Config else cls
        chosen.check_names(settings)
        return type.__call__(chosen, **chosen.defaults(settings) | settings)


@dataclass(frozen=True, kw_only=True)
class Config(ModelSettings, TrainingSettings, DataSettings, metaclass=_ByModel):
    """`Config(model=NAME, ...)` is that model's config, with its defaults. docs/models.md lists the settings."""

    model: str = "msan-plus"

    def __post_init__(self) -> None:
        if _config_type(self.model) is not type(self):
            raise InputError(f"model is {self.model!r}, but these are the settings of {type(self).model}")
        object.__setattr__(self, "model", type(self).model)
        super().__post_init__()

    @classmethod
    def defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """`balance` suits one target for each user. Other protocols judge a busy user more often."""
        one_each = str(given.get("protocol", "last")).strip().lower() == "last"
        return super().defaults(given) | ({} if one_each else {"balance": 0.0})

    @classmethod
    def check_names(cls, settings: dict[str, Any]) -> None:
        for name in settings.keys() - cls.names():
            if any(name in model.config_type.names() for model in _models().values()):
                raise InputError(f"{name} is not a setting of {cls.model}")
            raise unknown_setting(name, cls.names())


def given_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {setting_name(name): value for name, value in settings.items() if value is not None}


def _models() -> dict[str, Any]:
    """Loaded on demand, since the models import this module and torch."""
    return import_module("fastpoi.models").MODELS


def _config_type(name: object) -> type[Config]:
    if (model := _models().get(str(name).strip().lower())) is None:
        raise InputError(f"model is {name!r}; choose one of {', '.join(_models())}")
    return model.config_type
