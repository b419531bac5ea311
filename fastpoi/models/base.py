"""What the training loop and the ranker ask of a model: an encoder's states, handed to a head."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

from fastpoi.config import Config
from fastpoi.data.corpus import Corpus
from fastpoi.data.pairs import renumber
from fastpoi.data.sequences import Sequences
from fastpoi.nn import RelationBias
from fastpoi.nn.batch import Batch, as_tensors, trajectory_of
from fastpoi.nn.catalogue_head import CatalogueHead
from fastpoi.nn.embedding import POIEmbedding
from fastpoi.nn.scores import Catalogue, Scores

RowIds = tuple[np.ndarray, pa.Array]


class Intention(NamedTuple):
    """What the category task makes of T check-ins."""

    shift: Tensor  # [T, d] added to the head's query
    features: Tensor  # [T, d] to be multiplied with the categories' vectors
    categories: Tensor  # [1 + C, d]


class Encoding(NamedTuple):
    hidden: Tensor  # [T, d]; in prediction only those that ask are read
    intention: Intention | None = None
    table: Tensor | None = None  # the rows for the head's loss, if the model joins more columns to them


class Recommender(nn.Module):
    """A subclass sets `config_type` and `head`, and writes `describe` and `encode`.

    A step works on the few rows of the embedding's table that its batch names, so that nothing in it grows with the
    catalogue. The optimiser hands in those rows as `table`, and updates them itself.
    """

    config_type: ClassVar[type[Config]]
    compilable: ClassVar[bool] = False  # whether `bounds` gives every training batch one shape
    head: CatalogueHead

    def __init__(self, config: Any, corpus: Corpus) -> None:
        super().__init__()
        self.config, self.corpus = config, corpus
        self.notes: list[str] = []  # for the user, before training

    @property
    def embedding(self) -> POIEmbedding:
        return self.head.embedding

    def describe(self, sequences: Sequences, generator: torch.Generator | None) -> Batch:
        """The encoder's inputs as arrays; with a generator, for training."""
        raise NotImplementedError

    def encode(self, batch: Batch, table: Tensor) -> Encoding:
        """`batch` has `describe`'s arrays as tensors, and the packed "trajectory"."""
        raise NotImplementedError

    def attention(self, batch: Batch, table: Tensor) -> Tensor | None:
        """For the plots: the weight [1, n] that one sequence's last check-in gives to each, if the model has any."""
        return None

    def prepare(self, sequences: Sequences, generator: torch.Generator | None = None) -> Batch:
        """All the work that needs no weight. With a generator it makes a training batch, which names its "rows"."""
        batch = self.describe(sequences, generator) | self.head.prepare(sequences, generator)
        if "trajectory" not in batch:
            batch["trajectory"] = trajectory_of(sequences, sequences.time)
        if sequences.weight is not None:
            batch["weights"] = sequences.weight
        if generator is not None:
            names = [name for name in batch if name.endswith("_rows")]
            batch["rows"], local = renumber(len(self.embedding.weight), *(batch[name] for name in names))
            batch |= dict(zip(names, local, strict=True))
        return as_tensors(batch)

    def bounds(self, checkins: int) -> dict[str, int]:
        """The most rows of each of a training batch's arrays whose length depends on the data."""
        pois, others = self.embedding.pois, len(self.embedding.weight) - self.embedding.pois * self.embedding.own_rows
        used = pois if self.head.full_softmax else min(pois, checkins * (2 + self.config.negatives))
        return self.head.bounds(checkins) | {"rows": used * self.embedding.own_rows + min(others, 3 * used + 1)}

    def losses(self, batch: Batch, table: Tensor) -> dict[str, Tensor]:
        """Each task's loss, summed over the targets, and their weighted "total"."""
        hidden, intention, joined = self.encode(batch, table)
        poi = self.head.loss(
            hidden, batch, table if joined is None else joined, None if intention is None else intention.shift
        )
        if intention is None:
            return {"total": poi, "poi": poi}
        category, weight = self.get_submodule("intention").loss(intention, batch), self.config.poi_loss_weight  # type: ignore[operator]
        return {"total": weight * poi + (1 - weight) * category, "poi": poi, "intention": category}

    def catalogue(self) -> Catalogue:
        return self.head.catalogue()

    def predict(self, sequences: Sequences, batch: Batch, catalogue: Catalogue) -> Scores:
        hidden, intention, _ = self.encode(batch, catalogue.table)
        return self.head.predict(hidden, sequences, batch, catalogue, None if intention is None else intention.shift)

    def learned_curves(self) -> dict[str, Any]:
        """By the name of the part that uses them."""
        titles = {"head.scorer": "catalogue", "head.returns": "return head", "head.timed_returns": "return head, told"}
        owners = (
            (name.removesuffix(".relation"), own) for name, own in self.named_modules() if isinstance(own, RelationBias)
        )
        found = {titles.get(name, name.removesuffix(".self_attn")): own.curves() for name, own in owners}
        return {name: curves for name, curves in found.items() if any(curve is not None for curve in curves)}

    def row_ids(self) -> dict[str, dict[str, RowIds]]:
        """The weights whose rows stand for things in the data, and for each kind of thing its rows and their ids.

        A POI or a user whom training has not seen has a null id, since its row has learned nothing.
        """
        corpus, embedding = self.corpus, self.embedding
        pois = pc.if_else(embedding.trained, corpus.poi_ids, None)
        blocks = {"POIs": pois} if embedding.own_rows else {}
        if embedding.composed:
            blocks |= {"categories": corpus.category_ids} | {
                f"grid {n}": pa.array(own) for n, own in enumerate(embedding.cells)
            }
        blocks |= {"users": pc.if_else(corpus.training_counts > 1, corpus.user_ids, None), "inputs": pois}
        firsts = zip(blocks.items(), np.cumsum([1, *map(len, blocks.values())]), strict=False)
        # The last two are extra rows, which few models have.
        present = {
            kind: (first + np.arange(len(ids)), ids) for (kind, ids), first in firsts if first < len(embedding.weight)
        }
        return {"head.embedding.weight": present}

    def poi_rows(self, sequences: Sequences, generator: torch.Generator | None) -> np.ndarray:
        """The check-ins' rows of the table, with some POIs' own rows hidden in training."""
        rows = self.embedding.rows(sequences)
        if generator is not None and self.config.poi_dropout and self.embedding.own_rows:
            rows[torch.rand(len(rows), generator=generator).numpy() < self.config.poi_dropout, 0] = 0
        return rows

    def user_rows(self, sequences: Sequences) -> np.ndarray:
        """[T, 1] for a model whose extra rows start with its users'. One whom training has not seen gets row 0."""
        trained = (self.corpus.training_counts[sequences.user] > 1) & (sequences.user >= 0)
        return np.where(trained, self.embedding.first_extra_row + sequences.user, 0)[sequences.sequence, None]
