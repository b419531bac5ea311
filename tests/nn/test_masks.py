"""The attention layers' masks and weights, against torch's."""

import pytest
import torch
from torch import nn

from fastpoi import Trajectory
from fastpoi.nn import IntervalEncoderLayer, IntervalTables, RelationAttention
from tests.nn.batches import SIZE, draw_batch, shaken

MASKS = {
    "one": lambda: torch.randn(7, 7),
    "a head": lambda: torch.randn(6, 7, 7),
    "bool": lambda: torch.rand(7, 7) + torch.eye(7) < 0.4,
}


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("averaged", [False, True])
def test_outputs_and_weights_are_those_of_multihead_attention(kind, averaged):
    stock, (x, visits), mask = shaken(nn.MultiheadAttention(SIZE, 2, batch_first=True)), draw_batch(), MASKS[kind]()
    options = {"attn_mask": mask, "need_weights": True, "average_attn_weights": averaged}
    found = RelationAttention.from_torch(stock, causal=False)(x, Trajectory(visits.times), **options)
    torch.testing.assert_close(found, stock(x, x, x, **options), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_layer_takes_a_graph_bias_for_each_sequence_and_gives_its_weights(hooked):
    stock, (x, visits) = shaken(nn.TransformerEncoderLayer(SIZE, 2, 20, 0.0, batch_first=True)), draw_batch()
    layer, bias = IntervalEncoderLayer.from_torch(stock, causal=False), torch.randn(3, 7, 7, requires_grad=True)
    if hooked:
        layer.self_attn.register_forward_hook(lambda *_: None)
    found, each = layer(x, Trajectory(visits.times), attn_mask=bias, need_weights=True), bias.repeat_interleave(2, 0)
    wanted = stock(x, each), stock.self_attn(x, x, x, attn_mask=each)[1]
    for own in zip(found, wanted, strict=True):
        grads = [torch.autograd.grad(y.sin().sum(), bias, retain_graph=True)[0] for y in own]
        torch.testing.assert_close((own[0], grads[0]), (own[1], grads[1]), atol=1e-5, rtol=1e-4)


def test_the_tables_unit_is_the_smallest_gap_so_far():
    times = torch.tensor([[0, 0, 50, 80, 200, 201], [7, 10, 100, 101, 160, 500]])
    real = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 1, 1, 0, 1, 1]]).bool()
    wanted = torch.tensor([1, 1, 50, 30, 30, 1, 1, 90, 60, 60])
    packed = Trajectory.packed(times[real], None, torch.tensor([0, 6, 6, 10]), 6)
    assert torch.equal(IntervalTables(4)(Trajectory(times, None, real)).gaps.unit_seconds[real], wanted)
    assert torch.equal(IntervalTables(4)(packed).gaps.unit_seconds, wanted)
