"""The step that a GPU runs, as far as it can be checked without one."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastpoi
from fastpoi import InputError
from fastpoi.devices import Placement
from fastpoi.display import Display
from fastpoi.evaluation.ranking import Ranker
from fastpoi.training import loop, self_check
from fastpoi.training.loader import Loader
from fastpoi.training.optimiser import Optimiser, compile_losses, suits_autocast
from fastpoi.training.processes import ProcessGroup
from tests.cities import MODELS, SMALL, city_frame, random_model
from tests.ops.oracle import only
from tests.training.runs import train

GPU = Placement(torch.device("cuda", 0))


class OneDevice(TorchDispatchMode):
    """Meta tensors have no values, so a wait for one raises. This also refuses a CPU tensor among them."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        devices = {x.device.type for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.dim()}
        assert len(devices) <= 1, f"{op} mixes {devices}"
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", MODELS)
def test_a_step_reads_no_value_and_mixes_no_devices(name):
    model = random_model(name, target_time=True).train()
    work = Loader(model, 0, ProcessGroup(), padded=name != "bilstm").work(0)
    optimiser = Optimiser(model.to("meta"), ProcessGroup())
    with OneDevice():
        optimiser.step(work.batch, work.targets)
    assert optimiser.steps == 1 and all(mean.is_meta for mean in optimiser.means)


