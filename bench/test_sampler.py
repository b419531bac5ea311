import numpy as np
import pytest
import torch

from bench.peers.sampler import DenseSampler, by_popularity
from fastpoi.nn import NegativeSampler


@pytest.fixture
def city(corpus, tiny):
    """Places, counts, and the anchors of 12,800 real check-ins, of which many repeat."""
    anchors = torch.tensor(corpus.poi[: 200 if tiny else 12_800], dtype=torch.int64)
    return torch.tensor(corpus.poi_coords), torch.tensor(np.bincount(corpus.poi)), anchors


def assert_same_distribution(sampler, anchors, ids):
    """The mean log-weight of the draws, within five standard errors."""
    ours, theirs = sampler(anchors, 10)[1], sampler.log_weight(anchors, ids.cpu())
    assert (ours.mean() - theirs.mean()).abs() < 5 * ours.std() * (2 / ours.numel()) ** 0.5


@pytest.mark.parametrize("name", ["fastpoi", "eager", "compiled"])
@pytest.mark.parametrize("share_rows", [False, True])
def test_popularity_and_distance(share_rows, name, city, measure, device, tiny):
    coords, counts, anchors = city
    ours, there = NegativeSampler(coords, counts), anchors.to(device)
    dense = DenseSampler(coords.to(device), counts.to(device), (0.5, 1.0, 1.0), False, "compiled" in name and not tiny)
    call = (lambda: ours(there, 10)[0]) if name == "fastpoi" else lambda: dense(there, 10, share_rows)
    assert_same_distribution(ours, anchors, call())
    measure(
        "sampler",
        f"{10 * len(anchors):,} draws, {len(counts):,} POIs; a row for each {'distinct ' * share_rows}anchor",
        name,
        "ours" if name == "fastpoi" else "peer",
        call,
    )


@pytest.mark.parametrize("name", ["fastpoi", "searchsorted"])
def test_popularity_alone(name, city, measure, device):
    _, counts, anchors = city
    ours, there, totals = NegativeSampler(None, counts, 1.0), anchors.to(device), counts.float().cumsum(0).to(device)
    call = (lambda: ours(there, 10)[0]) if name == "fastpoi" else lambda: by_popularity(totals, (len(anchors), 10))
    assert_same_distribution(ours, anchors, call())
    measure(
        "sampler", f"{10 * len(anchors):,} draws, popularity alone", name, "ours" if name == "fastpoi" else "peer", call
    )


@pytest.mark.parametrize("power", [1.0, 2.0])
def test_exclusions_that_remove_most_of_the_weight(power, measure, tiny):
    """Zipf's counts, and a user who has visited the 50 most popular POIs."""
    pois, anchors = 500 if tiny else 1_000_000, torch.zeros(12_800, dtype=torch.int64)
    ours = NegativeSampler(None, 1 / torch.arange(1.0, pois + 1), 1.0, power, visited=(anchors[:50], torch.arange(50)))
    assert ours(anchors, 10, anchors)[0].min() >= 50
    case = f"128,000 draws, {pois:,} POIs, power {power:.0f}, the top 50 visited"
    measure("sampler", case, "fastpoi", "ours", lambda: ours(anchors, 10, anchors))
