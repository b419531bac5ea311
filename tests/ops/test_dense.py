import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastpoi.ops.dense import MAX_FUSED_SIZE, dense
from fastpoi.ops.dropout import draw_keys, keep_mask
from tests.ops.cpu_cases import assert_near, evaluate, every_cpu, inset, opcheck, quick, running_on, spread

EPS = 1e-3
STEPS = ("bias", "gain", "shift", "residual")


def draw(rows, size, out, steps=STEPS):
    torch.manual_seed(0)
    shapes = {"x": (*rows, size), "weight": (out, size), "bias": (out,), "gain": (size,), "shift": (size,)}
    shapes["residual"] = (*rows, out)
    leaves = {name: torch.randn(shapes[name]) for name in ("x", "weight", *steps)}
    return leaves, torch.randn(*rows, out)


def fused(x, weight=None, bias=None, gain=None, shift=None, residual=None, **options):
    norm = None
    if gain is not None:
        norm = torch.nn.LayerNorm(x.shape[-1], EPS)
        del norm.weight, norm.bias
        norm.weight, norm.bias = gain, shift
    torch.manual_seed(1)
    return dense(x, weight, bias, norm=norm, residual=residual, **options)


def formula(x, weight=None, bias=0, gain=None, shift=0, residual=0, relu=False, dropout_p=0.0):
    if gain is not None:
        centred = x - x.mean(-1, keepdim=True)
        x = centred / (centred.square().mean(-1, keepdim=True) + EPS).sqrt() * gain + shift
    y = x if weight is None else x @ weight.T + bias
    y = y.clamp(min=0) if relu else y
    if dropout_p:
        torch.manual_seed(1)
        counts = [y.shape[:-1].numel(), y.shape[-1], 1]
        rows, columns, stream = draw_keys(dropout_p, sum(counts), y.device).split(counts)
        keep = keep_mask(stream, rows, columns, dropout_p)
        y = y * keep.view(y.shape) / (1 - dropout_p)
    return y + residual


def check(leaves, grad, **options):
    found = evaluate(lambda **given: fused(**given, **options), leaves, grad, torch.float32)
    assert_near(found, evaluate(lambda **given: formula(**given, **options), leaves, grad, torch.float64), 2e-5)
    return found


@every_cpu
def test_every_mix_of_steps_matches_float64(cpu):
    norms = [(), ("gain",), ("gain", "shift")]
    endings = [((), False), ((), True), (("residual",), False)]
    with running_on(*cpu):
        for bias, norm, (residual, relu), p in itertools.product([(), ("bias",)], norms, endings, [0.0, 0.3]):
            check(*draw((53,), 19, 21, bias + norm + residual), relu=relu, dropout_p=p)


@every_cpu
@pytest.mark.parametrize(("rows", "size", "out"), [((1,), 1, 1), ((), 16, 8), ((7, 143), 50, 150), ((400,), 257, 3)])
def test_odd_sizes_match_float64(cpu, rows, size, out):
    with running_on(*cpu):
        check(*draw(rows, size, out), dropout_p=0.2)


@every_cpu
@pytest.mark.parametrize(("rows", "size", "out"), [(0, 300, 500), (3, 300, 1500), (101, 2100, 70), (149, 530, 263)])
def test_a_weight_that_is_taken_in_stretches_matches_float64(cpu, rows, size, out):
    with running_on(*cpu):
        for steps, options in ((STEPS, {"dropout_p": 0.2}), (STEPS[:1], {"relu": True}), ((), {})):
            check(*draw((rows,), size, out, steps), **options)


@every_cpu
@pytest.mark.parametrize("steps", [(), STEPS[1:]])
def test_the_other_steps_match_float64_without_a_weight(cpu, steps):
    leaves, grad = draw((150,), 133, 133, steps)
    del leaves["weight"]
    with running_on(*cpu):
        check(leaves, grad, dropout_p=0.4)


@quick
@given(st.integers(1, 200), st.integers(1, 70), st.integers(1, 70), st.booleans())
def test_any_size_matches_float64(rows, size, out, relu):
    check(*draw((rows,), size, out, STEPS[:3] if relu else STEPS), relu=relu, dropout_p=0.5)


