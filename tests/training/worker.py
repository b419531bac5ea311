"""What each of two processes runs for test_processes.py. It stores its own state in the folder that it is given."""

import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

import fastpoi
from fastpoi import Trajectory
from fastpoi.evaluation.ranking import Ranker, rank_targets
from fastpoi.nn import NextPOIHead
from fastpoi.training.loader import Loader
from fastpoi.training.optimiser import Optimiser
from fastpoi.training.processes import join_group
from tests.cities import MODELS, SMALL, Recurrent, city_frame, random_model

# Three batches, so that one rank has none in the second step.
SETTINGS = {"dropout": 0, "poi_dropout": 0, "batch_checkins": 400}


def head_in_distributed_data_parallel(folder, group):
    """Rank 1 has no first visit, and in the second step no target at all."""
    torch.manual_seed(0)
    head = torch.nn.parallel.DistributedDataParallel(NextPOIHead(8, torch.rand(20, 2), torch.ones(20)))
    optimizer = torch.optim.Adam(head.parameters())
    torch.manual_seed(group.rank)
    pois, targets = torch.randint(1 if group.rank else 20, (2, 3, 6))
    for step in range(3):
        optimizer.zero_grad()
        head(torch.randn(3, 6, 8), pois, Trajectory(pois * 60), targets - 99 * (step == group.rank == 1)).backward()
        optimizer.step()
    save_file(head.module.state_dict(), f"{folder}/head-{group.rank}")


def own_encoder(folder, group):
    """Each process makes its encoder with other weights."""
    torch.manual_seed(group.rank)
    step, last = Optimiser.step, {}
    with mock.patch.object(Optimiser, "step", lambda self, *work: step(self, *work) or last.update(self.state())):
        fastpoi.train(city_frame(), f"{folder}/own", model=Recurrent(), epochs=1, device="cpu", **SMALL)
    save_file(last, f"{folder}/own-{group.rank}")


def main(folder):
    with join_group(torch.device("cpu")) as group:
        head_in_distributed_data_parallel(folder, group)
        own_encoder(folder, group)
        for name in MODELS:
            optimiser = Optimiser(random_model(name, **SETTINGS).train(), group)
            for step, work in enumerate(Loader(optimiser.model, 0, group).steps(0, ahead=False)):
                optimiser.step(work.batch, work.targets)
                save_file(
                    {key: value.clone() for key, value in optimiser.state().items()},
                    f"{folder}/{name}-{step}-{group.rank}",
                )
            with optimiser.averaged() as model:
                targets = model.corpus.test.repeat(80)
                ranks = group.add(
                    torch.tensor(rank_targets(Ranker(model), targets, None, (group.rank, group.size)).ranks)
                )
                alone = rank_targets(Ranker(model), targets).ranks
            save_file({"shared": ranks, "alone": torch.tensor(alone)}, f"{folder}/{name}-ranks-{group.rank}")


if __name__ == "__main__":
    main(sys.argv[1])
    # A gloo thread that outlives the interpreter aborts the process now and then.
    assert not [name for name in Path("/proc/self/task").glob("*/comm") if "gloo" in name.read_text()]
