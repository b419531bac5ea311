"""A model's head, from its settings."""

from dataclasses import dataclass
from typing import Any

from fastpoi.config import ModelSettings
from fastpoi.data.corpus import Corpus
from fastpoi.errors import InputError
from fastpoi.nn import BinaryCrossEntropyLoss, BPRLoss, BPRMaxLoss, ImportanceWeightedLoss, NextPOIHead
from fastpoi.nn.candidates import CandidateSampler
from fastpoi.nn.embedding import POIEmbedding
from fastpoi.nn.head import CatalogueHead
from fastpoi.settings import setting


@dataclass(frozen=True, kw_only=True)
class ReturnSettings(ModelSettings):
    return_heads: int = setting(8, 0, 16)  # 0 leaves only the catalogue's score

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.return_heads and "softmax" not in self.loss:
            raise InputError(
                "the return head mixes probabilities, so it needs loss=softmax or full-softmax; or set return_heads=0"
            )


def make_head(
    config: ModelSettings,
    corpus: Corpus,
    *,
    composed: bool,
    project: bool = True,
    features: bool = False,
    extra_rows: int = 0,
) -> CatalogueHead:
    """NextPOIHead where the settings ask for return heads. Its table is still to be loaded or reset.

    `features` is NextPOIHead's, for a model whose inputs lack them.
    """
    return_heads = config.return_heads if isinstance(config, ReturnSettings) else 0
    pois = corpus.poi_coords, corpus.poi_users if return_heads else corpus.poi_counts
    sizes = {"num_categories": len(corpus.category_parent), "extra_rows": extra_rows}
    embedding = POIEmbedding(config.dim, *pois, corpus.poi_category, composed=composed, std=None, **sizes)
    weights = {name: getattr(config, name) for name in ("popularity_weight", "power", "decay_km")}
    visits = corpus.visits if config.exclude == "visited" else None
    sampler = CandidateSampler(*pois, config.negatives, visits, config.exclude == "anchor", config.nearest, **weights)
    shared: dict[str, Any] = {
        "sampler": sampler,
        "distance": config.distance_term,
        "full_softmax": config.loss == "full-softmax",
    }
    if return_heads:
        # The optimiser gives the curves and the table rates of their own.
        return NextPOIHead(
            config.dim,
            *pois,
            return_heads=return_heads,
            dropout=config.dropout,
            features=features,
            embedding=embedding,
            curve_gain=1,
            vector_gain=1,
            **shared,
        )
    criterion = {
        "bce": BinaryCrossEntropyLoss("none"),
        "weighted-bce": ImportanceWeightedLoss(config.temperature, "none"),
        "bpr": BPRLoss("none"),
        "bpr-max": BPRMaxLoss(config.bpr_regularization, "none"),
    }.get(config.loss)
    return CatalogueHead(embedding, criterion=criterion, project=project, **shared)
