"""Options, shared inputs, and the one way that a contender is timed and recorded."""

import time
from pathlib import Path

import pytest
import torch

from bench import machine
from fastpoi.data.corpus import Corpus
from fastpoi.data.protocols import split_checkins
from fastpoi.data.read import read_checkins
from fastpoi.data.synthetic import synthetic_city

ROWS = []


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.addoption(
        "--checkins", help="a file of check-ins; by default a synthetic city of the size of Foursquare NYC"
    )
    parser.addoption("--categories", help="its category tree")
    parser.addoption("--results", type=Path, help="the JSON file to write")
    parser.addoption("--tiny", action="store_true", help="a rehearsal: tiny sizes, no code generation, every contender")


def pytest_sessionstart():
    machine.keep_freed_memory()


def pytest_sessionfinish(session):
    option = session.config.option
    if option.results and ROWS:
        data = Path(option.checkins).name if option.checkins else "a synthetic city"
        machine.store(option.results, ROWS, option.device, data=data, tiny=option.tiny)


@pytest.fixture(scope="session")
def device(request):
    return request.config.option.device


@pytest.fixture(scope="session")
def tiny(request):
    return request.config.option.tiny


@pytest.fixture
def compiled(tiny):
    """torch.compile for the exact shapes, which is its best case."""
    torch.compiler.reset()
    torch.manual_seed(0)
    return lambda function, **options: function if tiny else torch.compile(function, dynamic=False, **options)


@pytest.fixture(scope="session")
def sources(request, tiny):
    """The arguments that name the data, for the reader and for training."""
    option = request.config.option
    if option.checkins:
        return option.checkins, {"categories": option.categories}
    return synthetic_city(*((300, 20, 1500) if tiny else (38_333, 1083, 227_428))).to_pandas(), {}


@pytest.fixture(scope="session")
def corpus(sources):
    return Corpus.build(*split_checkins(read_checkins(sources[0], **sources[1])[0]))


@pytest.fixture
def measure(benchmark, device, request):
    """Times `call`, giving its MB. The role is "ours", "peer" (the fastest sets the ratio), "limit" or "shown"."""

    def run(group, case, name, role, call, slow=False, **facts):
        def finished():
            call()
            if device == "cuda":
                torch.cuda.synchronize()

        benchmark.group = f"{group}: {case}"
        if slow:  # neither warmed nor calibrated
            benchmark.pedantic(finished, rounds=request.config.option.benchmark_min_rounds)
        else:
            for _ in range(0 if benchmark.disabled else 3):
                start = time.perf_counter()
                finished()
                if 0.3 < time.perf_counter() - start < 3:  # slower than that, it was compiling
                    break
            benchmark(finished)
        if benchmark.disabled:
            return None
        times = {f"{key}_ms": round(getattr(benchmark.stats.stats, key) * 1e3, 4) for key in ("median", "q1", "q3")}
        peak = None if slow else machine.peak_mb(finished, device)
        benchmark.extra_info.update(peak_mb=peak if peak is None else round(peak, 1), **facts)
        ROWS.append({"group": group, "case": case, "name": name, "role": role, **times, **benchmark.extra_info})
        return peak

    return run
