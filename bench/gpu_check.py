"""Everything that needs a GPU, in under ten minutes and with no network: make gpu-check

A part that fails or runs out of time is reported, and the others still run. Only the standard library is imported
before the build. With --rehearse the same parts run on the CPU at tiny sizes, and nothing is kept.
"""

import argparse
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
MODELS = ("msan-plus", "msan", "bilstm")


class Part:
    """A Python command, started at once, with its output in a log."""

    def __init__(self, name: str, logs: Path, seconds: int, *words: object) -> None:
        self.name, self.log, self.deadline = name, logs / f"{name}.log", time.monotonic() + seconds
        with self.log.open("w") as log:
            command = [sys.executable, *map(str, words)]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, start_new_session=True)

    def finish(self) -> bool:
        try:
            outcome = "failed" if self.process.wait(max(0, self.deadline - time.monotonic())) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
            self.process.send_signal(signal.SIGINT)  # so that pytest stores what it has measured
            try:
                self.process.wait(5)
            except subprocess.TimeoutExpired:
                os.killpg(self.process.pid, signal.SIGKILL)
        lines = self.log.read_text().splitlines()
        print(f"{self.name}: {outcome}", *lines[-1 if outcome == "passed" else -15 :], sep="\n    ", flush=True)
        return outcome == "passed"


def check(scratch: Path, rehearse: bool) -> bool:
    device = "cpu" if rehearse else "cuda"
    logs = scratch if rehearse else ROOT / "build" / "gpu-check"
    results = scratch / "cuda.json"
    logs.mkdir(parents=True, exist_ok=True)
    # A rehearsal resolves the same install but leaves the extension alone, as other processes may be using it.
    install = (
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        *["--dry-run"] * rehearse,
        "-e",
        ".",
    )
    passed = [Part("build", logs, 60, *install).finish()]
    passed.append(Part("device", logs, 20, "-c", f"import torch; print(torch.ones(1, device='{device}'))").finish())
    city, sizes = scratch / "city.parquet", (100, 20, 600) if rehearse else (5000, 500, 60_000)
    synth = "-m", "fastpoi", "synth", "--out", city, "--pois", sizes[0], "--users", sizes[1], "--checkins", sizes[2]
    passed.append(Part("city", logs, 10, *synth).finish())

    # These mostly wait for compilers, and time nothing, so they run side by side.
    pytest = "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"
    files = sorted((ROOT / "tests/ops").glob("test_*compile.py" if rehearse else "test_*.py"))
    chosen = "triton and opcheck" if rehearse else "not cpp and not reference and not cpu"
    parts = [Part(path.stem, logs, 170, *pytest, path, "-k", chosen) for path in files]
    parts.append(Part("kernels", logs, 170, *pytest, "tests/kernels/test_device.py"))
    parts.append(
        Part(
            "training",
            logs,
            170,
            *pytest,
            "tests/training/test_device.py",
            "-k",
            "ahead" if rehearse else "gpu or triton",
        )
    )
    for model in MODELS:
        train = (
            "-m",
            "fastpoi",
            "train",
            city,
            "--out",
            scratch / model,
            "--model",
            model,
            "--epochs",
            2,
            "--device",
            device,
        )
        parts.append(Part(f"train-{model}", logs, 170, *train))
    passed += [part.finish() for part in parts]

    # In order of importance, since what is measured when the time runs out is kept.
    models = "bench/test_models.py::test_"
    bench = f"{models}a_whole_run", f"{models}msan_step", "bench/test_requests.py::test_ranking_every_user"
    bench += ("bench/test_catalogue.py",)
    bench += "bench/test_attention.py::test_attention", "bench/test_attention.py::test_matrix_product_rate"
    options = "--benchmark-quiet", f"--device={device}", f"--results={results}", *["--tiny"] * rehearse
    options += "--benchmark-min-rounds=1", f"--benchmark-max-time={0.001 if rehearse else 0.5}"
    default_model = "msan-plus or not (msan or bilstm)"
    passed.append(Part("benchmarks", logs, 310, *pytest, *bench, "-k", default_model, *options).finish())
    if results.exists():
        print(importlib.import_module("bench.report").speed_table(json.loads(results.read_text())))
        if not rehearse:
            (ROOT / "bench" / "results" / "cuda.json").write_text(results.read_text())
    return all(passed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not check(Path(folder), parser.parse_args().rehearse))
