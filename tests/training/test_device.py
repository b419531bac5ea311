"""The step that a GPU runs, as far as it can be checked without one."""

from importlib import import_module

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastpoi
from fastpoi.training.feed import Feed
from fastpoi.training.step import Learner
from fastpoi.training.team import Team
from tests.cities import MODELS, SMALL, random_model


class OneDevice(TorchDispatchMode):
    """Meta tensors have no values, so a wait for one raises. This also refuses a CPU tensor among them."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        devices = {x.device.type for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.dim()}
        assert len(devices) <= 1, f"{op} mixes {devices}"
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", MODELS)
def test_a_step_reads_no_value_and_mixes_no_devices(name, monkeypatch):
    model = random_model(name, target_time=True).train()
    work = Feed(model, 0, Team(), fixed_sizes=True).work(0)
    learner = Learner(model.to("meta"), Team())
    monkeypatch.setattr(import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda parameter: None)
    with OneDevice():
        learner.step(work.batch, work.targets)
    assert learner.steps == 1 and all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("name", MODELS[:2])
def test_an_epoch_compiles_to_a_few_whole_graphs(name):
    torch.compiler.reset()
    model, graphs = random_model(name, batch_checkins=100).train(), []
    learner, feed = Learner(model, Team()), Feed(model, 0, Team(), fixed_sizes=True)
    learner.losses = torch.compile(
        model.losses, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=False
    )
    for work in feed.steps(0, ahead=True):
        learner.step(work.batch, work.targets)
    assert 1 <= len(graphs) <= 3 < len(feed)


@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_autocast_gives_about_the_same_gradients(name):
    model = random_model(name, dropout=0).train()
    learner, work = Learner(model, Team()), Feed(model, 0, Team(), fixed_sizes=True).work(0)
    exact = torch.cat([grad.flatten() for grad in learner._gradients(work.batch, work.targets)])
    learner.autocast = True
    with torch.backends.mkldnn.flags(
        enabled=False, allow_tf32=None
    ):  # its bfloat16 LSTM needs a CPU that not everyone has
        rounded = torch.cat([grad.flatten() for grad in learner._gradients(work.batch, work.targets)])
    assert 0 < (rounded - exact).norm() < 0.1 * exact.norm()


def test_batches_made_ahead_are_the_same_and_in_order():
    feed = Feed(random_model("msan", batch_checkins=100), 3, Team())
    ahead, plain = (tree_leaves(list(feed.steps(2, threads))) for threads in (True, False))
    torch.testing.assert_close(ahead, plain, atol=0, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", MODELS)
def test_a_run_moves_between_the_gpu_and_the_cpu(name, city, tmp_path):
    on_gpu = fastpoi.train(city, tmp_path, model=name, epochs=2, device="cuda", verbose=False, **SMALL)
    scores = fastpoi.load(tmp_path, "cpu").recommend()["score"]
    assert scores.to_numpy() == pytest.approx(on_gpu.recommend()["score"].to_numpy(), abs=1e-2)
    fastpoi.train(city, tmp_path, resume=True, epochs=3, device="cpu", verbose=False)
