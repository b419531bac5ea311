"""Drop-in modules and losses."""

from fastpoi.nn.attention import RelationAttention
from fastpoi.nn.bias import RelationBias
from fastpoi.nn.catalogue import CatalogueScorer
from fastpoi.nn.encoder import IntervalEncoderLayer
from fastpoi.nn.geography import GeographyEncoder
from fastpoi.nn.head import NextPOIHead
from fastpoi.nn.losses import BinaryCrossEntropyLoss, BPRLoss, BPRMaxLoss, ImportanceWeightedLoss, SampledSoftmaxLoss
from fastpoi.nn.matching import CandidateMatching
from fastpoi.nn.returns import ReturnHead
from fastpoi.nn.sampler import NearestSampler, NegativeSampler
from fastpoi.nn.tables import IntervalTables

__all__ = [
    "BPRLoss",
    "BPRMaxLoss",
    "BinaryCrossEntropyLoss",
    "CandidateMatching",
    "CatalogueScorer",
    "GeographyEncoder",
    "ImportanceWeightedLoss",
    "IntervalEncoderLayer",
    "IntervalTables",
    "NearestSampler",
    "NegativeSampler",
    "NextPOIHead",
    "RelationAttention",
    "RelationBias",
    "ReturnHead",
    "SampledSoftmaxLoss",
]
