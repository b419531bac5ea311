"""TiSASRec (Li, Wang and McAuley, WSDM 2020). docs/baselines.md lists where it differs from its authors' code."""

from dataclasses import dataclass

from torch import Tensor, nn

from fastpoi.data.corpus import Corpus
from fastpoi.models.base import Encoding
from fastpoi.models.parts.attention import LayerSettings
from fastpoi.models.parts.published import PublishedConfig, PublishedModel, plain_layers
from fastpoi.nn import IntervalTables
from fastpoi.nn.batch import Batch
from fastpoi.nn.functional import linear, row_sums
from fastpoi.settings import setting


@dataclass(frozen=True, kw_only=True)
class TiSASRecConfig(PublishedConfig, LayerSettings):
    model: str = "tisasrec"
    max_interval: int = setting(256, 1, 4096)  # in units of the smallest gap
    layers: int = 2
    dropout: float = 0.5
    loss: str = "bce"
    negatives: int = 1
    exclude: str = "visited"
    learning_rate: float = 0.003
    embedding_learning_rate: float = 0.003
    embedding_weight_decay: float = 0.1


class TiSASRec(PublishedModel):
    """SASRec whose positions, and the time between each two check-ins, join the keys and the values of every layer."""

    config_type = TiSASRecConfig

    def __init__(self, config: TiSASRecConfig, corpus: Corpus) -> None:
        super().__init__(config, corpus, width=config.dim)
        self.tables = IntervalTables(config.dim, config.max_interval, config.context, config.dropout)
        self.dropout, self.norm = nn.Dropout(config.dropout), nn.LayerNorm(config.dim)
        self.layers = plain_layers(config, config.dim, norm_first=True)

    def encode(self, batch: Batch, table: Tensor) -> Encoding:
        trajectory = batch["trajectory"]
        x = linear(row_sums(table, batch["poi_rows"]) * self.config.dim**0.5, dropout=self.dropout)
        tables = self.tables(trajectory)
        for layer in self.layers:
            x = layer(x, trajectory, tables=tables)
        return Encoding(self.with_target_time(self.norm(x), batch))
