"""The LSTM over runs of rows, against its equations in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastpoi.nn.functional import lstm_runs
from fastpoi.ops import recurrence
from fastpoi.ops.backend import use_backend
from tests.ops.cpu_cases import assert_near, evaluate, every_cpu, opcheck, quick, running_on

WEIGHTS = ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")


def fused(starts, stops, reverse, x, others=None, query=None, **weights):
    lstm = torch.nn.LSTM(x.shape[1], weights["weight_hh_l0"].shape[1])
    lstm._parameters.update(weights)
    return lstm_runs(lstm, x, starts, stops, reverse=reverse, others=others, query=query)


def formula(starts, stops, reverse, x, others=None, query=None, **weights):
    by_input, by_state, *biases = (weights[name] for name in WEIGHTS)
    results = []
    for number, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        h, c, states = *x.new_zeros(2, by_state.shape[1]), {}
        for row in range(start, stop)[:: -1 if reverse else 1]:
            i, f, g, o = (by_input @ x[row] + by_state @ h + sum(biases)).chunk(4)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            states[row] = h if others is None else h + others[row]
        own = torch.stack([states[row] for row in range(start, stop)])
        results.append(own if query is None else ((own @ query[number]).softmax(0) @ own)[None])
    return torch.cat(results)


def check(rows, inputs, size, runs, reverse, extras, scale=1.0):
    torch.manual_seed(0)
    starts, stops = np.sort(np.random.default_rng(0).integers(rows, size=(2, runs)), 0) + np.array([[0], [1]])
    shapes = dict(zip(WEIGHTS, [(4 * size, inputs), (4 * size, size), (4 * size,), (4 * size,)], strict=True))
    leaves = {name: torch.randn(shape) * shape[-1] ** -0.5 for name, shape in shapes.items()}
    leaves |= {name: torch.randn({"others": rows, "query": runs}[name], size) for name in extras}
    leaves["x"] = scale * torch.randn(rows, inputs)
    grad = torch.randn(runs if "query" in extras else int((stops - starts).sum()), size)
    found, wanted = (
        evaluate(lambda form=form, **given: form(starts, stops, reverse, **given), leaves, grad, dtype)
        for form, dtype in ((fused, torch.float32), (formula, torch.float64))
    )
    assert_near(found, wanted, 3e-5 * scale)


@pytest.mark.parametrize("backend", ["cpp", "reference"], indirect=True)
@quick
@given(
    *(st.integers(1, most) for most in (25, 20, 35, 30)), st.booleans(), st.sets(st.sampled_from(["others", "query"]))
)
def test_any_runs_match_float64(preferred, rows, inputs, size, runs, reverse, extras):
    check(rows, inputs, size, runs, reverse, sorted(extras))


@every_cpu
def test_many_short_runs_and_a_few_long_ones_match_float64(cpu):
    with running_on(*cpu):
        check(5, 6, 19, 170, True, ["others", "query"])
        check(150, 6, 5, 9, False, ["others"])


def test_saturated_gates_stay_finite():
    check(9, 4, 4, 5, True, ["query"], scale=300.0)


def test_the_reference_runs_large_groups_again_with_the_same_result(monkeypatch):
    monkeypatch.setattr(recurrence, "_SLOTS_AT_ONCE", 20)
    with use_backend("reference"):
        check(12, 3, 4, 15, True, ["others", "query"])


@pytest.mark.parametrize(("starts", "stops"), [([0], [0]), ([-1], [2]), ([0], [4]), ([0.0], [1.0]), ([0, 1], [2])])
def test_bad_runs_are_refused(starts, stops):
    with pytest.raises(ValueError, match=r"a run is empty|integer arrays"):
        lstm_runs(torch.nn.LSTM(2, 2), torch.zeros(3, 2), starts, stops)


def test_the_op_passes_opcheck():
    opcheck(lambda: check(6, 3, 4, 5, True, ["others", "query"]), ["recurrence"], ["recurrence_backward"])