@pytest.mark.parametrize(("rows", "size", "out"), [((0,), 5, 3), ((4, 0), 5, 3), ((4,), 5, 0), ((4,), 0, 3)])
def test_empty_input_gives_empty_output_and_zero_gradients(rows, size, out):
    check(*draw(rows, size, out, STEPS if size else ("bias",)))


@pytest.mark.parametrize("layout", [spread, inset, lambda x: x.mT.contiguous().mT if x.dim() > 1 else x])
def test_strides_change_nothing(layout):
    leaves, grad = draw((3, 20), 13, 11)
    check({name: layout(x) for name, x in leaves.items()}, layout(grad))


def test_broadcast_input_and_gradient_are_read_correctly():
    leaves, grad = draw((60,), 13, 11)
    leaves |= {name: leaves[name][:1].expand_as(leaves[name]) for name in ("x", "residual")}
    check(leaves, torch.ones(()).expand_as(grad))


def test_the_norm_survives_a_large_mean():
    leaves, grad = draw((9,), 50, 7)
    leaves["x"] += 1000
    found, wanted = evaluate(fused, leaves, grad, torch.float32), evaluate(formula, leaves, grad, torch.float64)
    assert_near(found, wanted, 1e-3)


def test_what_the_kernel_does_not_fuse_still_matches():
    check(*draw((5,), 7, 9), relu=True)
    check(*draw((5,), 7, MAX_FUSED_SIZE + 1))
    leaves, grad = draw((5,), 7, 9)
    assert_near(evaluate(fused, leaves, grad, torch.float64), evaluate(formula, leaves, grad, torch.float64), 1e-12)


@every_cpu
@pytest.mark.parametrize("relu", [False, True])
def test_a_nan_spoils_its_own_row_and_no_other(cpu, relu):
    leaves, _ = draw((50,), 13, 11, STEPS[:3])
    leaves["x"][7, 0] = torch.nan
    with running_on(*cpu):
        out = fused(**leaves, relu=relu)
    assert out.isnan().sum(1).tolist() == [11 * (row == 7) for row in range(50)]


def test_two_threads_repeat_bit_for_bit():
    with running_on(threads=2):
        first, second = (check(*draw((2000,), 20, 20), dropout_p=0.1) for _ in range(2))
    assert_near(first, second, 0)


def test_each_call_drops_other_values():
    x, weight = torch.ones(100, 1), torch.ones(100, 1)
    torch.manual_seed(0)
    first, second = (dense(x, weight, dropout_p=0.25) == 0 for _ in range(2))
    assert first.float().mean() == pytest.approx(0.25, abs=0.02)
    assert (first & second).float().mean() == pytest.approx(0.25**2, abs=0.01)


def test_autocast_gives_what_a_linear_layer_gives():
    leaves, _ = draw((5,), 7, 9, ("bias",))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(fused(**leaves), torch.nn.functional.linear(*leaves.values()))


@pytest.mark.parametrize("name", ["x", *STEPS])
def test_a_wrong_shape_is_named(name):
    leaves, _ = draw((5,), 7, 9)
    leaves[name] = leaves[name][..., 1:]
    with pytest.raises(
        ValueError, match={"x": "input", "gain": "norm's weight", "shift": "norm's bias"}.get(name, name)
    ):
        fused(**leaves)


@pytest.mark.parametrize("p", [-0.1, 1.5, float("nan")])
def test_an_impossible_dropout_rate_is_refused(p):
    with pytest.raises(ValueError, match="dropout"):
        dense(torch.ones(2, 2), torch.ones(2, 2), dropout_p=p)


@pytest.mark.parametrize(("steps", "options"), [(STEPS, {"dropout_p": 0.2}), ((), {"relu": True})])
def test_the_ops_pass_opcheck(steps, options):
    leaves, grad = draw((3, 4), 5, 6, steps)
    opcheck(lambda: check(leaves, grad, **options), ["dense"], ["dense_backward"])
