"""Two real processes, on loopback."""

import os
import socket
import subprocess
import sys
from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fastpoi
from fastpoi.runs.folder import CHECKPOINT, RunFolder
from fastpoi.training.loader import Loader
from fastpoi.training.optimiser import Optimiser
from fastpoi.training.processes import ProcessGroup
from tests.cities import MODELS, random_model
from tests.training.runs import start
from tests.training.worker import SETTINGS


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    return "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", port


@pytest.fixture(scope="module", autouse=True)
def loopback_only():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        yield


@pytest.fixture(scope="module")
def states(tmp_path_factory, loopback_only):
    folder = tmp_path_factory.mktemp("group")
    command = [sys.executable, *torchrun(), "-m", "tests.training.worker", folder]
    subprocess.run(command, check=True, timeout=200, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_ranks_stay_identical_with_uneven_shards_and_share_the_evaluation(name, states):
    assert len(Loader(random_model(name, **SETTINGS), 0, ProcessGroup()).plan) == 3
    first, second = (load_file(states / f"{name}-1-{rank}") for rank in (0, 1))
    assert [key for key in first if not torch.equal(first[key], second[key])] == ["loss_sums"]
    ranks = load_file(states / f"{name}-ranks-1")
    assert torch.equal(ranks["shared"], ranks["alone"])


@pytest.mark.parametrize("name", ["head", "own"])
def test_the_head_under_ddp_and_a_users_encoder_stay_identical(name, states):
    first, second = (load_file(states / f"{name}-{rank}") for rank in (0, 1))
    assert len(first) > 10 and {key for key in first if not torch.equal(first[key], second[key])} <= {"loss_sums"}


class Recorded:
    """Stands in for a model's negatives: it notes the draws, and gives them back joined."""

    def __init__(self, negatives):
        self.negatives, self.draws, self.replaying = negatives, [], False

    def draw(self, *arguments):
        if self.replaying:
            return tuple(np.concatenate(parts) for parts in zip(*self.draws, strict=True))
        self.draws.append(self.negatives.draw(*arguments))
        return self.draws[-1]


@pytest.mark.parametrize("name", MODELS)
def test_a_step_equals_one_processs_step_on_the_joint_batch(name, states):
    model, group = random_model(name, **SETTINGS).train(), ProcessGroup()
    owners = [model.head, *[getattr(model, "intention", None)][: name == "msan"]]
    for owner in owners:
        owner.sampler = Recorded(owner.sampler)
    group.size = 2
    for group.rank in (0, 1):
        loader = Loader(model, 0, group)
        targets = loader.work(0).targets
    a, b = loader.plan.batch(0), loader.plan.batch(1)
    arrays = [field.name for field in fields(a) if isinstance(getattr(a, field.name), np.ndarray)]
    joint = replace(a, **{name: np.concatenate([getattr(a, name), getattr(b, name)]) for name in arrays})
    joint = replace(joint, offsets=np.append(a.offsets, a.offsets[-1] + b.offsets[1:]))
    for owner in owners:
        owner.sampler.replaying = True
    optimiser = Optimiser(model, ProcessGroup())
    optimiser.step(model.prepare(joint, torch.Generator()), targets)

    # Adam's moments are the gradients. Its first step is their sign, which rounding decides where they are zero.
    alone, together = optimiser.state(), load_file(states / f"{name}-0-0")
    for key in (key for key in alone if key == "moments" or key.startswith("mean.")):
        torch.testing.assert_close(alone[key], together[key], atol=1e-6, rtol=1e-4)
    clear = alone["moments"][:, 0].abs() > 1e-6
    torch.testing.assert_close(
        alone["model.head.embedding.weight"][clear], together["model.head.embedding.weight"][clear]
    )


def test_torchrun_trains_and_resumes_one_run(city_file, tmp_path):
    for flags in (("--epochs", "1"), ("--epochs", "2", "--resume")):
        process = start(city_file, tmp_path / "run", *flags, launcher=torchrun())
        message = process.communicate(timeout=200)[1]
        assert process.returncode == 0 and message.count("poi loss") == 1, message
    assert RunFolder(tmp_path / "run").facts(CHECKPOINT)["processes"] == 2
    run = fastpoi.load(tmp_path / "run")
    assert run.evaluate("validation")["model"]["mrr"] == pytest.approx(max(entry["mrr"] for entry in run.history))
