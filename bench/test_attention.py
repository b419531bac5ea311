"""Attention and the dense bias, forward plus backward: float32 on the CPU, bfloat16 on CUDA."""

import functools

import pytest
import torch

from bench.agreement import assert_agree
from bench.peers import attention, curves
from fastpoi import Curve, Trajectory, relation_attention, relation_bias

# B, H, n, d, knots, dropout
PAPER = (128, 1, 100, 50)
CASES = {
    "cpu": [
        (128, 1, 50, 32, 16, 0),
        (64, 4, 50, 64, 16, 0.2),
        (*PAPER, 16, 0),
        (*PAPER, 16, 0.2),
        (16, 4, 256, 32, 16, 0),
        (16, 2, 512, 64, 16, 0),
        (2, 2, 1024, 50, 16, 0.2),
        (1, 2, 4096, 64, 16, 0),
        (*PAPER, 2, 0),
        (4, 2, 1024, 64, 2, 0),
    ],
    "cuda": [(*shape, knots, 0) for shape in (PAPER, (32, 4, 1024, 64), (4, 4, 4096, 64)) for knots in (2, 16)],
}
FLEX_TILES = {
    "flex": None,
    "flex, small tiles": {"BLOCK_M": 64, "BLOCK_N": 32, "BLOCK_M1": 32, "BLOCK_N1": 64, "BLOCK_M2": 64, "BLOCK_N2": 32},
}
FORMS = {"eager": curves.by_gather, "compiled, gather": curves.by_gather, "compiled, ramps": curves.by_ramps}


def pytest_generate_tests(metafunc):
    if metafunc.function.__name__ != "test_attention":
        return
    option, pairs = metafunc.config.option, []
    for case in [(2, 2, 20, 10, knots, 0) for knots in (2, 16)] if option.tiny else CASES[option.device]:
        names = ["fastpoi", "no bias", *FORMS]
        if case[4] == 2:
            names.remove("compiled, gather")  # two knots need no gather
        elif option.device == "cuda":
            names.remove("eager")
        if option.device == "cuda" or option.tiny:
            names += FLEX_TILES
        pairs += [pytest.param(case, name, id=f"{'-'.join(map(str, case))}-{name}") for name in names]
    metafunc.parametrize(("case", "name"), pairs)


class Inputs:
    """Check-ins about 17 hours apart in a city 10 km across."""

    def __init__(self, device, batch, heads, n, size, knots):
        torch.manual_seed(0)
        times = 1_400_000_000 + torch.empty(batch, n).exponential_(1 / 60_000).long().cumsum(1).to(device)
        coords = (torch.tensor([40.7, -74.0]) + 0.03 * torch.randn(batch, n, 2)).double().to(device)
        self.trajectory, self.prepared = Trajectory(times, coords), curves.prepare(times, coords)
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        *qkv, self.grad = torch.randn(4, batch, heads, n, size).to(device, dtype)
        self.qkv = [x.clone().requires_grad_() for x in qkv]
        self.values = [torch.randn(heads, knots).to(device).requires_grad_() for _ in range(2)]
        self.units = (900.0, 0.05) if knots == 16 else (1e5 * n, 30.0)
        self.tolerance = 3e-2 if device == "cuda" else 2e-3

    def curves(self):
        return map(Curve, self.values, self.units)

    def ours(self, dropout_p=0.0):
        return relation_attention(*self.qkv, self.trajectory, *self.curves(), dropout_p=dropout_p)

    def both_passes(self, out, leaves=None):
        return out, *torch.autograd.grad(out, leaves or self.qkv + self.values, self.grad)


def centred(results):
    """A constant added to a curve changes no softmax, so a peer may leave one knot's gradient out."""
    return [*results[:4], *(grad[:, 1:] for grad in results[4:])]


def test_attention(case, name, measure, device, compiled):
    *shape, knots, dropout_p = case
    x, role = Inputs(device, *shape, knots), "peer"
    expected = x.both_passes(x.ours())
    if name == "fastpoi":
        role, call = "ours", lambda: x.both_passes(x.ours(dropout_p))
    elif name == "no bias":
        # Without dropout even where we have it: on the CPU that would put SDPA on its slow path.
        role, call = "limit", lambda: x.both_passes(attention.padded_sdpa(*x.qkv, is_causal=True), x.qkv)
    elif name in FLEX_TILES:
        run = attention.flex(*x.prepared, x.units, FLEX_TILES[name])
        if device == "cpu":  # FlexAttention has no backward pass here
            return assert_agree(expected[:1], [run(*(part.detach() for part in x.qkv + x.values))], x.tolerance)
        call = lambda: x.both_passes(run(*x.qkv, *x.values))  # noqa: E731
        assert_agree(centred(expected), centred(call()), x.tolerance)
    else:

        def peer(p):
            return attention.attend(*x.qkv, curves.bias(FORMS[name], *x.prepared, *x.values, x.units), p)

        run = peer if name == "eager" else compiled(peer)
        assert_agree(expected, x.both_passes(peer(0.0) if dropout_p else run(0.0)), x.tolerance)
        call = lambda: x.both_passes(run(dropout_p))  # noqa: E731
    label = "{} x {} x {} x {}".format(*shape) + (f", dropout {dropout_p}" if dropout_p else "")
    batch, heads, n, size = shape
    # Seven products, counting the scores that the backward pass computes again, over half of the pairs.
    measure(f"attention, {knots} knots", label, name, role, call, flop=7 * batch * heads * n * (n + 1) * size)


