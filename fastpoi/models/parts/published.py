"""What the published baselines share: the choice between their own scoring and NextPOIHead."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

from fastpoi.config import Config
from fastpoi.data import signals
from fastpoi.data.corpus import Corpus
from fastpoi.data.sequences import Sequences
from fastpoi.errors import InputError
from fastpoi.models.base import Recommender
from fastpoi.models.parts.attention import LayerSettings
from fastpoi.models.parts.head import ReturnSettings, make_head
from fastpoi.nn import IntervalEncoderLayer, RelationBias
from fastpoi.nn.batch import Batch
from fastpoi.nn.functional import row_sums
from fastpoi.settings import setting


@dataclass(frozen=True, kw_only=True)
class PublishedConfig(Config, ReturnSettings):
    head: str = setting("own", choices=("own", "next-poi"))
    return_heads: int = 0
    poi_rows: bool = True
    context: int = 100
    poi_dropout: float = 0.0
    distance_term: bool = False
    popularity_weight: float = 1.0
    power: float = 0.0
    patience: int = 4
    min_steps: int = 750  # from random weights, validation can stay at popularity's score for hundreds
    tolerance: float = 0.0
    batch_checkins: int = 4096
    balance: float = 0.0
    weight_decay: float = 0.0

    @classmethod
    def defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """With NextPOIHead, all but the encoder's shape is as in msan-plus."""
        if str(given.get("head")).strip().lower() != "next-poi":
            return {}
        usual = {own.name: own.default for own in (*fields(Config), *fields(ReturnSettings))}
        kept = ("model", "dim", "context", "poi_rows")
        return {name: value for name, value in usual.items() if name not in kept} | super().defaults(given)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.head == "own") != (self.return_heads == 0):
            raise InputError(f"return_heads is {self.return_heads}, but head is {self.head}; only next-poi has them")


class PublishedModel(Recommender):
    """A subclass passes its states through `with_target_time`, since few of these models have a use for it."""

    def __init__(self, config: PublishedConfig, corpus: Corpus, *, extra_rows: int = 0, width: int = 0) -> None:
        super().__init__(config, corpus)
        self.own_head = own = config.head == "own"
        self.head = make_head(config, corpus, composed=not own, project=not own, features=True, extra_rows=extra_rows)
        told = own and config.takes_time and width
        self.target_times = nn.Parameter(torch.zeros(signals.TIME_SLOTS, width)) if told else None

    def describe(self, sequences: Sequences, generator: torch.Generator | None) -> Batch:
        return {"poi_rows": self.poi_rows(sequences, generator), "times": signals.time_ids(sequences)}

    def with_target_time(self, hidden: Tensor, batch: Batch) -> Tensor:
        return hidden if self.target_times is None else hidden + row_sums(self.target_times, batch["times"][:, 1:])


def plain_layers(config: LayerSettings, width: int, norm_first: bool) -> nn.ModuleList:
    """Causal Transformer layers with no curves."""
    return nn.ModuleList(
        IntervalEncoderLayer(
            width,
            config.heads,
            width,
            config.dropout,
            norm_first=norm_first,
            relation=RelationBias(1, 0, distance_knots=0),
        )
        for _ in range(config.layers)
    )
