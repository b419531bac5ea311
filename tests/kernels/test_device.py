"""What only a real GPU can show: bfloat16 products, races, offsets past 2^31, synchronisation and CUDA graphs."""

import pytest
import torch

from fastpoi import Curve, Trajectory, relation_attention, relation_bias
from tests.ops.oracle import assert_identical, assert_matches, compute, draw_case, make_mask, only

pytestmark = [pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"), only("triton")]
DEVICE = "cuda"


def _need_gigabytes(count):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < count * 2**30:
        pytest.skip(f"needs {count} GB of free GPU memory")


def _long_case(**options):
    return draw_case(make_mask(700, range(700), range(211, 700), "holes"), heads=2, **options)


@pytest.mark.parametrize(("size", "knots"), [(64, (2, 2, 0)), (64, (16, 16, 0)), (50, (16, 16, 24)), (256, (2, 0, 0))])
def test_bfloat16_matches_float64(backend, size, knots):
    assert_matches(_long_case(size=size, knots=knots, dtype=torch.bfloat16), backend)


@pytest.mark.parametrize("options", [{"size": 64}, {"size": 50, "dropout_p": 0.1}, {"size": None}], ids=str)
def test_repeated_runs_show_no_race(backend, options):
    case = _long_case(dtype=torch.bfloat16, **options)
    first = compute(case, backend)
    for _ in range(30):
        assert_identical(compute(case, backend), first)


def _step(x, times, values, **options):
    out = relation_attention(x, x, x, Trajectory(times), Curve(values, 60.0), backend="triton", **options)
    return out, *torch.autograd.grad(out, (x, values), x.detach())


def _inputs(batch, heads, n, size):
    with torch.device(DEVICE):
        x = torch.randn(batch, heads, n, size, dtype=torch.bfloat16, requires_grad=True)
        return x, torch.randint(10**6, (batch, n)), torch.randn(heads, 16, requires_grad=True)


def test_attention_reaches_rows_past_two_to_the_31(backend):
    _need_gigabytes(36)
    x, times, values = _inputs(2**31 // (8 * 128 * 64) + 1, 8, 128, 64)
    last = [result[-1:].clone() for result in _step(x, times, values)[:2]]
    torch.testing.assert_close(last, _step(x[-1:].detach().requires_grad_(), times[-1:], values)[:2], rtol=0, atol=0)


def test_the_bias_reaches_pairs_past_two_to_the_31(backend):
    _need_gigabytes(12)
    _, times, values = _inputs(129, 1, 4096, 2)
    values = values.bfloat16()
    whole, last = (
        relation_bias(Trajectory(part), Curve(values, 60.0), backend=backend) for part in (times, times[-1:])
    )
    assert torch.equal(whole[-1:], last)
    grad = torch.zeros_like(whole)
    grad[-1] = 1
    gradients = torch.autograd.grad(whole, values, grad), torch.autograd.grad(last, values, grad[-1:])
    torch.testing.assert_close(*gradients)


def test_a_step_never_waits_for_the_device(backend):
    inputs = _inputs(4, 2, 100, 64)
    _step(*inputs, dropout_p=0.1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        _step(*inputs, dropout_p=0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_step_replays_from_a_cuda_graph(backend):
    x, times, values = _inputs(4, 2, 100, 64)
    _step(x.detach().requires_grad_(), times, values.detach().requires_grad_())  # compiles, which a capture forbids
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = _step(x, times, values)
    times.copy_(times.flip(1))
    graph.replay()
    torch.testing.assert_close(captured, _step(x, times, values), rtol=0, atol=0)
