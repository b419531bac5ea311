import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastpoi.ops.rows import row_adam, row_scores, row_sums
from tests.ops.cpu_cases import (
    assert_near,
    both_kernels,
    evaluate,
    every_cpu,
    inset,
    opcheck,
    quick,
    running_on,
    spread,
)
from tests.ops.oracle import only


def check(pois, size, shape, layout=lambda x: x, dtype=torch.float32):
    """Both ops against indexing in float64."""
    torch.manual_seed(0)
    ids = layout(torch.randint(pois, shape))
    table, query, grad = (layout(torch.randn(s)) for s in ((pois, size), (*shape[:-1], size), shape))
    results = []
    for op, formula, leaves, upstream in (
        (lambda table: row_sums(table, ids), lambda table: table[ids].sum(-2), {"table": table}, query),
        (
            lambda query, table: row_scores(query, table, ids),
            lambda query, table: torch.einsum("...d,...kd->...k", query, table[ids]),
            {"query": query, "table": table},
            grad,
        ),
    ):
        results.append(evaluate(op, leaves, upstream, dtype))
        assert_near(results[-1], evaluate(formula, leaves, upstream, torch.float64))
    return results


cases = pytest.mark.parametrize(
    ("pois", "size", "shape"),
    [(1, 1, (1,)), (3, 50, (7, 301, 5)), (5000, 17, (900, 11)), (40, 257, (9, 1)), (9, 64, (2, 300))],
)


@every_cpu
@cases
def test_sums_and_scores_match_float64(cpu, pois, size, shape):
    with running_on(*cpu):
        check(pois, size, shape)


@only("reference", "triton")
@cases
def test_the_other_back_ends_match_float64(preferred, pois, size, shape):
    check(pois, size, shape)


@quick
@given(st.integers(1, 50), st.integers(1, 140), st.integers(1, 40), st.integers(1, 20))
def test_any_size_matches_float64(pois, size, rows, k):
    check(pois, size, (rows, k))


@pytest.mark.parametrize(("size", "shape"), [(5, (0, 3)), (5, (4, 0)), (5, (2, 0, 3))])
def test_no_ids_give_zero_gradients(size, shape):
    check(6, size, shape)


@both_kernels
@pytest.mark.parametrize("layout", [spread, inset, lambda x: x.mT.contiguous().mT, lambda x: x[:1].expand_as(x)])
def test_strides_change_nothing(preferred, layout):
    check(20, 13, (30, 4), layout)


def test_float64_matches():
    check(20, 13, (30, 4), dtype=torch.float64)


def test_repeated_ids_add_up_the_same_way_each_time():
    with running_on(threads=2):
        for first, second in zip(check(50, 20, (3000, 8)), check(50, 20, (3000, 8)), strict=True):
            assert_near(first, second, 0)


@pytest.mark.parametrize("bad", [-1, 6, 2**32 + 1])
def test_an_id_outside_the_table_is_named(bad):
    table, ids = torch.ones(6, 3), torch.tensor([[0, bad]])
    for call in (
        lambda: row_sums(table, ids),
        lambda: row_scores(torch.ones(1, 3), table, ids),
        lambda: row_adam(table, torch.zeros(6, 2, 3), ids[0], torch.ones(2, 3), 1, 0.1, 0.0),
    ):
        with pytest.raises(ValueError, match=f"id {bad}"):
            call()
    assert (table == 1).all()


def test_wrong_shapes_and_dtypes_are_named():
    table, ids = torch.ones(6, 3), torch.zeros(4, 2, dtype=torch.int64)
    for name, call in (
        ("table", lambda: row_sums(table[0], ids)),
        ("table", lambda: row_sums(table.long(), ids)),
        ("ids", lambda: row_sums(table, ids.int())),
        ("ids", lambda: row_sums(table, ids.to("meta"))),
        ("query", lambda: row_scores(torch.ones(4, 2), table, ids)),
        ("query", lambda: row_scores(torch.ones(3, 3), table, ids)),
        ("moments", lambda: row_adam(table, torch.zeros(5, 2, 3), ids[0], torch.ones(2, 3), 1, 0.1, 0.0)),
        ("grad", lambda: row_adam(table, torch.zeros(6, 2, 3), ids[0], torch.ones(3, 3), 1, 0.1, 0.0)),
    ):
        with pytest.raises(ValueError, match=name):
            call()


def check_adam(size, layout=torch.clone, count=700):
    torch.manual_seed(0)
    start, rows = torch.randn(1000, size), torch.randperm(1000)[:count]
    table, moments = layout(start), torch.zeros(1000, 2, size)
    chosen = start[rows].double().requires_grad_()
    optimizer = torch.optim.AdamW([chosen], lr=0.05, weight_decay=0.3)
    for step in (1, 2, 3):
        grad = inset(torch.randn(count, size))
        row_adam(table, moments, rows, grad, step, 0.05, 0.3)
        chosen.grad = grad.double()
        optimizer.step()
    state = optimizer.state[chosen]
    wanted = {"table": chosen.detach(), "moments": torch.stack([state["exp_avg"], state["exp_avg_sq"]], 1)}
    assert_near({"table": table[rows], "moments": moments[rows]}, wanted)
    resting = ~torch.isin(torch.arange(1000), rows)
    assert torch.equal(table[resting], start[resting])
    assert not moments[resting].any()


@every_cpu
@pytest.mark.parametrize("size", [1, 16, 50])
def test_row_adam_is_adamw_on_its_rows_and_leaves_the_rest(cpu, size):
    with running_on(*cpu):
        check_adam(size)


@pytest.mark.parametrize("layout", [spread, inset])
def test_row_adam_updates_a_strided_table_in_place(layout):
    check_adam(7, layout)


def test_row_adam_takes_no_rows():
    check_adam(7, count=0)


def test_a_zero_row_may_repeat_as_padding():
    table, moments = torch.zeros(2, 5), torch.zeros(2, 2, 5)
    row_adam(table, moments, torch.zeros(9, dtype=torch.int64), torch.zeros(9, 5), 1, 0.1, 0.1)
    assert not table.any()


@both_kernels
def test_the_ops_pass_opcheck(preferred):
    opcheck(lambda: check(6, 5, (4, 3)), ["row_sums", "row_scores"], ["row_sums_backward", "row_scores_backward"])


@only("triton")
@pytest.mark.parametrize("size", [1, 50, 130])
def test_tritons_row_adam_is_adamw_too(preferred, size):
    check_adam(size, count=70)
