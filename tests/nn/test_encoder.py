"""RelationBias, RelationAttention and IntervalEncoderLayer against torch's own layers."""

import pytest
import torch
from torch import nn

from fastpoi import Trajectory
from fastpoi.nn import IntervalEncoderLayer, RelationAttention, RelationBias
from tests.nn.batches import SIZE, draw_batch, results, shaken
from tests.ops.cpu_cases import assert_near
from tests.ops.oracle import draw_visits

HEADS = 3
both_modules = pytest.mark.parametrize(
    "make", [lambda: RelationAttention(SIZE, HEADS), lambda: IntervalEncoderLayer(SIZE, HEADS, 20, 0.0)]
)


def stock_mask(mask, causal, bias=0.0):
    """[B * H, n, n] for torch's layers. Every row sees itself, or they would give NaN at padding."""
    n = mask.shape[1]
    seen = mask[:, None, None].expand(-1, HEADS, n, n)
    seen = (seen.tril() if causal else seen) | torch.eye(n, dtype=torch.bool)
    return (torch.where(seen, 0, -torch.inf) + bias).flatten(0, 1)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("has_coords", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm_first": True, "layer_norm_eps": 0.1},
        {"activation": "gelu", "bias": False},
        {"activation": nn.PReLU(), "norm_first": True},
        {"dtype": torch.float64},
    ],
)
def test_a_copied_layer_has_the_stock_layers_outputs_and_gradients(options, has_coords, causal):
    stock = shaken(nn.TransformerEncoderLayer(SIZE, HEADS, 20, 0.3, batch_first=True, **options)).eval()
    layer = IntervalEncoderLayer.from_torch(stock, causal=causal)
    x, visits = draw_batch()
    x, mask = x.to(stock.linear1.weight.dtype), visits.mask
    out = layer(x, Trajectory(visits.times, visits.coords if has_coords else None, mask))
    wanted = stock(x, stock_mask(mask, causal).to(x.dtype))
    assert_near(results(layer, out[mask]), results(stock, wanted[mask]))
    assert not out[~mask].any()


@pytest.mark.parametrize("bias", [True, False])
def test_copied_attention_is_the_stock_modules_with_the_dense_bias_as_its_mask(bias):
    stock = shaken(nn.MultiheadAttention(SIZE, HEADS, bias=bias))
    relation = shaken(RelationBias(HEADS, daily=True))
    attention = RelationAttention.from_torch(stock, relation=relation)
    x, visits = draw_batch()
    trajectory, query, mask = visits.trajectory("cpu"), torch.randn_like(x), visits.mask
    q, kv = query.transpose(0, 1), x.transpose(0, 1)
    wanted, _ = stock(q, kv, kv, attn_mask=stock_mask(mask, True, relation(trajectory)))
    stock.relation = relation
    found = results(attention, attention(x, trajectory, query=query)[mask])
    assert_near(found, results(stock, wanted.transpose(0, 1)[mask]))


def test_a_copy_keeps_settings_and_frozen_weights_and_shares_no_memory():
    stock = nn.TransformerEncoderLayer(SIZE, HEADS, 20, 0.3)
    stock.self_attn.in_proj_weight.requires_grad_(False)
    layer = IntervalEncoderLayer.from_torch(stock)
    assert (layer.training, layer.self_attn.dropout, layer.dropout2.p) == (True, 0.3, 0.3)
    for name, parameter in stock.named_parameters():
        assert layer.get_parameter(name).requires_grad == parameter.requires_grad
        assert layer.get_parameter(name).data_ptr() != parameter.data_ptr()


def test_a_stock_checkpoint_lacks_only_the_curves():
    state = nn.TransformerEncoderLayer(SIZE, HEADS, 20).state_dict()
    missing, unexpected = IntervalEncoderLayer(SIZE, HEADS, 20).load_state_dict(state, strict=False)
    assert (missing, unexpected) == (["self_attn.relation.time", "self_attn.relation.distance"], [])


@pytest.mark.parametrize("options", [{"kdim": 5}, {"add_bias_kv": True}, {"add_zero_attn": True}])
def test_what_cannot_be_copied_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        RelationAttention.from_torch(nn.MultiheadAttention(SIZE, HEADS, **options))


@both_modules
def test_nan_at_padding_reaches_no_output_or_gradient(make):
    module, (x, visits) = shaken(make()), draw_batch()
    wanted = results(module, module(x, visits.trajectory("cpu")))
    x[~visits.mask] = visits.coords[~visits.mask] = torch.nan
    assert_near(results(module, module(x, visits.trajectory("cpu"))), wanted, 0)


@both_modules
def test_packed_input_gives_the_padded_results(make):
    module, x = shaken(make()), torch.randn(4, 7, SIZE)
    visits = draw_visits(torch.arange(7) < torch.tensor([[3], [0], [7], [1]]))
    wanted = results(module, module(x, visits.trajectory("cpu"))[visits.mask])
    assert_near(results(module, module(x[visits.mask], visits.trajectory("cpu", packed=True))), wanted)


