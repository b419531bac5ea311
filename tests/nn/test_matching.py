import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastpoi.nn import CandidateMatching
from tests.nn.batches import shaken
from tests.ops.cpu_cases import assert_near, every_cpu, opcheck, quick, running_on
from tests.ops.oracle import Visits, draw_visits, haversine_km, make_mask, only


def check(real, pois=70, size=9, candidates=3, packed=False, degrees=1.0):
    (batch, n), visits = real.shape, draw_visits(real, degrees)
    asked = Visits(visits.times + torch.randint(10**5, real.shape), visits.coords, real)
    places = draw_visits(torch.ones(1, pois, dtype=torch.bool), degrees).coords[0]
    layer = shaken(CandidateMatching(places, n, reach_km=100 * degrees))
    hidden, table, ids = (
        torch.randn(batch, n, size),
        torch.randn(pois, size),
        torch.randint(pois, (batch, n, candidates)),
    )
    grad, trajectories = torch.randn(ids.shape), [own.trajectory("cpu", packed) for own in (visits, asked)]

    def results(out, *leaves):
        return dict(enumerate([out, *torch.autograd.grad(out, leaves, grad[real].to(out.dtype))]))

    wide, h, e = copy.deepcopy(layer).double(), hidden.double().requires_grad_(), table.double().requires_grad_()
    a, b, c = wide.slopes
    km = haversine_km(visits.coords[:, :, None], places)[:, None] / wide.reach_km
    gap = (asked.times[:, :, None] - visits.times[:, None]).abs()[..., None] / wide.reach_seconds
    weights = (wide.slot_weights[(real.cumsum(1) - 1).clamp(min=0)] * real)[:, None].expand(-1, n, -1).tril()
    every = (weights[..., None] * (h @ e.T)[:, None] * (a * km + b * gap + c)).sum(2)
    wanted = results(every.gather(2, ids)[real], h, e, *wide.parameters())

    h, e = hidden.where(real[..., None], torch.nan).requires_grad_(), table.requires_grad_()
    own, listed = (x[real] if packed else x for x in (h, ids.where(real[..., None], -1)))
    out = layer(own, trajectories[0], e, listed, trajectories[1])
    assert packed or not out[~real].any()
    assert_near(results(out if packed else out[real], h, e, *layer.parameters()), wanted, 5e-5)
    slots = torch.arange(int(real.sum())) if packed else real.flatten().nonzero()[:, 0]
    some = layer.score_all(
        own, trajectories[0], e[1::2], trajectories[1], asking=slots[::2], pois=torch.arange(1, pois, 2)
    )
    assert_near({0: some}, {0: every[real][::2, 1::2]}, 5e-5)
    if real.any(1).all():
        last = every[torch.arange(batch), (real * torch.arange(n)).argmax(1)]
        assert_near({0: layer.score_all(own, trajectories[0], e, trajectories[1])}, {0: last}, 5e-5)


def both_layouts():
    check(make_mask(60, range(60), range(9, 60), "holes"))
    check(make_mask(60, (), range(60), (), range(1), range(20)), 150, 64, 11, packed=True, degrees=90)


@every_cpu
def test_the_kernel_matches_float64(cpu, nan_buffers):
    with running_on(*cpu):
        both_layouts()


@only("reference")
def test_the_reference_matches_float64(preferred):
    both_layouts()


@quick
@given(st.integers(2, 110), st.integers(2, 140), st.integers(1, 40), st.integers(1, 70))
def test_any_size_matches_float64(nan_buffers, n, pois, size, candidates):
    torch.manual_seed(0)
    check(make_mask(n, range(n), range(n // 2)), pois, size, candidates, packed=bool(n % 2))


def test_mistakes_are_named():
    visits, layer = draw_visits(make_mask(3, range(3))), CandidateMatching(torch.zeros(5, 2), 3)
    x, trajectory, table, ids = (
        torch.ones(1, 3, 4),
        visits.trajectory("cpu"),
        torch.ones(5, 4),
        torch.zeros(1, 3, 2).long(),
    )
    for message, call in (
        ("the id 5", lambda: layer(x, trajectory, table, ids + 5)),
        ("there are 5 POIs", lambda: layer(x, trajectory, table[:4], ids)),
        ("ids is", lambda: layer(x, trajectory, table, ids[:, :2])),
        ("past max_length", lambda: CandidateMatching(torch.zeros(5, 2), 2)(x, trajectory, table, ids)),
        ("in order", lambda: layer.score_all(x, trajectory, table, asking=torch.tensor([2, 1]))),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_the_op_passes_opcheck():
    opcheck(lambda: check(make_mask(4, range(4))), ["matching"], ["matching_backward"])
