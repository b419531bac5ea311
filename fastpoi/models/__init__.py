"""The reference models and the counting baselines."""

from fastpoi.config import Config
from fastpoi.data.corpus import Corpus
from fastpoi.models.base import Recommender
from fastpoi.models.bilstm import BiLSTMAttention
from fastpoi.models.msan import MSAN


def build_model(config: Config, corpus: Corpus) -> Recommender:
    """A model whose table is still to be loaded or reset."""
    return (BiLSTMAttention if config.model == "bilstm" else MSAN)(config, corpus)
