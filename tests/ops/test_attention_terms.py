"""The additive mask, TiSASRec's tables and the weights, against float64 that holds a vector for every pair."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastpoi import Curve, GapTables, attention_weights, relation_attention
from fastpoi.ops.dropout import draw_keys, keep_mask
from tests.ops.cpu_cases import assert_near, evaluate, every_backend, every_cpu, opcheck, quick, running_on
from tests.ops.oracle import _doubling, draw_visits, make_mask, only

PADDED = make_mask(70, range(70), range(9, 70), "holes", ())
PACKED = make_mask(70, range(70), (), range(17), range(1))


def check(real, *, masked=None, rows=0, heads=2, size=5, packed=False, causal=True, dropout_p=0.0):
    """`masked` is the mask's leading dimensions, and `rows` those of the tables."""
    (batch, n), visits = real.shape, draw_visits(real)
    trajectory, units = visits.trajectory(real.device, packed), (12 * torch.rand(real.shape)).exp().long()
    leaves = {name: torch.randn(batch, heads, n, size) for name in "qkv"} | {"time": torch.randn(heads, 16)}
    if masked is not None:
        leaves["mask"] = torch.randn(*masked, n, n).masked_fill(torch.rand(*masked, n, n) < 0.2, -torch.inf)
        leaves["mask"][..., n // 2, :] = -torch.inf
    leaves |= {name: torch.randn(rows, heads * size) for name in ("keys", "values") if rows}
    torch.manual_seed(1)
    keys = draw_keys(dropout_p, 2 * n + batch * heads, real.device)
    keep = 1 if keys is None else keep_mask(keys[2 * n :].view(batch, heads), keys[:n], keys[n : 2 * n], dropout_p)
    gap, weights = (visits.times[:, :, None] - visits.times[:, None]).abs(), []

    def exact(q, k, v, time, mask=0.0, keys=None, values=None):
        k, v = k[:, :, None], v[:, :, None]
        if rows:
            row = (gap // units[..., None]).clamp(max=rows - 1)
            k, v = (
                x + table[row].unflatten(-1, (heads, size)).permute(0, 3, 1, 2, 4)
                for x, table in ((k, keys), (v, values))
            )
        scores = (q[:, :, :, None] * k).sum(-1) * size**-0.5 + _doubling(time, 60.0, gap.double()) + mask
        seen = (real[:, :, None] & real[:, None])[:, None] & (scores > -torch.inf)
        seen = seen.tril() if causal else seen
        weights.append(scores.where(seen, -1e300).softmax(-1) * seen)
        return ((weights[0] * keep / (1 - dropout_p))[..., None] * v).sum(3)

    def ours(q, k, v, time, mask=None, keys=None, values=None):
        torch.manual_seed(1)
        tables = GapTables(keys, values, units[real] if packed else units) if rows else None
        if mask is not None and mask.shape[:2] == (batch, heads):  # what is not seen may hold anything
            seen = (real[:, :, None] & real[:, None])[:, None]
            mask = mask.where(seen.tril() if causal else seen, torch.nan)
        own = [x.transpose(1, 2)[real] if packed else x for x in (q, k, v)]
        options = {"causal": causal, "attn_mask": mask, "tables": tables}
        out = relation_attention(*own, trajectory, Curve(time, 60.0), dropout_p=dropout_p, **options)
        weights.append(attention_weights(*own[:2], trajectory, Curve(time, 60.0), **options))
        return torch.zeros_like(q).transpose(1, 2).index_put((real,), out).transpose(1, 2) if packed else out

    grad = torch.randn(batch, heads, n, size)
    wanted = evaluate(exact, leaves, grad, torch.float64) | {"weights": weights[0]}
    assert_near(evaluate(ours, leaves, grad, torch.float32) | {"weights": weights[1]}, wanted, 2e-5)


layouts = pytest.mark.parametrize(
    ("packed", "options"), [(False, {}), (False, {"causal": False, "dropout_p": 0.3}), (True, {"dropout_p": 0.3})]
)


@every_cpu
@layouts
def test_the_kernel_matches_float64(cpu, packed, options):
    with running_on(*cpu):
        check(PACKED if packed else PADDED, masked=(4, 2), rows=9, packed=packed, **options)


@only("reference", "triton")
@layouts
def test_the_other_back_ends_match_float64(preferred, packed, options):
    real = (PACKED if packed else PADDED).to(torch.get_default_device())
    check(real, masked=(4, 2), rows=9 * (preferred == "reference"), packed=packed, **options)


@every_backend
@pytest.mark.parametrize("masked", [(), (2, 1), (1, 2)])
def test_a_mask_broadcasts(preferred, masked):
    check(make_mask(6, range(6), range(1, 5)), masked=masked)


@quick
@given(st.integers(1, 130), st.integers(1, 3), st.integers(1, 40), st.integers(2, 300), st.booleans())
def test_tables_of_any_size_match_float64(n, heads, size, rows, causal):
    torch.manual_seed(0)
    check(make_mask(n, range(n), "holes"), rows=rows, heads=heads, size=size, causal=causal)


def test_a_long_sequence_that_threads_share_matches_float64():
    with running_on(threads=2):
        check(make_mask(520, range(520)), masked=(), heads=1, size=2)
        check(make_mask(520, range(520)), rows=5, heads=1, size=2)


def test_a_gap_of_years_finds_its_row_to_the_second(preferred):
    visits, unit = draw_visits(make_mask(2, range(2), range(2))), 100_000_001
    visits.times[:, 1] = visits.times[:, 0] + torch.tensor([2 * unit - 1, 2 * unit])
    zeros, values = torch.zeros(2, 1, 2, 1), 2 * torch.arange(4.0)[:, None]
    tables = GapTables(0 * values, values, torch.tensor(unit))
    out = relation_attention(zeros, zeros, zeros, visits.trajectory(zeros.device), tables=tables)
    assert out[:, 0, 1, 0].tolist() == pytest.approx([1, 2])


def test_mistakes_are_named():
    x, trajectory, table = (
        torch.ones(2, 1, 3, 4),
        draw_visits(make_mask(3, range(3), range(3))).trajectory("cpu"),
        torch.ones(5, 4),
    )
    for message, options in (
        ("must broadcast", {"attn_mask": torch.ones(3, 2)}),
        ("floating-point", {"attn_mask": torch.ones(3, 3).bool()}),
        ("a table is", {"tables": GapTables(table, table[:4], torch.tensor(1))}),
        ("below 1", {"tables": GapTables(table, table, torch.tensor(0))}),
        ("int64", {"tables": GapTables(table, table, torch.tensor(1.0))}),
        ("cannot take tables", {"tables": GapTables(table, table, torch.tensor(1)), "backend": "triton"}),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            relation_attention(x, x, x, trajectory, **options)


def test_the_op_passes_opcheck():
    opcheck(
        lambda: check(make_mask(5, range(5)), masked=(), rows=3),
        ["attention"],
        ["attention_backward", "positive_units"],
    )
