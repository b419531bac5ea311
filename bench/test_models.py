"""Whole training steps, with each model's default settings, and one recommendation."""

import itertools
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fastpoi
from bench.peers import curves
from bench.peers.sampler import DenseSampler
from bench.steps import Step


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


@pytest.mark.parametrize("name", ["fastpoi", "eager, dense sampling", "eager, our sampler"])
def test_bilstm_step(name, corpus, measure, device, tiny):
    """Making the batch is included, since the sampler is part of this model. torch.compile cannot trace an LSTM."""
    step = Step("bilstm", corpus, device, tiny)
    if name == "fastpoi":
        return measure(
            "training step", step.label, name, "ours", lambda: step.optimiser.step(*step.loader.work(step.number)[:2])
        )
    step.check(curves.by_gather)
    peer, config, sampler = (
        step.peer(curves.by_gather, lambda loss: loss),
        step.model.config,
        step.model.head.sampler.sampler,
    )
    if "dense" in name:
        weights = config.popularity_weight, config.power, config.decay_km
        dense = DenseSampler(sampler.coords.to(device), sampler.counts.to(device), weights, True, not tiny)
        sampler.forward = lambda anchors, count, *_: (
            dense(anchors.to(device), count).cpu(),
            torch.zeros(len(anchors), count),
        )
    measure(
        "training step",
        step.label,
        name,
        "peer" if "dense" in name else "shown",
        lambda: peer(step.loader.work(step.number).batch),
    )


@pytest.mark.parametrize("model", ["msan", "msan-plus", "bilstm"])
def test_making_a_batch(model, corpus, measure, device, tiny):
    step = Step(model, corpus, device, tiny)
    measure("making a batch", step.label, "fastpoi", "ours", lambda: step.loader.work(step.number))


@pytest.fixture(scope="module", params=["msan-plus", "msan", "bilstm"])
def run(request, sources, device, tmp_path_factory):
    settings = {"model": request.param, "epochs": 1, "last_window_only": True}
    return fastpoi.train(
        sources[0], tmp_path_factory.mktemp("run"), **sources[1], device=device, verbose=False, **settings
    )


def test_one_recommendation(run, corpus, measure):
    users = itertools.cycle(corpus.user_ids.to_pylist())
    measure("one recommendation", run.config.model, "fastpoi", "ours", lambda: run.recommend(next(users)))


def test_a_whole_run(sources, device, tiny, measure_once, tmp_path):
    """Reading, training for ten epochs with validation, and writing. On a GPU the same machine's CPU is the peer."""
    for place in dict.fromkeys([device, "cpu"]):
        options = sources[1] | {"device": place, "epochs": 1 if tiny else 10, "verbose": False}
        role = ("fastpoi", "ours") if place == device else (f"fastpoi on {torch.get_num_threads()} CPU threads", "peer")
        measure_once(
            "whole run", "msan-plus, 10 epochs", *role, partial(fastpoi.train, sources[0], tmp_path / place, **options)
        )


def test_ranking_every_user(run, measure):
    measure("evaluate", run.config.model, "fastpoi", "ours", run.evaluate)
