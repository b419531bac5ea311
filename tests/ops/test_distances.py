"""Distances and gaps as each back end sees them, read through curves that are the identity."""

import math

import pytest
import torch
from haversine import Direction, haversine, inverse_haversine

from fastpoi import Curve, Trajectory, relation_bias
from tests.ops.oracle import TOKYO, device_of, haversine_km

NEW_YORK = (40.71, -74.01)


def _identity(knots, reach, device):
    unit = reach / (2 ** (knots - 1) - 1)
    return Curve(unit * (2.0 ** torch.arange(knots, device=device) - 1)[None], unit)


def _measure_km(places, backend, knots, reach_km):
    with torch.device(device := device_of(backend)):
        trajectory = Trajectory(torch.arange(len(places))[None], torch.tensor([places], dtype=torch.float64))
    return relation_bias(trajectory, distance=_identity(knots, reach_km, device), backend=backend)[0, 0].cpu().double()


def _table_km(places):
    return torch.tensor([[haversine(a, b, normalize=True) for b in places] for a in places], dtype=torch.float64)


def _ray(start, heading, *distances_km):
    return [start, *(inverse_haversine(start, km, heading) for km in distances_km)]


PLACES = {
    "a city": _ray(TOKYO, Direction.NORTHEAST, 0.0, 0.001, 0.01, 0.3, 5, 40),
    "the date line": [(-16.8, 179.9999), (-16.8, -179.9999), (-16.8, 180), (-16.8, -180), (-17, 181), (-15, 175)],
    "the poles": [(90, 0), (90, 77), (89.9999, 10), (89.9999, -170), (80, 100), (-80, -10), (-70, 60)],
    "the south pole": [(-90, 0), (-90, -120), (-89.999, 45), (-89.999, -135)],
    "two continents": _ray(TOKYO, Direction.WEST, 0.02, 1) + _ray(NEW_YORK, Direction.SOUTH, 0.02, 1),
    "long arcs": _ray(NEW_YORK, Direction.EAST, 500, 1500, 2400, 2499, 2600, 4000, 6700, 10_000, 15_000, 19_500),
}


@pytest.mark.parametrize("places", PLACES)
@pytest.mark.parametrize(("knots", "reach_km"), [(2, 2500.0), (16, 1638.0), (2, 4500.0), (16, 21_000.0)])
def test_distances_are_right_to_a_metre_and_a_thousandth_of_a_percent(backend, places, knots, reach_km):
    wanted = _table_km(PLACES[places]).clamp(max=reach_km)
    torch.testing.assert_close(_measure_km(PLACES[places], backend, knots, reach_km), wanted, atol=1e-3, rtol=1e-5)


def test_the_antipode_is_right_to_a_few_km(backend):
    places = [
        TOKYO,
        (-TOKYO[0], TOKYO[1] - 180),
        (-TOKYO[0] + 0.01, TOKYO[1] - 180),
        (90, 0),
        (-90, 0),
        (0, 0),
        (0, 180),
    ]
    torch.testing.assert_close(_measure_km(places, backend, 2, 21_000.0), _table_km(places), atol=7, rtol=0)


def test_the_oracle_agrees_with_the_haversine_package():
    places = [place for group in PLACES.values() for place in group]
    coords = torch.tensor(places, dtype=torch.float64)
    torch.testing.assert_close(haversine_km(coords[:, None], coords), _table_km(places), atol=1e-3, rtol=0)


@pytest.mark.parametrize("midnight", [0, 1_700_006_400, -86_400 * 10**6, 86_400 * 10**6])
@pytest.mark.parametrize("knots", [2, 16])
def test_gaps_of_a_second_survive_at_any_date(backend, midnight, knots):
    times = midnight + torch.tensor([-86_401, -1, 0, 1, 2, 127, 86_399, 86_400, 400_000])
    device = device_of(backend)
    gaps = relation_bias(Trajectory(times[None].to(device)), _identity(knots, 2.0**19, device), backend=backend)
    torch.testing.assert_close(gaps[0, 0].cpu(), (times[:, None] - times).abs().float(), atol=1e-4, rtol=1e-6)


def test_curves_are_flat_after_the_last_knot_at_extreme_units(backend):
    with torch.device(device_of(backend)):
        trajectory = Trajectory(torch.tensor([[-(10**11), 10**11]]), torch.tensor([[TOKYO, NEW_YORK]]))
        values = torch.tensor([[1.0, 5.0, 3.0]])
    for unit, apart in ((1e-12, 6.0), (1e18, 2.0)):
        bias = relation_bias(trajectory, Curve(values, unit), Curve(values, unit), backend=backend)
        torch.testing.assert_close(bias[0, 0].cpu(), torch.tensor([[2.0, apart], [apart, 2.0]]))


@pytest.mark.parametrize(
    ("gap_hours", "wanted"), [(1, 1), (-1, 23), (23.5, 11.5), (-0.25, 5.75), (-47.5, 0.5), (72, 0)]
)
def test_the_daily_curve_takes_query_minus_key_and_wraps(backend, gap_hours, wanted):
    with torch.device(device_of(backend)):
        trajectory = Trajectory(torch.tensor([[1000 + int(gap_hours * 3600), 1000]]))
        hours = torch.arange(24.0)[None]
    found = relation_bias(trajectory, daily=hours, backend=backend)[0, 0, 0, 1].item()
    assert math.isclose(found, wanted, abs_tol=2e-4)
