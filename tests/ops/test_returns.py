import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastpoi import Curve, Trajectory
from fastpoi.ops.curves import Curves
from fastpoi.ops.returns import ReturnInputs, pair_scores, recent_scores, return_log_share
from tests.ops.cpu_cases import (
    assert_near,
    both_kernels,
    evaluate,
    every_backend,
    every_cpu,
    inset,
    opcheck,
    quick,
    running_on,
    spread,
)
from tests.ops.oracle import _doubling, _piecewise, draw_visits, haversine_km, only

# Wide enough that storing places to half a metre costs less than the tolerance.
TIME_UNIT, DISTANCE_UNIT, TOLERANCE = 60.0, 5.0, 3e-4


class Histories:
    def __init__(self, lengths, heads=2, size=5, matches=3, knots=(16, 9, 24, 6), later_queries=True):
        torch.manual_seed(0)
        self.lengths, total = torch.tensor(lengths, dtype=torch.int64), sum(lengths)
        self.sequence = torch.arange(len(lengths)).repeat_interleave(self.lengths)
        self.keys = draw_visits(torch.ones(1, total, dtype=torch.bool), 3.0)
        self.queries = draw_visits(self.keys.mask, 3.0) if later_queries else self.keys
        self.codes, self.pois = torch.randint(-1, 3, (2, matches, total)), torch.randint(9, (total,))
        number = torch.arange(total)
        self.seen = (self.sequence[:, None] == self.sequence) & (number[:, None] >= number)
        wish = torch.randint(12, (total,))
        self.targets = wish.where((self.seen & (wish[:, None] == self.pois)).any(1), -1)
        self.leaves = {name: torch.randn(total, heads, size) for name in "qk"}
        self.leaves["weights"] = torch.randn(total, heads, matches)
        names = ("time", "distance", "daily", "steps")
        self.leaves |= {name: torch.randn(heads, k) for name, k in zip(names, knots, strict=True) if k}
        self.grad = torch.randn(total, heads)

    def inputs(self, q, k, weights, steps, time=None, distance=None, daily=None):
        offsets = torch.cat([torch.zeros(1, dtype=torch.int64), self.lengths.cumsum(0)])
        keys, queries = (
            Trajectory.packed(x.times[0], x.coords[0], offsets, max(self.lengths.tolist(), default=0))
            for x in (self.keys, self.queries)
        )
        time = None if time is None else Curve(time, TIME_UNIT)
        distance = None if distance is None else Curve(distance, DISTANCE_UNIT)
        return ReturnInputs(q, k, weights, *self.codes, keys, queries, Curves(time, distance, daily), steps)

    def share(self, **leaves):
        return return_log_share(self.inputs(**leaves), self.pois, self.targets)

    def exact_scores(self, q, k, weights, steps, time=None, distance=None, daily=None):
        """[H, T, T] from raw times and degrees."""
        number = torch.arange(len(q), dtype=torch.float64)
        gap = (self.queries.times[:, :, None] - self.keys.times[:, None]).double()
        flags = (self.codes[0][:, :, None] == self.codes[1][:, None]).double()
        scores = torch.einsum("ihd,jhd->hij", q, k) + torch.einsum("ihf,fij->hij", weights, flags)
        scores = scores + _doubling(steps, 1.0, (number[None, :, None] - number).abs())[0]
        if time is not None:
            scores = scores + _doubling(time, TIME_UNIT, gap.abs())[0]
        if distance is not None:
            km = haversine_km(self.queries.coords[:, :, None], self.keys.coords[:, None])
            scores = scores + _doubling(distance, DISTANCE_UNIT, km)[0]
        if daily is not None:
            hours = torch.arange(25, dtype=torch.float64)
            scores = scores + _piecewise(daily[:, hours.long() % 24], hours, gap % 86_400 / 3600)[0]
        return scores.where(self.seen, -torch.inf)

    def exact_share(self, **leaves):
        own = (self.targets[:, None] == self.pois) | (self.targets[:, None] < 0)
        return self.exact_scores(**leaves).log_softmax(-1).where(own, -torch.inf).logsumexp(-1).T

    def check(self, dtype=torch.float32):
        found = evaluate(self.share, self.leaves, self.grad, dtype)
        assert_near(found, evaluate(self.exact_share, self.leaves, self.grad, torch.float64), TOLERANCE)
        return found


cases = pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([1], {"heads": 1, "size": 1, "matches": 1, "knots": (2, 2, 24, 2)}),
        ([17, 0, 1, 66, 5], {}),
        ([3, 290], {"heads": 1, "size": 16, "knots": (16, 16, 24, 16), "later_queries": False}),
        ([2, 0, 140, 1, 3, 0, 0, 65], {"heads": 1}),
        ([33, 8], {"heads": 5, "size": 19, "matches": 16, "knots": (0, 0, 0, 3)}),
    ],
)


@every_cpu
@cases
def test_the_kernel_matches_float64(cpu, lengths, options):
    with running_on(*cpu):
        Histories(lengths, **options).check()


