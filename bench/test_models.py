"""Whole training steps, with each model's default settings."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fastpoi
from bench.peers import curves
from bench.steps import Step
from fastpoi.data.corpus import Corpus
from fastpoi.data.protocols import split_checkins
from fastpoi.data.read import read_checkins
from fastpoi.models import build_model
from fastpoi.training.loader import Loader
from fastpoi.training.optimiser import Optimiser
from fastpoi.training.processes import ProcessGroup


@pytest.mark.parametrize("name", ["fastpoi", "eager", "compiled"])
@pytest.mark.parametrize("model", ["msan-plus", "msan"])
def test_msan_step(model, name, corpus, measure, device, tiny, compiled):
    """From a prepared batch to updated weights."""
    step = Step(model, corpus, device, tiny)
    if name == "fastpoi":
        with FlopCounterMode(display=False) as counter:
            step.peer(curves.by_gather, lambda loss: loss)(step.work.batch)
        batch = step.fixed.work(step.number).batch
        call = lambda: step.optimiser.step(batch, step.work.targets)  # noqa: E731
        return measure("training step", step.label, name, "ours", call, flop=counter.get_total_flops())
    lookup = curves.by_ramps if name == "compiled" else curves.by_gather
    step.check(lookup)
    options = {"mode": "reduce-overhead"} if device == "cuda" else {}
    peer = step.peer(lookup, lambda loss: compiled(loss, **options) if name == "compiled" else loss)
    measure("training step", step.label, name, "peer", lambda: peer(step.work.batch))


@pytest.mark.parametrize("name", ["fastpoi", "nn.LSTM"])
def test_bilstm_step(name, corpus, measure, device, tiny):
    """Making the batch is included, with our sampler on both sides. torch.compile cannot trace an LSTM."""
    step = Step("bilstm", corpus, device, tiny)
    if name == "fastpoi":
        call = lambda: step.optimiser.step(*step.loader.work(step.number)[:2])  # noqa: E731
        return measure("training step", step.label, name, "ours", call)
    step.check(curves.by_gather)
    peer = step.peer(curves.by_gather, lambda loss: loss)
    measure("training step", step.label, name, "peer", lambda: peer(step.loader.work(step.number).batch))


@pytest.mark.parametrize("model", ["msan", "msan-plus", "bilstm"])
def test_making_a_batch(model, corpus, measure, device, tiny):
    step = Step(model, corpus, device, tiny)
    measure("making a batch", step.label, "fastpoi", "ours", lambda: step.loader.work(step.number))


@pytest.mark.parametrize("context", [160, 512])
def test_bilstm_in_long_sessions(context, measure, device, tiny):
    """Ten users who check in every ten minutes."""
    user, step = np.divmod(np.arange(200 if tiny else 8000), 20 if tiny else 800)
    rows = pd.DataFrame({"user": user, "poi": (user + step**2) % 500, "time": 1_700_000_000 + 600 * step})
    corpus = Corpus.build(*split_checkins(read_checkins(rows)[0]))
    model = build_model(fastpoi.Config(model="bilstm", context=context), corpus).to(device)
    optimiser, work = Optimiser(model, ProcessGroup()), Loader(model, 0, ProcessGroup()).work(0)
    case = f"bilstm, {work.targets:,} check-ins in sessions of {context}"
    measure("long sessions", case, "fastpoi", "ours", lambda: optimiser.step(work.batch, work.targets))


@pytest.mark.parametrize("place", ["cuda", "cpu"])
def test_a_whole_run(place, sources, device, tiny, measure, tmp_path):
    """Reading, training for ten epochs with validation, and writing. The same machine's CPU is the GPU's peer."""
    if device != "cuda" and (place == "cuda" or not tiny):
        pytest.skip("bench.accuracy times whole runs on the CPU")
    options = sources[1] | {"device": place, "epochs": 1 if tiny else 10, "verbose": False}
    role = ("fastpoi", "ours") if place == device else (f"fastpoi on {torch.get_num_threads()} CPU threads", "peer")
    folders = (tmp_path / str(number) for number in itertools.count())
    call = lambda: fastpoi.train(sources[0], next(folders), **options)  # noqa: E731
    measure("whole run", "msan-plus, 10 epochs", *role, call, slow=True)