@pytest.mark.parametrize("n", [2048, 4096, 8192, 16_384])
def test_memory_grows_linearly(n, measure, device, tiny):
    """The output and three gradients, and as much again. The scores of all pairs would take several times that."""
    x = Inputs(device, 1, 2, n // 512 if tiny else n, 64, 16)
    peak_mb = measure("attention, by length", f"1 x 2 x {n} x 64", "fastpoi", "ours", lambda: x.both_passes(x.ours()))
    assert peak_mb is None or peak_mb < 4 + 8 * x.grad.nbytes / 1e6


@pytest.mark.parametrize("name", ["fastpoi", *FORMS])
@pytest.mark.parametrize("shape", [(128, 1, 100), (4, 2, 1024)])
def test_bias(shape, name, measure, device, compiled, tiny):
    batch, heads, n = (2, 2, 9) if tiny else shape
    x = Inputs(device, batch, heads, n, 1, 16)
    x.grad = torch.randn(batch, heads, n, n, device=device)

    def ours():
        return relation_bias(x.trajectory, *x.curves())

    def peer():
        return curves.bias(FORMS[name], *x.prepared, *x.values, x.units)

    run = ours if name == "fastpoi" else peer if name == "eager" else compiled(peer)
    assert_agree(x.both_passes(ours(), x.values), x.both_passes(run(), x.values), 2e-3)
    role = "ours" if run is ours else "peer"
    measure("relation_bias", "{} x {} x {}".format(*shape), name, role, lambda: x.both_passes(run(), x.values))


@pytest.mark.parametrize("name", ["fastpoi", "eager", "compiled"])
def test_the_formula_as_written(name, measure, device, compiled, tiny):
    x = Inputs(device, *((2, 1, 9, 8) if tiny else PAPER), 2)
    bounds = (0.1 * torch.randn(2, 2, x.grad.shape[-1], device=device)).requires_grad_()

    def ours():
        x.values = list(bounds.sum(-1)[:, None])
        return x.ours()

    peer = functools.partial(attention.as_written, *x.qkv, *x.prepared, bounds, x.units)
    run, leaves = {"fastpoi": ours, "eager": peer, "compiled": compiled(lambda: peer())}[name], [*x.qkv, bounds]
    assert_agree(x.both_passes(ours(), leaves), x.both_passes(run(), leaves), x.tolerance)
    role = "ours" if run is ours else "peer"
    measure(
        "STAN's layer and MSAN's equation 1, as written",
        "128 x 1 x 100 x 50",
        name,
        role,
        lambda: x.both_passes(run(), leaves),
    )


@pytest.mark.parametrize("name", ["fastpoi", "eager", "compiled"])
@pytest.mark.parametrize("shape", [PAPER, (8, 1, 1024, 64)])
def test_flashback(shape, name, measure, device, compiled, tiny):
    """Flashback's two decays are straight lines in the score, which curves hold exactly. Its daily factor is the log
    of a cosine, which 24 knots only approximate."""
    x, per_day, per_km = Inputs(device, *((2, 1, 9, 8) if tiny else shape), 2), 0.1, 0.1
    states, nothing = x.qkv[2], torch.zeros_like(x.grad)
    line = torch.tensor([[0.0, -1000.0]], device=device)
    hours = torch.arange(24.0, device=device)[None]
    daily = (torch.pi * hours / 24).cos().square().clamp(min=1e-3).log()
    terms = Curve(line, 1000 * 86_400 / per_day), Curve(line, 1000 / per_km), daily

    def ours():
        return relation_attention(nothing, nothing, states, x.trajectory, *terms, scale=0.0)

    def peer():
        return attention.flashback(states[:, 0].float(), *x.prepared, per_day, per_km)[:, None].to(states.dtype)

    run = {"fastpoi": ours, "eager": peer, "compiled": compiled(peer)}[name]
    assert_agree(x.both_passes(ours(), [states]), x.both_passes(run(), [states]), 3e-2)
    difference = ((ours() - peer()).float().norm() / peer().float().norm()).item()
    label, role = "{} x {} x {} x {}".format(*shape), "ours" if run is ours else "peer"
    measure("Flashback's average", label, name, role, lambda: x.both_passes(run(), [states]), difference=difference)


def test_matrix_product_rate(measure, device, tiny):
    n = 64 if tiny else 8192 if device == "cuda" else 2048
    a = torch.randn(n, n, device=device, dtype=torch.bfloat16 if device == "cuda" else torch.float32)
    measure("matrix product", f"{n} x {n} x {n}", "torch.mm", "limit", lambda: a @ a, flop=2 * n**3)
