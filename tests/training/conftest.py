import pytest

import fastpoi
from tests.cities import SMALL, city_frame


@pytest.fixture(scope="session")
def city():
    return city_frame()


@pytest.fixture(scope="session")
def city_file(city, tmp_path_factory):
    path = tmp_path_factory.mktemp("city") / "synthetic.csv"
    city.to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def run(city, tmp_path_factory):
    return fastpoi.train(city, tmp_path_factory.mktemp("runs") / "plain", epochs=2, verbose=False, **SMALL)


@pytest.fixture(scope="session")
def timed_run(city, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "timed"
    return fastpoi.train(city, out, epochs=2, target_time=True, verbose=False, **SMALL)
