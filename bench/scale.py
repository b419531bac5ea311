"""Time and memory on synthetic cities of up to a million POIs: python -m bench.scale"""

import json
import os
import statistics
import sys
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import fastpoi
from bench import commands, machine
from fastpoi.models import build_model
from fastpoi.nn import NegativeSampler
from fastpoi.training.loader import Loader
from fastpoi.training.optimiser import Optimiser
from fastpoi.training.processes import ProcessGroup

SIZES = (10_000, 40_000, 100_000, 1_000_000)  # POIs; a fifth as many users, and twenty times as many check-ins


def first_step(file: str, out: str) -> None:
    with patch.object(Optimiser, "step", lambda *_: os._exit(0)):
        fastpoi.train(file, out, device="cpu")


def inner_loops(run: str) -> None:
    """Prints the sampler's times, and each model's median time for making a batch and learning from it."""
    corpus = fastpoi.load(run, "cpu").model.corpus
    start = time.perf_counter()
    sampler = NegativeSampler(corpus.poi_coords, corpus.poi_counts)
    found = {"sampler_build_s": time.perf_counter() - start}
    draws = []
    for rows in torch.randint(len(corpus.poi), (30, 12_800)):
        anchors = torch.from_numpy(corpus.poi[rows.numpy()])
        draws.append(timeit.timeit(lambda: sampler(anchors, 10), number=1))  # noqa: B023 - called at once
    found["draw_ns"] = statistics.median(draws) / 128_000 * 1e9
    for name in ("msan-plus", "msan", "bilstm"):
        model = build_model(fastpoi.Config(model=name), corpus)
        optimiser, loader, times = Optimiser(model, ProcessGroup()), Loader(model, 0, ProcessGroup()), []
        for step in range(45):
            start = time.perf_counter()
            work = loader.work(step)
            optimiser.step(work.batch, work.targets)
            times.append((time.perf_counter() - start) / work.targets)
        found[f"{name}_us"] = statistics.median(times[5:]) * 1e6
    print(json.dumps({name: round(value, 2) for name, value in found.items()}))


def serve(run: str) -> None:
    """Prints how many users a second get their top 20, over the first 10,000."""
    loaded = fastpoi.load(run, "cpu")
    users, start = loaded.model.corpus.user_ids[:10_000].to_pylist(), time.perf_counter()
    assert sum(map(len, loaded.recommend_batches(users, k=20))) == 20 * len(users)
    print(len(users) / (time.perf_counter() - start))


def measure(pois: int, folder: Path) -> dict[str, Any]:
    sizes = {"pois": pois, "users": pois // 5, "checkins": 20 * pois}
    row: dict[str, Any] = dict(sizes)
    for kind in ("csv", "parquet"):
        file = folder / f"city.{kind}"
        row[f"synth_{kind}_s"] = commands.fastpoi(
            "synth", "--out", file, *(f"--{k}={n}" for k, n in sizes.items())
        ).seconds
        row[f"first_step_{kind}_s"] = commands.python("-m", "bench.scale", "first_step", file, folder / kind).seconds
    trained = commands.fastpoi("train", file, "--out", folder / "run", "--epochs", 1, "--device", "cpu")
    served = commands.python("-m", "bench.scale", "serve", folder / "run")
    row |= {"train_s": trained.seconds, "train_mb": trained.peak_mb}
    row |= {"users_per_s": round(float(served.output)), "recommend_mb": served.peak_mb}
    return row | json.loads(commands.python("-m", "bench.scale", "inner_loops", folder / "run").output)


def main() -> None:
    rows = []
    for pois in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(pois, Path(folder)))
        print(rows[-1], flush=True)
    machine.store(machine.RESULTS / "scale.json", rows)


if __name__ == "__main__":
    # Each part that is measured runs in a process of its own.
    parts = {part.__name__: part for part in (main, first_step, inner_loops, serve)}
    parts[(sys.argv[1:] or ["main"])[0]](*sys.argv[2:])
