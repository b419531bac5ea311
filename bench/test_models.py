"""Whole training steps, with each model's default settings, and one recommendation."""

import itertools
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fastpoi
from bench.agreement import assert_agree
from bench.peers import curves, models
from bench.peers.sampler import DenseSampler
from fastpoi.models import build_model
from fastpoi.nn.batch import to_device
from fastpoi.training.loader import Loader
from fastpoi.training.optimiser import Optimiser
from fastpoi.training.processes import ProcessGroup


class Step:
    """A model and the batch of median work from its first epoch."""

    def __init__(self, name, corpus, device, tiny):
        settings = {"dim": 8, "context": 16, "batch_checkins": 100} if tiny else {}
        self.model = model = build_model(fastpoi.Config.create(model=name, **settings), corpus)
        self.optimiser = Optimiser(model.to(device), ProcessGroup(), compiled=device == "cuda" and model.compilable)
        self.loader, self.fixed = (
            Loader(model, 0, ProcessGroup()),
            Loader(model, 0, ProcessGroup(), self.optimiser.compiled),
        )
        plan = self.loader.plan
        pairs = [((plan.stops - plan.starts)[a:b] ** 2).sum() for a, b in itertools.pairwise(plan.cuts)]
        self.number = sorted(range(len(pairs)), key=pairs.__getitem__)[len(pairs) // 2]
        self.work = self.loader.work(self.number)
        self.batch = to_device(self.work.batch, self.optimiser.device)
        self.padded = models.Padded.of(self.batch)
        self.peer_loss = models.bilstm_loss if name == "bilstm" else models.msan_loss
        self.label = f"{name}, {self.work.targets:,} check-ins"

    def check(self, lookup):
        """The loss and every gradient, with dropout off and no weight at zero."""
        model, results = self.model, []
        with torch.no_grad():
            for weight in self.optimiser.parameters:
                weight.add_(0.02 * torch.randn_like(weight))
        model.eval()
        for module in model.modules():
            module.training |= isinstance(module, torch.nn.LSTM)  # cuDNN has no backward pass otherwise
        rows = self.optimiser.table[self.batch["rows"]].requires_grad_()
        for loss in (
            model.losses(self.batch, rows)["total"],
            self.peer_loss(model, self.batch, rows, self.padded, lookup),
        ):
            grads = torch.autograd.grad(loss, [rows, *self.optimiser.parameters])
            results.append([loss, grads[0], torch.cat([grad.flatten() for grad in grads[1:]])])
        assert_agree(*results, 1e-2 if rows.is_cuda else 2e-3)
        model.train()

    def peer(self, lookup, wrap):
        """A step as a function of the batch, with fused Adam on all weights."""
        model, autocast = self.model, self.optimiser.autocast
        table = self.optimiser.table.clone().requires_grad_()
        optimizer = torch.optim.AdamW([table, *self.optimiser.parameters], fused=True)
        loss = wrap(lambda batch: self.peer_loss(model, batch, models.take(table, batch["rows"]), self.padded, lookup))

        def step(batch):
            optimizer.zero_grad()
            with torch.autocast(table.device.type, torch.bfloat16, enabled=autocast):
                total = loss(to_device(batch, table.device))
            (total / self.work.targets).backward()
            optimizer.step()

        return step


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