@both_modules
def test_a_later_check_in_or_another_row_changes_no_output(make):
    module, (x, visits) = shaken(make()), draw_batch()
    before = module(x, visits.trajectory("cpu"))
    for tensor in (x, visits.times, visits.coords):
        tensor[2, 4:] += 1
        tensor[0] += 1
    after = module(x, visits.trajectory("cpu"))
    assert torch.equal(after[2, :4], before[2, :4])
    assert torch.equal(after[1], before[1])
    assert not torch.equal(after[2, 4], before[2, 4])


@both_modules
@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_an_empty_batch_passes_through(make, shape):
    module = make()
    found = results(module, module(torch.ones(*shape, SIZE), Trajectory(torch.zeros(shape, dtype=torch.int64))))
    assert found["out"].shape == (*shape, SIZE)
    assert not any(x.any() for x in found.values())


def test_a_few_new_queries_give_the_last_rows():
    attention, (x, visits) = shaken(RelationAttention(SIZE, HEADS)), draw_batch()
    trajectory = visits.trajectory("cpu")
    recent = Trajectory(visits.times[:, -2:], visits.coords[:, -2:], visits.mask[:, -2:])
    found = attention(x, trajectory, query=x[:, -2:], query_trajectory=recent)
    torch.testing.assert_close(found, attention(x, trajectory)[:, -2:])


@pytest.mark.parametrize("site", ["self_attn", "dropout", "dropout1", "dropout2"])
def test_each_dropout_acts_only_in_training(site):
    layer, (x, visits) = IntervalEncoderLayer(SIZE, HEADS, 20, 0.0), draw_batch()
    trajectory = visits.trajectory("cpu")
    plain = layer(x, trajectory)
    setattr(getattr(layer, site), "dropout" if site == "self_attn" else "p", 0.5)
    assert not torch.allclose(layer(x, trajectory), plain)
    assert torch.equal(layer.eval()(x, trajectory), plain)


@pytest.mark.parametrize("options", [{}, {"time_knots": 0, "daily": True}, {"time_knots": 0}])
def test_without_coordinates_the_distance_curve_gets_a_zero_gradient(options):
    relation, (x, visits) = shaken(RelationBias(HEADS, **options)), draw_batch()
    attention = RelationAttention(SIZE, HEADS, relation=relation)
    assert not results(attention, attention(x, Trajectory(visits.times)))["relation.distance"].any()


def test_gain_multiplies_adams_first_step():
    trajectory = draw_batch()[1].trajectory("cpu")
    plain, fast = RelationBias(daily=True), RelationBias(daily=True, gain=30.0)
    for relation in (plain, fast):
        relation(trajectory).sum().backward()
        torch.optim.Adam(relation.parameters(), 0.01).step()
    torch.testing.assert_close(fast(trajectory), 30 * plain(trajectory), rtol=1e-3, atol=0)
    assert fast(trajectory).min().item() == pytest.approx(-0.9, rel=1e-3)


def test_a_cumulative_curve_stays_flat_past_the_gaps_that_it_was_trained_on():
    relation = RelationBias(distance_knots=0, cumulative=True)
    relation(Trajectory(torch.tensor([[0, 2700]])))[0, 0, 1, 0].backward()
    torch.optim.SGD(relation.parameters(), 1.0).step()
    found = relation(Trajectory(torch.tensor([[0, 2700, 10**7]])))[0, 0, 0]
    assert found.tolist() == pytest.approx([-1, -3, -3])


def test_mistakes_are_named():
    x, visits = draw_batch()
    attention, trajectory = RelationAttention(SIZE, HEADS), visits.trajectory("cpu")
    for message, call in (
        ("batch first", lambda: attention(x.transpose(0, 1), trajectory)),
        ("pass Trajectory", lambda: attention(x, visits.times)),
        ("query is", lambda: attention(x, trajectory, query=x[:, :1])),
        ("batch_first", lambda: IntervalEncoderLayer(SIZE, HEADS, batch_first=False)),
        ("multiple of num_heads", lambda: RelationAttention(SIZE, 5)),
        ("activation", lambda: IntervalEncoderLayer(SIZE, HEADS, activation="swish")),
        ("K <= 16", lambda: RelationBias(time_knots=17)),
        ("gain", lambda: RelationBias(gain=0)),
        ("unit of distance", lambda: RelationBias(distance_unit_km=0)),
        ("2 rows for 3 heads", lambda: RelationAttention(SIZE, HEADS, relation=RelationBias(2))(x, trajectory)),
        ("nn.MultiheadAttention", lambda: RelationAttention.from_torch(attention)),
        ("nn.TransformerEncoderLayer", lambda: IntervalEncoderLayer.from_torch(attention)),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
