"""A model's head, from its settings."""

from dataclasses import dataclass
from typing import Any

from fastpoi.config import ModelSettings
from fastpoi.data.corpus import Corpus
from fastpoi.errors import InputError
from fastpoi.nn import BinaryCrossEntropyLoss, BPRLoss, BPRMaxLoss, ImportanceWeightedLoss, NextPOIHead
from fastpoi.nn.candidates import CandidateSampler
from fastpoi.nn.catalogue_head import CatalogueHead
from fastpoi.nn.embedding import POIEmbedding
from fastpoi.settings import setting


@dataclass(frozen=True, kw_only=True)
class ReturnSettings(ModelSettings):
    return_heads: int = setting(8, 0, 16)  # 0 leaves only the catalogue's score
    crowd: bool = setting(True, was=False)  # what other users' check-ins say of a new place; with return heads
    poi_rows: bool = False  # beside that, a POI's vector still has a row of its own

    @classmethod
    def defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"crowd": False} if str(given.get("loss")).strip().lower() == "full-softmax" else {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.return_heads and "softmax" not in self.loss:
            raise InputError(
                "the return head mixes probabilities, so it needs loss=softmax or full-softmax; or set return_heads=0"
            )
        if self.return_heads and self.crowd and self.loss != "softmax":
            raise InputError("crowd is learned from sampled negatives, so it needs loss=softmax; or set crowd=false")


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
    return_heads, crowd, own_rows = 0, False, True
    if isinstance(config, ReturnSettings) and config.return_heads:
        return_heads, crowd, own_rows = config.return_heads, config.crowd, config.poi_rows or not config.crowd
    pois = corpus.poi_coords, corpus.poi_users if return_heads else corpus.poi_counts
    sizes: dict[str, Any] = {
        "num_categories": len(corpus.category_parent),
        "extra_rows": extra_rows,
        "own_rows": own_rows,
    }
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
            sometimes_timed=config.takes_time and not config.target_time,
            embedding=embedding,
            checkins=corpus.training_checkins() if crowd else None,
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