@only("reference", "triton")
@cases
def test_the_other_back_ends_match_float64(preferred, lengths, options):
    Histories(lengths, **options).check()


@both_kernels
@quick
@given(st.lists(st.integers(0, 40), min_size=1, max_size=4).filter(any), st.integers(1, 3), st.integers(1, 20))
def test_any_size_matches_float64(preferred, lengths, heads, size):
    Histories(lengths, heads, size).check()


@pytest.mark.parametrize("lengths", [[1], [17, 0, 1, 66, 5, 0], [0, 130]])
def test_the_pytorch_path_matches_float64(lengths):
    Histories(lengths).check(torch.float64)


@every_backend
def test_no_check_ins_give_no_rows(preferred):
    case = Histories([0, 0])
    found = evaluate(case.share, case.leaves, case.grad, torch.float32)
    assert found["out"].shape == (0, 2)
    assert not any(x.any() for x in found.values())


@both_kernels
@pytest.mark.parametrize("layout", [spread, inset])
def test_strides_change_nothing(preferred, layout):
    case = Histories([20, 7])
    case.leaves = {name: layout(x) for name, x in case.leaves.items()}
    case.grad, case.codes, case.pois, case.targets = map(layout, (case.grad, case.codes, case.pois, case.targets))
    case.check()


@both_kernels
def test_a_target_with_a_tiny_share_keeps_a_finite_logarithm(preferred):
    case = Histories([40])
    case.leaves["q"] *= 60
    assert case.check()["out"].min() < -150


@both_kernels
def test_a_shared_curve_gets_the_gradient_of_all_heads(preferred):
    case = Histories([20, 7])
    case.leaves |= {name: case.leaves[name][:1] for name in ("time", "distance", "daily")}
    case.check()


def test_two_threads_repeat_bit_for_bit():
    case = Histories([30, 70, 5, 41])
    with running_on(threads=2):
        assert_near(case.check(), case.check(), 0)


def test_pair_scores_hide_later_keys_and_other_sequences():
    case = Histories([6, 0, 9])
    queries, keys = torch.tensor([[0, 5], [6, 14]]), torch.arange(-2, 17).expand(2, -1)
    found = pair_scores(case.inputs(**case.leaves), queries, keys)
    exact = case.exact_scores(**{name: x.double() for name, x in case.leaves.items()})
    wanted = torch.nn.functional.pad(exact, (2, 2), value=-torch.inf)[:, queries].transpose(0, 1)
    torch.testing.assert_close(found.double(), wanted, rtol=0, atol=1e-3)


@every_cpu
def test_recent_scores_end_with_each_querys_own_key(cpu):
    case, asking = Histories([6, 0, 150]), torch.tensor([5, 0, 6, 100, *range(120, 156)])
    with running_on(*cpu):
        found = recent_scores(case.inputs(**case.leaves), asking)
    exact, n = case.exact_scores(**{name: x.double() for name, x in case.leaves.items()}), found.shape[2]
    padded = torch.nn.functional.pad(exact, (n - 1, 0), value=-torch.inf)
    wanted = torch.stack([padded[:, query, query : query + n] for query in asking])
    torch.testing.assert_close(found.double(), wanted, rtol=0, atol=2e-3)


def test_wrong_shapes_and_dtypes_are_named():
    case = Histories([6, 3])
    inputs = case.inputs(**case.leaves)
    for name in ("k", "match_weights", "query_codes", "key_codes", "steps"):
        with pytest.raises(ValueError, match=f"^{name} has"):
            return_log_share(inputs._replace(**{name: getattr(inputs, name)[1:]}), case.pois, case.targets)
    for name, change in itertools.product(("pois", "targets"), (lambda x: x[1:], torch.Tensor.int)):
        ids = {"pois": case.pois, "targets": case.targets}
        with pytest.raises((ValueError, TypeError), match=name):
            return_log_share(inputs, **ids | {name: change(ids[name])})
    with pytest.raises(ValueError, match="17 flags"):
        Histories([3], matches=17).check()
    with pytest.raises(ValueError, match="packed"):
        return_log_share(inputs._replace(trajectory=Trajectory(case.keys.times)), case.pois, case.targets)


@both_kernels
def test_the_ops_pass_opcheck(preferred):
    opcheck(Histories([5, 3]).check, ["returns"], ["returns_backward"])


@both_kernels
def test_half_precision_is_as_near_as_its_rounded_inputs_allow(preferred):
    case = Histories([40, 9], size=16)
    case.leaves = {name: x.half().float() for name, x in case.leaves.items()}

    def share(q, k, weights, **curves):
        return case.share(q=q.half(), k=k.half(), weights=weights.half(), **curves)

    wanted = evaluate(case.exact_share, case.leaves, case.grad, torch.float64)
    assert_near(evaluate(share, case.leaves, case.grad, torch.float32), wanted, 2e-3)


@both_kernels
def test_nothing_of_size_n_by_n_is_kept_for_the_backward_pass(preferred):
    case, sizes = Histories([100], heads=1), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        case.share(**{name: x.requires_grad_() for name, x in case.leaves.items()})
    assert max(sizes) <= 6 * 100
