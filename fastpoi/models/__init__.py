"""The models, and the one table of their names."""

import copy

from torch import Tensor, nn

from fastpoi.config import Config
from fastpoi.data.corpus import Corpus
from fastpoi.errors import InputError
from fastpoi.models.base import Recommender
from fastpoi.models.bilstm import BiLSTMAttention
from fastpoi.models.custom import EncoderModel
from fastpoi.models.flashback import Flashback
from fastpoi.models.geosan import GeoSAN
from fastpoi.models.msan import MSAN
from fastpoi.models.msan_plus import MSANPlus
from fastpoi.models.sasrec import SASRec
from fastpoi.models.stan import STAN
from fastpoi.models.tisasrec import TiSASRec

MODELS: dict[str, type[Recommender]] = {
    "msan-plus": MSANPlus,
    "msan": MSAN,
    "bilstm": BiLSTMAttention,
    "sasrec": SASRec,
    "tisasrec": TiSASRec,
    "stan": STAN,
    "geosan": GeoSAN,
    "flashback": Flashback,
    "custom": EncoderModel,
}


def check_encoder(config: Config, encoder: object) -> None:
    """Raise unless `encoder` is given exactly where the model needs one."""
    if config.model == "custom" and not isinstance(encoder, nn.Module):
        raise InputError(
            "the model 'custom' is built around your own encoder; in Python, pass an instance of it to fastpoi.train "
            "or fastpoi.load as model=MyEncoder()"
        )
    if config.model != "custom" and encoder is not None:
        raise InputError(f"the run's model is {config.model}, which takes no encoder; leave model= out")


def build_model(
    config: Config, corpus: Corpus, encoder: nn.Module | None = None, weights: dict[str, Tensor] | None = None
) -> Recommender:
    """A model on the CPU, with `weights` or with new ones. It holds a copy of `encoder`."""
    check_encoder(config, encoder)
    own = () if encoder is None else (copy.deepcopy(encoder).cpu().float(),)
    model = MODELS[config.model](config, corpus, *own)
    if weights is None:
        model.embedding.reset_parameters(0.02 if model.embedding.composed else 0.07)
    else:
        model.load_state_dict(weights, assign=True)
    return model
