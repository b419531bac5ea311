"""No run is lost. These tests stop real processes."""

import os
import resource
import shutil
import signal
import time

import pytest
import torch

import fastpoi
from fastpoi import InputError
from fastpoi.runs.folder import CHECKPOINT, MODEL, RunFolder
from fastpoi.training.optimiser import Optimiser
from tests.cities import EVERY_MODEL
from tests.training.runs import differences, start, train

EPOCHS = 12


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.stderr.read()
        time.sleep(0.002)


@pytest.mark.parametrize(
    ("stop", "name"), [(signal.SIGINT, "msan"), (signal.SIGTERM, "bilstm"), (signal.SIGKILL, "msan-plus")]
)
def test_a_stopped_process_resumes_to_the_same_weights(stop, name, city_file, tmp_path):
    out = tmp_path / "stopped"
    flags = "--model", name, "--epochs", str(EPOCHS), "--set", "checkpoint_seconds=0"
    process = start(city_file, out, *flags, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_for((out / CHECKPOINT).exists, process)
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(InputError, match="another process"):
        train(city_file, out, resume=True)
    process.send_signal(stop)
    process.send_signal(signal.SIGCONT)
    assert "Traceback" not in process.communicate()[1] and process.returncode
    assert RunFolder(out).facts(CHECKPOINT)["epoch"] < EPOCHS
    assert len(fastpoi.load(out).recommend(k=1)) == 30

    resumed = fastpoi.train(city_file, out, resume=True, device="cpu", verbose=False, checkpoint_seconds=100)
    whole = train(city_file, tmp_path / "whole", model=name, epochs=EPOCHS)
    assert not differences(out, tmp_path / "whole") and not differences(out, tmp_path / "whole", MODEL)
    assert resumed.history == whole.history


@pytest.mark.parametrize("settings", [{"epochs": 2}, {"refit": True, "max_epochs": 1}])
def test_a_run_resumes_from_a_stop_at_every_write(settings, city, tmp_path, monkeypatch):
    settings = settings | {"checkpoint_seconds": 0, "batch_checkins": 600}
    replace, states = os.replace, []

    def keep_a_copy(source, target):
        states.append(shutil.copytree(tmp_path / "whole", tmp_path / str(len(states))))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", keep_a_copy)
        train(city, tmp_path / "whole", **settings)
    assert len(states) > 8
    for state in states:
        train(city, state, resume=True, **settings)
        assert not differences(state, tmp_path / "whole") and not differences(state, tmp_path / "whole", MODEL)


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_a_finished_run_takes_more_epochs(name, city, tmp_path):
    train(city, tmp_path / "parts", model=name, epochs=1)
    fastpoi.train(city, tmp_path / "parts", resume=True, device="cpu", verbose=False, epochs=3)
    train(city, tmp_path / "whole", model=name, epochs=3)
    assert not differences(tmp_path / "parts", tmp_path / "whole")


def test_a_resume_refuses_other_settings_data_or_a_damaged_checkpoint(run, city, tmp_path):
    out = shutil.copytree(run.folder.path, tmp_path / "run")
    for data, settings, cause in (
        (city, {"seed": 1}, "seed is 1"),
        (city, {"epochs": 1}, "past"),
        (city[1:], {}, "data differs"),
    ):
        with pytest.raises(InputError, match=cause):
            train(data, out, resume=True, **settings)
    assert (out / "run.json").read_text() == (run.folder.path / "run.json").read_text()
    (out / CHECKPOINT).write_bytes((out / CHECKPOINT).read_bytes()[:-4] + b"oops")
    with pytest.raises(InputError, match="damaged"):
        train(city, out, resume=True)


def test_a_full_disk_stops_the_run_and_leaves_the_last_checkpoint(city_file, tmp_path):
    train(city_file, tmp_path / "run", epochs=1)
    shutil.copytree(tmp_path / "run", tmp_path / "before")
    limit = (tmp_path / "run" / CHECKPOINT).stat().st_size // 2
    flags = "--resume", "--epochs", "2"
    process = start(
        city_file,
        tmp_path / "run",
        *flags,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    message = process.communicate()[1]
    assert (
        process.returncode == 1
        and f"cannot write {tmp_path / 'run' / CHECKPOINT}" in message
        and "Traceback" not in message
    )
    assert not differences(tmp_path / "run", tmp_path / "before") and not list(tmp_path.glob("run/*.partial"))


def test_a_nan_stops_the_run_and_leaves_the_last_checkpoint(city, tmp_path, monkeypatch):
    train(city, tmp_path / "run", epochs=1)
    shutil.copytree(tmp_path / "run", tmp_path / "before")
    gradients = Optimiser.gradients
    monkeypatch.setattr(Optimiser, "gradients", lambda *given: [grad * torch.nan for grad in gradients(*given)])
    with pytest.raises(InputError, match="NaN"):
        train(city, tmp_path / "run", resume=True, epochs=2, checkpoint_seconds=0)
    assert not differences(tmp_path / "run", tmp_path / "before")
    assert not differences(tmp_path / "run", tmp_path / "before", MODEL)


@pytest.mark.parametrize("epochs", [1, 2, 3])
def test_a_model_whose_checkpoint_was_deleted_is_never_replaced(run, city, epochs, tmp_path):
    out = shutil.copytree(run.folder.path, tmp_path / "run")
    (out / CHECKPOINT).unlink()
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(InputError, match="no checkpoint"):
        train(city, out, resume=True, epochs=epochs)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before


@pytest.mark.parametrize("damage", [os.unlink, lambda path: path.write_bytes(path.read_bytes()[:-4] + b"oops")])
def test_a_resume_does_not_report_success_on_a_damaged_model(run, city, damage, tmp_path):
    out = shutil.copytree(run.folder.path, tmp_path / "run")
    damage(out / MODEL)
    with pytest.raises(InputError, match=f"{MODEL} is damaged"):
        train(city, out, resume=True)
