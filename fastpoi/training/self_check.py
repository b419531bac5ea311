"""Before a GPU trains, it must agree with the CPU on a tiny made-up city."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from fastpoi.config import Config
from fastpoi.data.batches import before
from fastpoi.data.corpus import Corpus
from fastpoi.data.protocols import split_checkins
from fastpoi.data.read import read_checkins
from fastpoi.data.synthetic import synthetic_city
from fastpoi.devices import Placement
from fastpoi.display import Display
from fastpoi.errors import InputError
from fastpoi.evaluation.ranking import Ranker
from fastpoi.models import build_model
from fastpoi.nn.batch import to_device
from fastpoi.ops.backend import first_line, triton_obstacle, use_backend
from fastpoi.training.loader import Loader
from fastpoi.training.optimiser import Optimiser
from fastpoi.training.processes import ProcessGroup

_CPU = Placement(torch.device("cpu"))
# Of each result's norm. Gradients are computed in bfloat16, and scores in float32.
_TOLERANCES = {"the table's gradient": 0.1, "the weights' gradient": 0.1, "the scores": 0.01}


def working_placement(
    wanted: Placement, named: bool, config: Config, encoder: nn.Module | None, group: ProcessGroup, display: Display
) -> Placement:
    """`wanted` if it gives the CPU's results; else plain PyTorch on that GPU, or else the CPU.

    Neither a `named` device nor a back end other than "auto" is replaced.
    """
    if wanted.device.type == "cpu":
        return wanted
    options = [wanted]
    if wanted.backend == "auto" and not triton_obstacle(wanted.device.index):
        options.append(wanted._replace(backend="reference"))
    corpus = Corpus.build(*split_checkins(read_checkins(synthetic_city(60, 6, 300))[0]))
    expected, faults = results(config, corpus, encoder, _CPU), []
    for placement in options:
        try:
            fault = _disagreement(results(config, corpus, encoder, placement), expected)
        except Exception as error:  # a driver or a compiler may raise anything
            fault = first_line(error)
        if not group.add(torch.tensor(int(fault is not None))):
            break
        faults.append(fault or "another process's GPU failed")
    else:
        if named or wanted.backend == "triton":
            raise InputError(f"{wanted.device} fails a small test against the CPU ({faults[0]}); choose --device cpu")
        placement = wanted._replace(device=_CPU.device)
    if faults:
        path = "the CPU" if placement.device.type == "cpu" else "it as plain PyTorch, not with Triton"
        display.warn(f"{wanted.device} fails a small test against the CPU ({faults[0]}), so training runs on {path}")
    return placement


def results(config: Config, corpus: Corpus, encoder: nn.Module | None, placement: Placement) -> list[Tensor]:
    """One step's gradients and some scores, with no dropout and no weight at zero."""
    with torch.random.fork_rng([]), use_backend(placement.backend):
        torch.default_generator.manual_seed(0)
        model = build_model(replace(config, batch_checkins=200, history="all"), corpus, encoder).eval()
        for weight in model.parameters():
            weight.detach().add_(0.05 * torch.randn_like(weight))
        for module in model.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode
                module.dropout, module.training = 0.0, True
        work = Loader(model, 0, ProcessGroup()).work(0)
        assert work.batch is not None
        optimiser = Optimiser(model.to(placement.device), ProcessGroup())
        rows, *dense = optimiser.gradients(to_device(work.batch, placement.device), work.targets)
    sequences = before(corpus, corpus.histories(corpus.test).recent(config.context), config.target_time)
    scores = Ranker(model, placement.backend).top(sequences, 10)[0]
    return [rows.cpu(), torch.cat([grad.flatten() for grad in dense]).cpu(), torch.from_numpy(scores)]


def _disagreement(found: list[Tensor], expected: list[Tensor]) -> str | None:
    for (name, tolerance), own, right in zip(_TOLERANCES.items(), found, expected, strict=True):
        if not (error := (own - right).norm()) <= tolerance * right.norm():
            return f"{name} is off by {error / right.norm():.0%}"
    return None
