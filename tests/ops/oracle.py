"""The ops in float64 from raw times and degrees, by formulas of their own, and the cases that tests draw."""

import math
import sys
from dataclasses import dataclass, field, replace

import pytest
import torch

from fastpoi import _C, Curve, Trajectory, relation_attention, relation_bias
from fastpoi.ops.dropout import draw_keys, keep_mask

EARTH_RADIUS_KM = 6371.0088
TOKYO = (35.68, 139.76)


def only(*backends):
    """Narrow the `backend` fixture."""
    linux = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")
    chosen = [pytest.param(name, marks=[linux] if name == "triton" else []) for name in backends]
    return pytest.mark.parametrize("backend", chosen, indirect=True)


every_instruction_set = only(*(f"cpp-{name}" for name in _C.instruction_sets()))


@dataclass
class Visits:
    """Raw [B, n] check-ins. When packed, each row's real slots are a prefix, and only they are passed."""

    times: torch.Tensor
    coords: torch.Tensor
    mask: torch.Tensor

    def trajectory(self, device, packed=False):
        times, coords, mask = (x.to(device) for x in (self.times, self.coords, self.mask))
        if not packed:
            return Trajectory(times, coords, mask)
        offsets = torch.cat([mask.new_zeros(1, dtype=torch.int64), mask.sum(1).cumsum(0)])
        return Trajectory.packed(times[mask], coords[mask], offsets, mask.shape[1])


def draw_visits(mask, spread_degrees=0.1, ordered=True):
    """Gaps from seconds to weeks and hops from metres to `spread_degrees`, so that every segment of a curve is used."""
    gaps = (14 * torch.rand(mask.shape, dtype=torch.float64)).exp().long()
    times = 1_700_000_000 + (gaps.cumsum(1) if ordered else gaps)
    reach = spread_degrees * (-7 * torch.rand(*mask.shape, 1, dtype=torch.float64)).exp()
    coords = torch.tensor(TOKYO, dtype=torch.float64) + reach * torch.randn(*mask.shape, 2, dtype=torch.float64)
    return Visits(times, torch.stack([coords[..., 0].clamp(-90, 90), coords[..., 1] % 360], -1), mask)


def make_mask(n, *rows):
    """A row for each of `rows`: a range of real slots, or "holes"."""
    mask = torch.zeros(len(rows), n, dtype=torch.bool)
    for line, real in zip(mask, rows, strict=True):
        line[torch.arange(n) * 7 % 11 > 3 if real == "holes" else list(real)] = True
    return mask


def haversine_km(a, b):
    """Between [..., 2] degrees that broadcast."""
    a, b = torch.deg2rad(a), torch.deg2rad(b)
    half = ((a - b) / 2).sin().square()
    return (
        2
        * EARTH_RADIUS_KM
        * (half[..., 0] + a[..., 0].cos() * b[..., 0].cos() * half[..., 1]).sqrt().clamp(max=1).asin()
    )


def _piecewise(values, knots, x):
    """[H, K] values at `knots`, read at [B, n_q, n] x: [B, H, n_q, n]."""
    x = x.clamp(max=knots[-1])
    left = (torch.bucketize(x, knots, right=True) - 1).clamp(max=len(knots) - 2)
    weight = (x - knots[left]) / (knots[left + 1] - knots[left])
    return (values[:, left] * (1 - weight) + values[:, left + 1] * weight).transpose(0, 1)


def _doubling(values, unit, x):
    return _piecewise(values, unit * (2 ** torch.arange(values.shape[1], dtype=torch.float64) - 1), x)


@dataclass
class Case:
    """One call of an op. `leaves` holds whichever of q, k, v, time, distance and daily it has, padded, on the CPU."""

    keys: Visits
    queries: Visits | None
    leaves: dict
    grad: torch.Tensor
    time_unit: float
    distance_unit: float
    packed: bool = False
    options: dict = field(default_factory=dict)

    @property
    def rows(self):
        return self.queries or self.keys

    @property
    def is_attention(self):
        return "q" in self.leaves

    def changed(self, **leaves):
        return replace(self, leaves=self.leaves | leaves)

    def relation(self, leaves, device):
        """The keyword arguments that the two ops share."""
        return {
            "trajectory": self.keys.trajectory(device, self.packed),
            "query_trajectory": self.queries and self.queries.trajectory(device, self.packed),
            "time": Curve(leaves["time"], self.time_unit) if "time" in leaves else None,
            "distance": Curve(leaves["distance"], self.distance_unit) if "distance" in leaves else None,
            "daily": leaves.get("daily"),
        }


def draw_case(
    mask,
    query_mask=None,
    *,
    heads=1,
    size=16,
    knots=(16, 16, 24),
    units=(60.0, 0.05),
    dtype=torch.float32,
    spread_degrees=0.1,
    ordered=True,
    packed=False,
    **options,
):
    """A case of attention, or of the bias if `size` is None. `knots` is for time, distance and daily; 0 omits one."""
    keys = draw_visits(mask, spread_degrees, ordered)
    queries = None if query_mask is None else draw_visits(query_mask, spread_degrees, ordered)
    (batch, n), rows = mask.shape, (queries or keys).mask.shape[1]
    curve_dtype = dtype if size is None else torch.promote_types(dtype, torch.float32)
    names = ("time", "distance", "daily")
    leaves = {name: torch.randn(heads, k).to(curve_dtype) for name, k in zip(names, knots, strict=True) if k}
    if size is not None:
        lengths = {"q": rows, "k": n, "v": n}
        leaves |= {name: torch.randn(batch, heads, length, size).to(dtype) for name, length in lengths.items()}
    grad = torch.randn(batch, heads, rows, n if size is None else size).to(dtype)
    return Case(keys, queries, leaves, grad, *units, packed, options)


