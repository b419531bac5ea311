"""Small synthetic cities, and models on them, for the tests of everything above the modules."""

import functools

import torch

from fastpoi.config import Config
from fastpoi.data.batches import before
from fastpoi.data.corpus import Corpus
from fastpoi.data.options import SplitSettings
from fastpoi.data.protocols import split_checkins
from fastpoi.data.read import read_checkins
from fastpoi.data.synthetic import synthetic_city
from fastpoi.models import build_model

MODELS = ("msan-plus", "msan", "bilstm")
PUBLISHED = ("sasrec", "tisasrec", "stan", "geosan", "flashback")
EVERY_MODEL = MODELS + PUBLISHED
SMALL = {"dim": 12, "context": 24, "negatives": 5, "batch_checkins": 300}


def city_frame(pois=120, users=30, checkins=1200, seed=0):
    """With plain text columns, sorted by user and time."""
    frame = synthetic_city(pois, users, checkins, seed).to_pandas()
    frame = frame.rename(columns={"user_id": "user", "poi_id": "poi", "utc_time": "time"})
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("category").columns, str))
    return frame.sort_values(["user", "time"], kind="stable", ignore_index=True)


def corpus_of(frame, protocol="last"):
    return Corpus.build(*split_checkins(read_checkins(frame)[0], SplitSettings(protocol=protocol)))


@functools.cache
def small_corpus():
    return corpus_of(city_frame())


def random_model(name, corpus=None, **settings):
    """In evaluation mode, with no weight at zero, so that every path shows in the result."""
    torch.manual_seed(0)
    model = build_model(Config(model=name, **SMALL | settings), corpus or small_corpus())
    with torch.no_grad():
        table = model.embedding.weight.mul_(0.3 / model.embedding.weight.std())
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter) * (parameter is not table))
    return model.eval()


def as_flags(settings):
    return [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]


def asked(corpus, targets, told=False):
    return before(corpus, corpus.histories(targets).recent(SMALL["context"]), told)


class Recurrent(torch.nn.Module):
    """An encoder as a user would write it."""

    def __init__(self, dim=SMALL["dim"], **options):
        super().__init__()
        self.gru = torch.nn.GRU(dim, dim, **{"batch_first": True} | options)

    def forward(self, x, trajectory):
        return x + self.gru(x)[0].unflatten(-1, (-1, x.shape[-1])).sum(-2)