@pytest.mark.parametrize("name", MODELS[:2])
def test_a_run_compiles_to_one_whole_graph(name):
    torch.compiler.reset()
    model, graphs = random_model(name, batch_checkins=100).train(), []
    optimiser = Optimiser(model, ProcessGroup())
    optimiser.losses = compile_losses(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for epoch in range(3):
        for work in Loader(model, epoch, ProcessGroup(), padded=True).steps(0, ahead=True):
            optimiser.step(work.batch, work.targets)
    assert len(graphs) == 1


def test_twenty_runs_in_one_process_are_each_compiled():
    graphs = []
    for size in range(1, 21):
        model = SimpleNamespace(losses=lambda batch, rows: {"total": rows.sum()})
        compile_losses(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(
            {}, torch.ones(size)
        )
    assert len(graphs) == 20


@pytest.mark.parametrize(
    ("name", "epochs", "obstacle", "compiled"),
    [
        ("msan-plus", 20, None, False),
        ("msan-plus", 5000, None, True),
        ("msan", 5000, "too old", False),
        ("bilstm", 5000, None, False),
    ],
)
def test_only_a_long_run_on_a_fit_gpu_is_compiled(name, epochs, obstacle, compiled, monkeypatch):
    monkeypatch.setattr(loop, "triton_obstacle", lambda gpu: obstacle)
    model = random_model(name, epochs=epochs)
    assert loop.repays_compiling(model, GPU, 1, loop.Progress(1)) == compiled
    assert not loop.repays_compiling(model, Placement(torch.device("cpu")), 1, loop.Progress(1))


@pytest.mark.parametrize(("name", "autocast"), [("msan-plus", True), ("bilstm", False)])
def test_a_recurrent_model_is_not_autocast(name, autocast, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    assert suits_autocast(random_model(name), GPU.device) == autocast


@pytest.fixture
def checked(monkeypatch):
    """Runs the self-check with the CPU in the GPU's part. The back ends in `faults` give wrong results, or raise."""
    results = self_check.results

    def run(faults, named=False, backend="auto", name="msan-plus"):
        def pretended(config, corpus, encoder, placement):
            found = results(
                config,
                corpus,
                encoder,
                placement._replace(device=torch.device("cpu"), backend=placement.backend.replace("triton", "cpp")),
            )
            fault = faults.get(placement.backend) if placement.device.type == "cuda" else None
            if isinstance(fault, Exception):
                raise fault
            return [found[0] * (1 if fault is None else fault), *found[1:]]

        monkeypatch.setattr(self_check, "results", pretended)
        monkeypatch.setattr(self_check, "triton_obstacle", lambda gpu: None)
        config = fastpoi.Config(model=name, **SMALL)
        return self_check.working_placement(
            GPU._replace(backend=backend), named, config, None, ProcessGroup(), Display(False)
        )

    return run


@pytest.mark.parametrize("name", MODELS)
def test_a_gpu_that_agrees_with_the_cpu_is_kept(checked, name):
    assert checked({}, name=name, backend="reference") == GPU._replace(backend="reference")


@pytest.mark.parametrize("fault", [1.3, torch.nan, RuntimeError("no kernel image\nand more")])
def test_a_gpu_that_disagrees_is_replaced_with_one_line_unless_it_was_named(checked, fault):
    with pytest.warns(UserWarning, match="^[^\n]*plain PyTorch[^\n]*$"):
        assert checked({"auto": fault}) == GPU._replace(backend="reference")
    with pytest.warns(UserWarning, match="runs on the CPU"):
        assert checked({"auto": fault, "reference": fault}).device.type == "cpu"
    with pytest.raises(InputError, match="fails a small test"):
        checked({"auto": fault, "reference": fault}, named=True)
    with pytest.raises(InputError, match="fails a small test"):
        checked({"triton": fault}, backend="triton")


@pytest.mark.parametrize(
    "exhaust",
    [
        lambda: torch.empty(1 << 60, dtype=torch.int8),
        lambda: np.empty(1 << 60, np.int8),
        mock.Mock(side_effect=torch.OutOfMemoryError),
    ],
)
def test_running_out_of_memory_names_the_settings_and_frees_the_folder(exhaust, run, city, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Optimiser, "step", lambda *_: exhaust())
        patch.setattr(Ranker, "top", lambda *_: exhaust())
        with pytest.raises(MemoryError, match=r"lower batch_checkins \(300\), context"):
            train(city, tmp_path / "run")
        with pytest.raises(InputError, match=r"lower k \(10\)"):
            run.recommend()
    assert train(city, tmp_path / "run", epochs=1).history


@only("triton")
def test_the_triton_kernels_train_evaluate_and_recommend_as_cpp_does(backend, tmp_path, monkeypatch):
    from fastpoi.kernels import launch

    started, start = set(), launch.run
    monkeypatch.setattr(launch, "run", lambda kernel, *rest: started.add(kernel.fn.__module__) or start(kernel, *rest))
    rows, settings = city_frame(30, 3, 60), {"epochs": 1, "return_heads": 2, "dropout": 0, "device": None}
    ours, cpp = (train(rows, tmp_path / name, backend=name, **settings) for name in (backend, "cpp"))
    assert {name.rpartition(".")[2] for name in started} == {"attention", "returns", "catalogue", "rows", "bias"}
    assert "triton" not in (tmp_path / "triton" / "run.json").read_text()
    assert ours.history[0] == pytest.approx(cpp.history[0], rel=2e-2)
    same_weights = fastpoi.load(tmp_path / "cpp", backend=backend)
    assert same_weights.evaluate()["model"] == cpp.evaluate()["model"]
    pd.testing.assert_frame_equal(same_weights.recommend(), cpp.recommend(), atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_autocast_gives_about_the_same_gradients(name):
    model = random_model(name, dropout=0).train()
    optimiser, work = (
        Optimiser(model, ProcessGroup()),
        Loader(model, 0, ProcessGroup(), padded=name != "bilstm").work(0),
    )
    exact = torch.cat([grad.flatten() for grad in optimiser.gradients(work.batch, work.targets)])
    optimiser.autocast = True
    with torch.backends.mkldnn.flags(
        enabled=False, allow_tf32=None
    ):  # its bfloat16 LSTM needs a CPU that not everyone has
        rounded = torch.cat([grad.flatten() for grad in optimiser.gradients(work.batch, work.targets)])
    assert 0 < (rounded - exact).norm() < 0.1 * exact.norm()


def test_batches_made_ahead_are_the_same_and_in_order():
    loader = Loader(random_model("msan", batch_checkins=100), 3, ProcessGroup())
    ahead, plain = (tree_leaves(list(loader.steps(2, threads))) for threads in (True, False))
    torch.testing.assert_close(ahead, plain, atol=0, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", MODELS)
def test_a_run_moves_between_the_gpu_and_the_cpu(name, city, tmp_path):
    on_gpu = fastpoi.train(city, tmp_path, model=name, epochs=2, device="cuda", verbose=False, **SMALL)
    scores = fastpoi.load(tmp_path, "cpu").recommend()["score"]
    assert scores.to_numpy() == pytest.approx(on_gpu.recommend()["score"].to_numpy(), abs=1e-2)
    fastpoi.train(city, tmp_path, resume=True, epochs=3, device="cpu", verbose=False)
