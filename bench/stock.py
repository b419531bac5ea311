"""Each public op and module beside what a user would write with stock PyTorch, at any size.

A work takes its sizes as keywords, whose defaults are the usual ones, and returns our call and the stock one. Stock
attention has no bias to compute. Our layers' calls include making the Trajectory.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import fastpoi
from bench.agreement import assert_agree
from bench.peers import curves
from bench.peers.models import encode_tiles, take
from bench.peers.sampler import DenseSampler, by_popularity
from fastpoi import Curve, Trajectory
from fastpoi.nn import functional as fused
from fastpoi.nn.geography import quadkeys

Calls = tuple[Callable[[], Any], Callable[[], Any]]


def places(*shape: int) -> Tensor:
    return torch.tensor([40.7, -74.0], dtype=torch.float64) + 0.03 * torch.randn(*shape, 2)


def checkins(batch: int, n: int) -> tuple[Tensor, Tensor]:
    return 1_400_000_000 + torch.empty(batch, n).exponential_(1 / 60_000).long().cumsum(1), places(batch, n)


def leaf(*shape: int) -> Tensor:
    return (0.3 * torch.randn(shape)).requires_grad_()


def passes(train: bool, forward: Callable[[], Tensor], *owners: Tensor | nn.Module) -> Callable[[], Any]:
    """`forward` under no_grad, or with the gradients of `owners`."""
    leaves: list[Tensor] = []
    for owner in owners:
        leaves += owner.train(train).parameters() if isinstance(owner, nn.Module) else [owner]
    if not train:
        return torch.no_grad()(forward)
    grad = torch.randn_like(forward())
    return lambda: torch.autograd.grad(forward(), leaves, grad)


def agreeing(train: bool, ours: Callable[[], Tensor], stock: Callable[[], Tensor], *owners: Any) -> Calls:
    calls = passes(train, ours, *owners), passes(train, stock, *owners)
    assert_agree([ours()], [stock()], 1e-3)
    return calls


def attention(train: bool, batch: int = 64, n: int = 100, heads: int = 2, size: int = 32) -> Calls:
    qkv, values = [leaf(batch, heads, n, size) for _ in range(3)], [leaf(heads, 16) for _ in range(2)]
    pairs = Trajectory(*checkins(batch, n)), *map(Curve, values, (900.0, 0.05))
    return (
        passes(train, lambda: fastpoi.relation_attention(*qkv, *pairs), *qkv, *values),
        passes(train, lambda: functional.scaled_dot_product_attention(*qkv, is_causal=True), *qkv),
    )


def bias(train: bool, batch: int = 64, n: int = 100, heads: int = 2) -> Calls:
    module, rows = fastpoi.nn.RelationBias(heads), checkins(batch, n)
    trajectory, prepared, values = Trajectory(*rows), curves.prepare(*rows), list(module.parameters())
    for own in values:
        own.detach().normal_()
    stock = lambda: curves.bias(curves.by_gather, *prepared, *values, (900.0, 0.05))  # noqa: E731
    return agreeing(train, lambda: module(trajectory), stock, module)


def multi_head(train: bool, batch: int = 64, n: int = 100, heads: int = 2, size: int = 32) -> Calls:
    stock, x, rows = (
        nn.MultiheadAttention(heads * size, heads, batch_first=True),
        leaf(batch, n, heads * size),
        checkins(batch, n),
    )
    ours, later = fastpoi.nn.RelationAttention.from_torch(stock), nn.Transformer.generate_square_subsequent_mask(n)
    return (
        passes(train, lambda: ours(x, Trajectory(*rows)), x, ours),
        passes(train, lambda: stock(x, x, x, need_weights=False, attn_mask=later, is_causal=True)[0], x, stock),
    )


def layer(train: bool, batch: int = 64, n: int = 100, heads: int = 2, size: int = 32, widening: int = 2) -> Calls:
    stock = nn.TransformerEncoderLayer(heads * size, heads, widening * heads * size, 0.0, batch_first=True)
    ours, later = fastpoi.nn.IntervalEncoderLayer.from_torch(stock), nn.Transformer.generate_square_subsequent_mask(n)
    x, rows = leaf(batch, n, heads * size), checkins(batch, n)
    forwards = (lambda: ours(x, Trajectory(*rows))), (lambda: stock(x, later, is_causal=True))
    assert_agree(*([forward()] for forward in forwards), 1e-3)
    return passes(train, forwards[0], x, ours), passes(train, forwards[1], x, stock)


def interval_tables(train: bool, batch: int = 64, n: int = 100, size: int = 64) -> Calls:
    tables, (times, _), qkv = (
        fastpoi.nn.IntervalTables(size),
        checkins(batch, n),
        [leaf(batch, 1, n, size) for _ in range(3)],
    )
    trajectory, later = Trajectory(times), nn.Transformer.generate_square_subsequent_mask(n)

    def stock() -> Tensor:
        (q, k, v), row = qkv, ((times[:, None, :, None] - times[:, None, None]).abs() // 600).clamp(max=256)
        weights = ((q @ k.mT + (q @ tables.keys.T).gather(3, row)) * size**-0.5 + later).softmax(-1)
        return weights @ v + weights.new_zeros(batch, 1, n, 257).scatter_add(3, row, weights) @ tables.values

    ours = lambda: fastpoi.relation_attention(*qkv, trajectory, tables=tables(trajectory, 600).gaps)  # noqa: E731
    return agreeing(train, ours, stock, *qkv, tables)


def matching(train: bool, batch: int = 32, n: int = 100, size: int = 64, negatives: int = 10) -> Calls:
    coords, rows, ids = places(5000), checkins(batch, n), torch.randint(5000, (batch, n, negatives))
    module, hidden, table = fastpoi.nn.CandidateMatching(coords, n), leaf(batch, n, size), leaf(5000, size)
    trajectory, (seconds, own), points = Trajectory(*rows), curves.prepare(*rows), curves.prepare(ids, coords)[1]
    module.slopes.detach().normal_()

    def stock() -> Tensor:
        (a, b, c), values, seen = module.slopes, hidden * module.slot_weights[:, None], torch.ones(n, n).tril()
        km, gap = curves.km(points[:, ids, None], own[:, :, None, None]), seconds[:, :, None] - seconds[:, None]
        by_place = ((km * seen[:, None]).flatten(1, 2) @ values).unflatten(1, (n, -1)) * (a / module.reach_km)
        mixed = by_place + (((b / module.reach_seconds * gap + c) * seen) @ values)[:, :, None]
        return (mixed * take(table, ids)).sum(-1)

    return agreeing(train, lambda: module(hidden, trajectory, table, ids), stock, hidden, table, module)


def geography(train: bool, rows: int = 1000, size: int = 50) -> Calls:
    module, coords = fastpoi.nn.GeographyEncoder(size), places(rows)

    def stock() -> Tensor:
        tiles, index = quadkeys(coords, 17).unique(return_inverse=True)
        return take(encode_tiles(module, tiles), index)

    return agreeing(train, lambda: module(coords), stock, module)


def linear(train: bool, rows: int = 4000, size: int = 64, widening: int = 2) -> Calls:
    x, norm, own = leaf(rows, size), nn.LayerNorm(size), nn.Linear(size, widening * size)
    return agreeing(
        train, lambda: fused.linear(x, own, norm=norm, relu=True), lambda: own(norm(x)).relu(), x, norm, own
    )


def lstm(train: bool, batch: int = 64, n: int = 50, size: int = 64) -> Calls:
    x, own, starts = leaf(batch * n, size), nn.LSTM(size, size, batch_first=True), n * torch.arange(batch).numpy()
    stock = lambda: own(x.view(batch, n, size))[0].flatten(0, 1)  # noqa: E731
    return agreeing(train, lambda: fused.lstm_runs(own, x, starts, starts + n), stock, x, own)


def row_sums(train: bool, rows: int = 4000, pois: int = 10_000, size: int = 64) -> Calls:
    table, ids = leaf(pois, size), torch.randint(pois, (rows, 4))
    stock = lambda: functional.embedding_bag(ids, table, mode="sum")  # noqa: E731
    return agreeing(train, lambda: fused.row_sums(table, ids), stock, table)


def sampled_scores(train: bool, rows: int = 4000, pois: int = 10_000, size: int = 64, negatives: int = 16) -> Calls:
    query, table, ids = leaf(rows, size), leaf(pois, size), torch.randint(pois, (rows, 1 + negatives))
    scorer, stock = fastpoi.nn.CatalogueScorer(), lambda: (take(table, ids) * query[:, None]).sum(-1)
    return agreeing(train, lambda: scorer(query, table, ids), stock, query, table)


def cross_entropy(train: bool, rows: int = 512, pois: int = 10_000, size: int = 64) -> Calls:
    query, table, targets = leaf(rows, size), leaf(pois, size), torch.randint(pois, (rows,))
    scorer, stock = fastpoi.nn.CatalogueScorer(), lambda: functional.cross_entropy(query @ table.T, targets)
    return agreeing(train, lambda: scorer.cross_entropy(query, table, targets), stock, query, table)


def in_chunks(reduce: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """64 rows at a time, whose scores stay in the cache."""
    chunks: Iterable[Any] = zip(*(x.split(64) for x in tensors), strict=True)
    return reduce(*tensors) if len(tensors[0]) <= 64 else torch.cat([reduce(*chunk) for chunk in chunks])


def top_k(users: int = 256, pois: int = 38_333, size: int = 64, k: int = 1000) -> Calls:
    query, table, scorer, k = (
        torch.randn(users, size),
        torch.randn(pois, size),
        fastpoi.nn.CatalogueScorer(),
        min(k, pois),
    )
    stock = lambda: in_chunks(lambda own: (own @ table.T).topk(k).values, query)  # noqa: E731
    return agreeing(False, lambda: scorer.topk(query, table, k)[0], stock)


def rank(users: int = 256, pois: int = 38_333, size: int = 64) -> Calls:
    query, table, targets = torch.randn(users, size), torch.randn(pois, size), torch.randint(pois, (users,))
    scorer = fastpoi.nn.CatalogueScorer()

    def stock(own: Tensor, wanted: Tensor) -> Tensor:
        return ((scores := own @ table.T) >= scores.gather(1, wanted[:, None])).sum(1)

    return agreeing(False, lambda: scorer.rank(query, table, targets), lambda: in_chunks(stock, query, targets))


def sampler(users: int = 256, pois: int = 10_000, negatives: int = 16) -> Calls:
    coords, counts, anchors = places(pois), 1 / torch.rand(pois), torch.randint(pois, (users,))
    ours, stock = (
        fastpoi.nn.NegativeSampler(coords, counts),
        DenseSampler(coords, counts, (0.5, 1.0, 1.0), False, False),
    )
    return lambda: ours(anchors, negatives), lambda: stock(anchors, negatives)


def popularity(rows: int = 4000, pois: int = 38_333, negatives: int = 16) -> Calls:
    counts, anchors = 1 / torch.rand(pois), torch.zeros(rows, dtype=torch.int64)
    ours, totals = fastpoi.nn.NegativeSampler(None, counts, 1.0), counts.cumsum(0)
    return lambda: ours(anchors, negatives), lambda: by_popularity(totals, (rows, negatives))


def nearest(users: int = 256, pois: int = 3000, negatives: int = 16) -> Calls:
    """Neither side keeps a list of neighbours for each POI."""
    coords, anchors, count = places(pois + 1), torch.randint(pois, (users,)), min(pois, 200)
    ours, points = fastpoi.nn.NearestSampler(coords, None, count), curves.prepare(anchors, coords)[1]

    def stock(own: Tensor) -> Tensor:
        found = curves.km(points[:, own, None], points[:, None]).topk(count + 1, largest=False).indices
        return found.gather(1, torch.randint(1, count + 1, (len(own), negatives)))

    return lambda: ours(anchors, negatives), lambda: in_chunks(stock, anchors)


WORKS: dict[str, Callable[..., Calls]] = {
    work.__name__.replace("_", " "): work
    for work in (
        *(attention, bias, multi_head, layer, interval_tables, matching, geography, linear, lstm, row_sums),
        *(sampled_scores, cross_entropy, top_k, rank, sampler, popularity, nearest),
    )
}
