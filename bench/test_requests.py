"""One user's request through `Run.recommend`, from the call to its table. Each call is for another user."""

import itertools

import numpy as np
import pytest

import fastpoi
from fastpoi.data.synthetic import synthetic_city


@pytest.fixture(scope="module")
def trained(sources, device, tiny, tmp_path_factory):
    runs = {}

    def train(model="msan-plus", large=False):
        if (model, large) not in runs:
            rows, options = (synthetic_city(1_000_000, 10_000, 2_000_000), {}) if large and not tiny else sources
            settings = {"model": model, "epochs": 1, "last_window_only": True, "validation_users": 100}
            folder = tmp_path_factory.mktemp("run")
            runs[model, large] = fastpoi.train(rows, folder, **options, device=device, verbose=False, **settings)
        return runs[model, large]

    return train


def time_requests(run, name, measure, **options):
    corpus = run.model.corpus
    users, case = itertools.cycle(corpus.user_ids.to_pylist()), f"{run.config.model}, {corpus.pois:,} POIs, {name}"
    assert len(run.recommend(next(users), **options))
    measure("one request", case, "fastpoi", "ours", lambda: run.recommend(next(users), **options))


@pytest.mark.parametrize("model", ["msan", "bilstm"])
def test_the_papers_models(model, trained, measure):
    time_requests(trained(model), "no filter", measure)


@pytest.mark.parametrize("name", ["no filter", "1 km", "a category", "200 candidates", "exclude"])
@pytest.mark.parametrize("large", [False, True])
def test_filters(large, name, trained, measure):
    corpus = (run := trained(large=large)).model.corpus
    busiest = corpus.poi_counts.argmax()
    listed = corpus.poi_ids.take(np.random.default_rng(0).permutation(corpus.pois)[:200]).to_pylist()
    options = {
        "1 km": {"near": corpus.poi_coords[busiest], "within_km": 1},
        "a category": {"categories": corpus.category_ids[corpus.poi_category[busiest]].as_py()},
        "200 candidates": {"candidates": listed, "k": 200},
        "exclude": {"exclude": listed[:5]},
    }
    time_requests(run, name, measure, **options.get(name, {}))


def test_a_flat_index_of_the_same_vectors(trained, measure):
    """Only its search is timed, against our whole request."""
    vectors = trained(large=True).model.catalogue().vectors.numpy(force=True)
    (index := pytest.importorskip("faiss").IndexFlatIP(vectors.shape[1])).add(vectors)
    case = f"msan-plus, {len(vectors):,} POIs, no filter"
    measure("one request", case, "faiss's search alone", "peer", lambda: index.search(vectors[:1], 10))


@pytest.mark.parametrize("model", ["msan-plus", "msan", "bilstm"])
def test_ranking_every_user(model, trained, measure):
    measure("evaluate", model, "fastpoi", "ours", trained(model).evaluate)
