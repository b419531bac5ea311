"""MSAN, from "Next Point-of-Interest Recommendation Based on Joint Mining of Spatial-Temporal and Semantic Sequential
Patterns". docs/models.md lists where the paper needed a reading.
"""

from dataclasses import dataclass

from torch import Tensor

from fastpoi.config import Config
from fastpoi.data.corpus import Corpus
from fastpoi.models.base import Encoding
from fastpoi.models.parts.attention import AttentionEncoder
from fastpoi.models.parts.head import ReturnSettings, make_head
from fastpoi.models.parts.inputs import CheckinEncoder, InputSettings
from fastpoi.models.parts.intention import IntentionSettings, make_intention
from fastpoi.models.parts.stack import AttentionModel
from fastpoi.nn.batch import Batch


@dataclass(frozen=True, kw_only=True)
class MSANConfig(Config, IntentionSettings, InputSettings, ReturnSettings):
    model: str = "msan"
    dim: int = 50
    context: int = 100
    dropout: float = 0.5
    poi_dropout: float = 0.0
    layers: int = 2
    knots: int = 2
    geography: str = "quadkey"
    intention: bool = True
    history_features: bool = False
    distance_term: bool = False
    return_heads: int = 0
    loss: str = "bce"
    negatives: int = 10
    exclude: str = "visited"
    popularity_weight: float = 1.0
    power: float = 0.0
    patience: int = 6
    tolerance: float = 0.0
    batch_checkins: int = 4096
    balance: float = 0.0
    stop_on: str = "acc@20"
    learning_rate: float = 0.001
    weight_decay: float = 0.0
    curve_learning_rate: float = 0.001
    embedding_learning_rate: float = 0.005
    embedding_weight_decay: float = 0.1
    average_decay: float = 0.0


class MSAN(AttentionModel):
    """Figure 3: an intention task over categories, and a POI task that also reads the intention."""

    config_type = MSANConfig

    def __init__(self, config: MSANConfig, corpus: Corpus) -> None:
        super().__init__(config, corpus)
        self.inputs = CheckinEncoder(config)  # STE
        self.encoder = AttentionEncoder(config, corpus)  # STIE and STAM
        self.intention = make_intention(config, corpus, self.notes)  # HSE and HIAM
        self.head = make_head(config, corpus, composed=config.geography == "grid")  # equations 12 and 13
        if not config.return_heads:
            self.initialise_as_copy()

    def encode(self, batch: Batch, table: Tensor) -> Encoding:
        sequence_features = self.encoder(self.inputs(batch, table), batch["trajectory"])
        if self.intention is None:
            return Encoding(sequence_features)
        time_intervals = self.encoder.shared_curves(with_distance=False)
        return Encoding(sequence_features, self.intention(batch, self.inputs.times, time_intervals))