def _exact_bias(case, leaves):
    rows, keys = case.rows, case.keys
    real = rows.mask[:, :, None] & keys.mask[:, None]
    gap = (rows.times[:, :, None] - keys.times[:, None]).where(real, 0).double()
    bias = torch.zeros_like(gap)[:, None]
    if "time" in leaves:
        bias = bias + _doubling(leaves["time"], case.time_unit, gap.abs())
    if "distance" in leaves:
        km = haversine_km(rows.coords[:, :, None], keys.coords[:, None]).where(real, 0)
        bias = bias + _doubling(leaves["distance"], case.distance_unit, km)
    if "daily" in leaves:
        closed = torch.cat([leaves["daily"], leaves["daily"][:, :1]], 1)
        bias = bias + _piecewise(closed, 3600 * torch.arange(25, dtype=torch.float64), gap % 86_400)
    return bias * real[:, None], real[:, None]


def _exact_attention(case, leaves, keep):
    q, k, v = (leaves[name] for name in "qkv")
    bias, seen = _exact_bias(case, leaves)
    if case.options.get("causal", True):
        lead = case.keys.mask.sum(1) - case.rows.mask.sum(1) if case.packed else torch.tensor([k.shape[2] - q.shape[2]])
        seen = seen & (torch.arange(k.shape[2]) <= torch.arange(q.shape[2])[:, None] + lead[:, None, None, None])
    scores = q @ k.mT * case.options.get("scale", 1 / math.sqrt(q.shape[3])) + bias
    weights = scores.masked_fill(~seen, -1e300).softmax(-1) * seen
    if keep is not None:
        weights = weights * keep / (1 - case.options["dropout_p"])
    return weights @ v


def _results(out, leaves, grad):
    grads = torch.autograd.grad(out, list(leaves.values()), grad)
    return {"out": out.detach().cpu()} | {name: x.cpu() for name, x in zip(leaves, grads, strict=True)}


def exact(case, keep=None):
    """The output, as "out", and each leaf's gradient. `keep` is dropout's mask."""
    leaves = {name: x.detach().double().requires_grad_() for name, x in case.leaves.items()}
    out = _exact_attention(case, leaves, keep) if case.is_attention else _exact_bias(case, leaves)[0]
    return _results(out, leaves, case.grad.double())


def _move(x, device):
    """`x` on `device` with its strides and offset, which `to` would tidy."""
    whole = x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)
    return whole.to(device).as_strided(x.shape, x.stride(), x.storage_offset())


def device_of(backend):
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


def _dropout_mask(case, device):
    """The mask that `compute` draws. It alone is taken from the package; its statistics have their own tests."""
    if not (probability := case.options.get("dropout_p")):
        return None
    torch.manual_seed(0)
    (batch, heads, rows, _), columns = case.grad.shape, case.keys.mask.shape[1]
    *slots, streams = (
        draw_keys(probability, rows + columns + batch * heads, device).cpu().split([rows, columns, batch * heads])
    )
    return keep_mask(streams.view(batch, heads), *slots, probability)


def compute(case, backend, device=None, seed=0):
    """The same as `exact`, from the package."""
    device = device or device_of(backend)
    leaves = {name: _move(x.detach(), device).requires_grad_() for name, x in case.leaves.items()}
    arguments = case.relation(leaves, device) | case.options | {"backend": backend}
    torch.manual_seed(seed)
    if not case.is_attention:
        out = relation_bias(**arguments)
    elif case.packed:
        masks = {"q": case.rows.mask, "k": case.keys.mask, "v": case.keys.mask}
        flat = relation_attention(*(leaves[name].transpose(1, 2)[mask] for name, mask in masks.items()), **arguments)
        out = (
            torch.zeros_like(leaves["q"]).transpose(1, 2).index_put((case.rows.mask.to(device),), flat).transpose(1, 2)
        )
    else:
        out = relation_attention(*(leaves[name] for name in "qkv"), **arguments)
    return _results(out, leaves, _move(case.grad, device))


def _largest(x):
    return x.abs().max().item() if x.numel() else 0.0


def assert_matches(case, backend):
    """Each result is as near float64 as twice the reference's error in the same dtype, plus a few roundings."""
    device, dtype = device_of(backend), case.grad.dtype
    wanted, plain = exact(case, _dropout_mask(case, device)), compute(case, "reference", device)
    found = plain if backend == "reference" else compute(case, backend)
    rounding = max(1e-5, 2 * torch.finfo(dtype).eps)
    # Places are stored to half a metre, which a steep curve magnifies.
    misplacement = 0.002 / case.distance_unit if "distance" in wanted else 0
    assert found["out"].dtype == dtype
    for name, truth in wanted.items():
        assert found[name].shape == truth.shape, name
        unit = max(_largest(truth), 1.0)
        error, plain_error = (_largest(x[name].double() - truth) for x in (found, plain))
        assert plain_error <= unit * (4 * rounding + misplacement), name
        # A fused backward pass reads grad.out from the rounded output, and a curve's gradient sums that over all rows.
        summed = case.is_attention and name in ("time", "distance", "daily")
        inherited = 2 * torch.finfo(dtype).eps * (case.grad * wanted["out"]).norm().item() if summed else 0
        assert error <= 2 * plain_error + unit * rounding + inherited, name
        if dtype == torch.float32:
            # Both read the same rounded places, so they agree far more closely with each other than with float64.
            assert _largest(found[name] - plain[name]) <= unit * 4 * rounding, name
    return found


def assert_identical(found, wanted):
    for name, value in wanted.items():
        assert torch.equal(found[name], value), name
