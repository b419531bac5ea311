"""The default model: one attention encoder, and NextPOIHead."""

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
class MSANPlusConfig(Config, IntentionSettings, InputSettings, ReturnSettings):
    model: str = "msan-plus"


class MSANPlus(AttentionModel):
    config_type = MSANPlusConfig

    def __init__(self, config: MSANPlusConfig, corpus: Corpus) -> None:
        super().__init__(config, corpus)
        self.inputs, self.encoder = CheckinEncoder(config), AttentionEncoder(config, corpus)
        self.intention = make_intention(config, corpus, self.notes)  # none by default
        self.head = make_head(config, corpus, composed=config.geography == "grid")
        if not config.return_heads:
            self.initialise_as_copy()

    def encode(self, batch: Batch, table: Tensor) -> Encoding:
        hidden = self.encoder(self.inputs(batch, table), batch["trajectory"])
        if self.intention is None:
            return Encoding(hidden)
        return Encoding(hidden, self.intention(batch, self.inputs.times, self.encoder.shared_curves(False)))
