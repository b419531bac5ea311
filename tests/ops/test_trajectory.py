"""Trajectory: what it stores, how it travels, and what it refuses."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

from fastpoi import Trajectory
from fastpoi.ops.backend import use_backend
from fastpoi.ops.trajectory import DAY, SECOND, X, Z
from tests.ops.oracle import make_mask

TIMES, COORDS = torch.tensor([[5, 9, 7]]), torch.zeros(1, 3, 2)


def test_times_are_stored_exactly():
    times = torch.tensor([[-(10**11), -1, 0, 1_700_000_001, 10**11]])
    planes = Trajectory(times).planes.long()
    assert torch.equal(planes[DAY] * 86_400 + planes[SECOND], times)
    assert planes[SECOND].min() >= 0


def test_float64_times_are_rounded():
    assert torch.equal(Trajectory(torch.tensor([[4.6, 9.4, 7.0]]).double()).planes, Trajectory(TIMES).planes)


def test_coords_are_degrees_of_latitude_then_longitude():
    planes = Trajectory(TIMES, torch.tensor([[[0.0, 0.0], [0.0, 90.0], [90.0, 0.0]]])).planes
    torch.testing.assert_close(planes[X : Z + 1, 0], torch.eye(3))


def test_spans_locate_the_real_slots():
    mask = make_mask(6, range(6), range(2, 6), [1, 4], [])
    spans = Trajectory(torch.zeros(4, 6, dtype=torch.int64), mask=mask).spans
    assert spans.tolist() == [[0, 6, 0, 6, 6], [6, 6, 2, 6, 4], [12, 6, 1, 5, 2], [18, 6, 0, 0, 0]]


def test_packed_spans_follow_the_offsets():
    packed = Trajectory.packed(torch.arange(5), None, torch.tensor([0, 2, 2, 5], dtype=torch.int32), 4)
    assert packed.spans.tolist() == [[0, 2, 0, 2, 2], [2, 0, 0, 0, 0], [2, 3, 0, 3, 3]]
    assert (packed.shape, packed.max_length, packed.is_packed) == ((5,), 4, True)


def test_padding_mask_is_the_opposite_of_mask():
    mask = make_mask(3, [1, 2])
    assert torch.equal(Trajectory(TIMES, padding_mask=~mask).mask, mask)


def test_padding_may_hold_anything():
    times, coords = torch.tensor([[torch.nan, 1e18, 7]]).double(), torch.tensor([[[torch.nan, 0], [95, 999], [1, 2]]])
    assert Trajectory(times, coords, make_mask(3, [2])).planes.isfinite().all()


@pytest.mark.parametrize(
    "carry",
    [lambda x: pytree.tree_map(torch.clone, x), lambda x: pickle.loads(pickle.dumps(x)), lambda x: x.to("cpu")],
    ids=["pytree", "pickle", "to"],
)
def test_a_trajectory_travels_whole(carry):
    sent = Trajectory.packed(TIMES[0], COORDS[0], torch.tensor([0, 1, 3]), 2)
    received = carry(sent)
    torch.testing.assert_close((received.planes, received.spans), (sent.planes, sent.spans), rtol=0, atol=0)
    assert (received.has_coords, received.packed_length) == (True, 2)


def test_to_moves_every_tensor():
    assert all(x.is_meta for x in pytree.tree_leaves(Trajectory(TIMES).to("meta")))


def test_preparation_passes_opcheck():
    torch.library.opcheck(torch.ops.fastpoi.prepare_trajectory, (TIMES, COORDS, make_mask(3, [1]), None, 0))
    torch.library.opcheck(torch.ops.fastpoi.prepare_trajectory, (TIMES, None, None, torch.tensor([0, 1, 3]), 2))


def test_values_are_checked_inside_a_compiled_graph():
    prepare = torch.compile(lambda times: Trajectory(times).planes, backend="aot_eager", fullgraph=True)
    prepare(TIMES)
    with pytest.raises(ValueError, match="milliseconds"):
        prepare(TIMES * 10**12)


def _packed(offsets, max_length=3):
    return Trajectory.packed(TIMES[0], None, torch.tensor(offsets), max_length)


MISTAKES = [
    ("times is float32", lambda: Trajectory(TIMES.float())),
    ("times is int32", lambda: Trajectory(TIMES.int())),
    ("must be tensors", lambda: Trajectory([[1, 2]])),
    (r"times has shape \[3\]", lambda: Trajectory(TIMES[0])),
    ("milliseconds", lambda: Trajectory(TIMES + 1_700_000_000_000)),
    ("NaN or past", lambda: Trajectory(TIMES.double() * torch.nan)),
    ("past 1e11", lambda: Trajectory(torch.tensor([[-(2**63)]]))),
    ("limit is 65536", lambda: Trajectory(torch.arange(65_537)[None])),
    ("latitude", lambda: Trajectory(TIMES, COORDS + 95)),
    ("latitude", lambda: Trajectory(TIMES, COORDS * torch.nan)),
    ("longitude", lambda: Trajectory(TIMES, COORDS + torch.tensor([0, 400]))),
    ("coords is torch.float16", lambda: Trajectory(TIMES, COORDS.half())),
    (r"coords has shape \[1, 2, 3\]", lambda: Trajectory(TIMES, COORDS.mT)),
    ("coords is on meta", lambda: Trajectory(TIMES, COORDS.to("meta"))),
    ("mask is torch.int64", lambda: Trajectory(TIMES, mask=TIMES)),
    ("mask is a list", lambda: Trajectory(TIMES, mask=[[True] * 3])),
    (r"padding_mask is \[3\]", lambda: Trajectory(TIMES, padding_mask=TIMES[0] > 0)),
    ("both given", lambda: Trajectory(TIMES, mask=TIMES > 0, padding_mask=TIMES > 0)),
    ("start at 0", lambda: _packed([1, 3])),
    ("end at len", lambda: _packed([0, 2])),
    ("must not fall", lambda: _packed([0, 2, 1, 3])),
    ("more than max_length", lambda: _packed([0, 3], 2)),
    ("offsets is torch.float32", lambda: _packed([0.0, 3.0])),
    ("offsets is a list", lambda: Trajectory.packed(TIMES[0], None, [0, 3], 3)),
    (r"offsets is \[1, 2\]", lambda: _packed([[0, 3]])),
    ("max_length is -1", lambda: _packed([0, 3], -1)),
]


@pytest.mark.parametrize(("message", "mistake"), MISTAKES, ids=[message for message, _ in MISTAKES])
def test_a_mistake_is_named(message, mistake):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 4), st.sampled_from([0, 1, 7, 1500]), st.booleans(), st.booleans(), st.integers(0, 99))
def test_the_kernel_prepares_what_the_reference_does(rows, n, placed, masked, seed):
    torch.manual_seed(seed)
    coords = (2 * torch.rand(rows, n, 2, dtype=torch.float64) - 1) * torch.tensor([90, 360]) if placed else None
    inputs = torch.randint(-(10**11), 10**11, (rows, n)), coords, torch.rand(rows, n) < 0.6 if masked else None
    with use_backend("reference"):
        plain = Trajectory(*inputs)
    fused = Trajectory(*inputs)
    torch.testing.assert_close((fused.planes, fused.spans), (plain.planes, plain.spans), atol=1e-7, rtol=0)
