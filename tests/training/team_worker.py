"""What each of two processes runs for test_team.py. It stores its own state in the folder that it is given."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from fastpoi.models.ranking import Ranker
from fastpoi.training.evaluation import rank_targets
from fastpoi.training.feed import Feed
from fastpoi.training.step import Learner
from fastpoi.training.team import join_team
from tests.cities import MODELS, random_model

# Three batches, so that one rank has none in the second step.
SETTINGS = {"dropout": 0, "poi_dropout": 0, "batch_checkins": 400}


def main(folder):
    with join_team(torch.device("cpu")) as team:
        for name in MODELS:
            learner = Learner(random_model(name, **SETTINGS).train(), team)
            for step, work in enumerate(Feed(learner.model, 0, team).steps(0, ahead=False)):
                learner.step(work.batch, work.targets)
                save_file(
                    {key: value.clone() for key, value in learner.state().items()},
                    f"{folder}/{name}-{step}-{team.rank}",
                )
            with learner.averaged() as model:
                targets = model.corpus.test.repeat(20)
                ranks = rank_targets(Ranker(model), targets, team)
                alone = rank_targets(Ranker(model), targets, type(team)())
            save_file(
                {"shared": torch.tensor(ranks), "alone": torch.tensor(alone)}, f"{folder}/{name}-ranks-{team.rank}"
            )


if __name__ == "__main__":
    main(sys.argv[1])
    # A gloo thread that outlives the interpreter aborts the process now and then.
    assert not [name for name in Path("/proc/self/task").glob("*/comm") if "gloo" in name.read_text()]
