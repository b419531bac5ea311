"""What the Triton back end promises beyond the ops' results: the work it skips and the memory it keeps to."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton is for Linux only")

from bench.gpu_compile import Call, record
from fastpoi import Curve, Trajectory, relation_attention, relation_bias
from fastpoi.kernels import attention, launch
from fastpoi.ops.attention import Attention
from fastpoi.ops.relation import make_relation
from tests.ops.oracle import assert_matches, compute, device_of, draw_case, make_mask, only

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="watches the interpreter")


def test_cpu_tensors_are_refused_outside_the_interpreter(monkeypatch):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    trajectory, x = Trajectory(torch.arange(3)[None]), torch.zeros(1, 1, 3, 2)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        relation_attention(x, x, x, trajectory, backend="triton")
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        relation_bias(trajectory, daily=torch.zeros(1, 24), backend="triton")


@interpreted
@only("triton")
@pytest.mark.parametrize(
    ("real", "inner", "edge"),
    [
        # Blocks of 64 by tiles of 64 forward and 32 in both backward kernels: 5 tiles for each pair of blocks.
        (range(256), 5 * 6, 5 * 4),
        (range(100, 228), 5 * 1, 5 * 2),
        ([], 0, 0),
    ],
    ids=["full", "padded", "empty"],
)
def test_only_the_diagonal_is_masked_and_nothing_past_it_or_in_padding_is_visited(
    backend, monkeypatch, real, inner, edge
):
    visit, edges = attention.visit, []

    def note(side, schedule, tile, is_edge, plan):
        edges.append(bool(is_edge))
        return visit(side, schedule, tile, is_edge, plan)

    monkeypatch.setattr(attention, "visit", note)
    compute(draw_case(make_mask(256, real), knots=(0, 0, 0), dtype=torch.float16), backend)
    assert (edges.count(False), edges.count(True)) == (inner, edge)


@only("triton")
@pytest.mark.parametrize(("size", "knots"), [(64, (2, 2, 0)), (50, (16, 16, 24)), (128, (2, 0, 0)), (256, (2, 0, 0))])
def test_half_precision_tilings_handle_queries_and_padding(backend, size, knots):
    masks = make_mask(200, range(3, 200)), make_mask(150, range(145))
    assert_matches(
        draw_case(*masks, size=size, knots=knots, dtype=torch.float16, dropout_p=0.1 * (size == 50)), backend
    )


@only("triton")
@pytest.mark.parametrize("span", [[-5, 8, 0, 8, 8], [6, 99, -3, 99, 99], [99, 4, 0, 4, 4], [2, -4, 9, 3, 1]])
def test_spans_from_unchecked_offsets_stay_inside_the_buffers(backend, span):
    """On CUDA, a kernel can start before the check of a user's offsets has failed."""
    with torch.device(device_of(backend)):
        trajectory = Trajectory.packed(torch.arange(8), None, torch.tensor([0, 8]), 8)
        trajectory.spans = torch.tensor([span])
        relation = make_relation(trajectory, None, Curve(torch.ones(1, 4), 1.0), None, None, 1, torch.float32)
        inputs, outputs, sums = (torch.full((1, 1, 208, *tail), torch.nan) for tail in ([2], [2], []))
    x = inputs[:, :, 100:108].fill_(1)
    call = Attention(x, x, x, relation, *[None] * 5, True, 1.0, 0.0, backend)
    attention.attention_forward(call, outputs[:, :, 100:108].zero_(), sums[..., 100:108])
    assert outputs[:, :, 100:108].isfinite().all()
    assert all(buffer[:, :, :100].isnan().all() and buffer[:, :, 108:].isnan().all() for buffer in (outputs, sums))


@pytest.mark.parametrize(("tf32", "precision"), [(False, "tf32x3"), (True, "tf32")])
def test_float32_products_follow_torchs_precision_setting(tf32, precision):
    assert {recorded.arguments[-1].precision for recorded in record(Call("float32", tf32=tf32))} == {precision}


@pytest.mark.parametrize("size", [50, 64])
def test_slices_of_a_fused_projection_are_not_copied(size):
    for recorded in record(Call(size=size), heads=1, n=7):
        assert len({x.untyped_storage().data_ptr() for x in recorded.arguments[:3]}) == 1


@only("triton")
def test_packed_sequences_of_uneven_lengths_share_their_blocks(backend, monkeypatch):
    run, counts = launch.run, []
    monkeypatch.setattr(
        launch, "run", lambda kernel, programs, *rest: run(kernel, counts.append(programs) or programs, *rest)
    )
    mask = make_mask(200, range(3), [], range(200), range(64), [], range(1), range(65))
    assert_matches(draw_case(mask, packed=True, knots=(2, 0, 0), dropout_p=0.1), backend)
    assert counts == [333 // 64 + 7] * 3
