"""Every work of bench/stock.py at sizes drawn at random: python -m bench.sweep [--seed N] [--draws N] [WORK...]

Counts run from 1 to ten times the usual, and widths from a quarter to four times, evenly in their logarithms. The two
sides take turns, so that the machine's noise falls on both.
"""

import argparse
import inspect
import math
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from bench import machine
from bench.stock import WORKS

WIDTHS = ("size", "heads", "widening", "negatives")
MOST_WORK = 10  # times the usual, so that no case takes minutes


def draw(work: Callable[..., Any], generator: random.Random) -> dict[str, Any]:
    usual = {name: own.default for name, own in inspect.signature(work).parameters.items()}
    mode = {"train": generator.random() < 0.5} if usual.pop("train", None) else {}
    while True:
        sizes = {}
        for name, value in usual.items():
            low, high = (max(value / 4, 1), 4 * value) if name in WIDTHS else (100 if name == "pois" else 1, 10 * value)
            sizes[name] = round(math.exp(generator.uniform(math.log(low), math.log(high))))
        if math.prod((sizes[name] / usual[name]) ** (2 if name == "n" else 1) for name in usual) <= MOST_WORK:
            return mode | sizes


def medians_ms(*calls: Callable[[], Any], seconds: float = 0.25) -> list[float]:
    """A turn is a few calls, the first of which only warms the caches."""
    times: list[list[float]] = [[] for _ in calls]
    end, turns = time.perf_counter() + seconds, 0
    while (turns := turns + 1) <= 2 or time.perf_counter() < end:
        for call, own in zip(calls, times, strict=True):
            call()
            first = time.perf_counter()
            while (start := time.perf_counter()) < first + 0.005:
                call()
                own.append(time.perf_counter() - start)
    return [statistics.median(own) * 1e3 for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help="by default all, and the results are stored")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=16)
    given, rows = parser.parse_args(), []
    machine.keep_freed_memory()
    for name in given.works or WORKS:
        generator = random.Random(f"{given.seed} {name}")
        for sizes in [draw(WORKS[name], generator) for _ in range(given.draws)]:
            torch.manual_seed(0)
            ours, stock = (round(ms, 4) for ms in medians_ms(*WORKS[name](**sizes)))
            rows.append({"work": name, "sizes": sizes, "ours_ms": ours, "stock_ms": stock})
            print(f"{stock / ours:6.2f}x {name:16} {ours:9.3f} ms  {sizes}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(row['stock_ms'] / row['ours_ms'] for row in rows):.2f}x")
    if not given.works:
        machine.store(machine.RESULTS / "sweep.json", rows, seed=given.seed)


if __name__ == "__main__":
    main()
