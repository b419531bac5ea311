"""Whole training steps of the five published models, with their own heads and default settings."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from bench.peers.published import LOSSES
from bench.steps import Step
from fastpoi.data.batches import training_windows
from fastpoi.nn.tables import smallest_gaps


def measure_step(step, model, name, measure, compiled):
    if name == "fastpoi":
        return measure(
            "training step", step.label, name, "ours", lambda: step.optimiser.step(step.work.batch, step.work.targets)
        )
    trajectory = step.batch["trajectory"]
    prepared = {"positions": trajectory.positions, "units": smallest_gaps(trajectory).int()}  # untimed
    step.peer_loss = lambda own, batch, *rest: LOSSES[model](own, batch | prepared, *rest)
    step.check(name == "as published")
    peer = step.peer(name == "as published", compiled if name == "compiled" else lambda loss: loss)
    measure(
        "training step", step.label, name, "shown" if name == "as published" else "peer", lambda: peer(step.work.batch)
    )


@pytest.mark.parametrize("name", ["fastpoi", "eager", "compiled", "as published"])
@pytest.mark.parametrize("model", LOSSES)
def test_step(model, name, corpus, measure, device, tiny, compiled):
    if (model, name) == ("stan", "as published"):
        pytest.skip("it takes a pass for each target, which the next test times")
    measure_step(Step(model, corpus, device, tiny), model, name, measure, compiled)


@pytest.mark.parametrize("name", ["fastpoi", "as published"])
def test_a_step_of_stan_for_one_target(name, corpus, measure, device, tiny, compiled):
    step = Step("stan", corpus, device, tiny)
    start = corpus.user_offsets[corpus.training_counts.argmax()][None]
    history = training_windows(corpus, start, start + step.model.config.context)
    history = replace(history, target=np.where(history.position == history.max_length - 1, history.target, -1))
    batch = step.model.prepare(history, torch.Generator())
    if name != "fastpoi":  # it reads the whole table
        every = np.arange(len(step.model.embedding.weight))
        batch |= {own: batch["rows"][batch[own]] for own in batch if own.endswith("_rows")} | {
            "rows": torch.tensor(every)
        }
    step.use(step.work._replace(batch=batch, targets=1), f"stan, one target after {history.max_length} check-ins")
    measure_step(step, "stan", name, measure, compiled)
