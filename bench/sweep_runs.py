"""What the commands do, for each model, on cities of random shapes: python -m bench.sweep_runs [--seed N] [--draws N]

They have no stock counterpart, so look for a cost that grows faster than the job. Users, POIs and each user's check-ins
run up to ten times Foursquare NYC's, evenly in their logarithms.
"""

import argparse
import math
import random
import tempfile
import time
from collections.abc import Callable
from typing import Any

import fastpoi
from fastpoi.data.synthetic import synthetic_city
from fastpoi.models import MODELS

RANGES = (20, 380_000), (1, 11_000), (4, 2_100)


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(model: str, pois: int, users: int, checkins: int) -> None:
    city = synthetic_city(pois, users, checkins)
    with tempfile.TemporaryDirectory() as folder:
        trained = seconds(lambda: fastpoi.train(city, folder, model=model, epochs=1, verbose=False))
        run = fastpoi.load(folder)
        evaluated, served = seconds(run.evaluate), seconds(run.recommend)
    print(
        f"{model:10} {pois:7,} POIs {users:6,} users {checkins:9,} check-ins:",
        f"train {trained:6.2f} s, {1e6 * trained / checkins:7.1f} µs a check-in;",
        f"evaluate {1e3 * evaluated / users:6.2f} and recommend {1e3 * served / users:6.2f} ms a user",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=4, help="for each model")
    parser.add_argument("--most", type=int, default=2_300_000, help="check-ins of a city")
    given = parser.parse_args()
    generator = random.Random(given.seed)
    for model in (name for name in MODELS if name != "custom"):
        cities: list[tuple[int, int, int]] = []
        while len(cities) < given.draws:
            pois, users, each = (round(math.exp(generator.uniform(*map(math.log, own)))) for own in RANGES)
            if pois <= users * each <= given.most:
                cities.append((pois, users, users * each))
        for city in sorted(cities, key=lambda city: city[2]):
            measure(model, *city)


if __name__ == "__main__":
    main()
