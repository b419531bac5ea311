import timeit

import pytest
import torch

from bench.agreement import assert_agree
from bench.peers import curves
from bench.peers.softmax import ByHand
from fastpoi.nn import CatalogueScorer


@pytest.mark.parametrize("name", ["fastpoi", "eager", "compiled", "faiss"])
@pytest.mark.parametrize("with_curve", [False, True])
@torch.no_grad()
def test_top_20(with_curve, name, corpus, measure, device, compiled):
    coords = torch.tensor(corpus.poi_coords, device=device)
    anchors = coords[corpus.poi[corpus.user_offsets[1:] - 1].tolist()]
    query, table = torch.randn(len(anchors), 64, device=device), torch.randn(len(coords), 64, device=device)
    scorer = CatalogueScorer(coords if with_curve else None)
    own, points = (curves.prepare(torch.zeros(1), places)[1] for places in (anchors, coords))
    if with_curve:
        scorer.relation.distance.normal_()
        curve = scorer.relation.curves().distance

    def scores(rows, places):
        if not with_curve:
            return rows @ table.T
        far = curves.km(places[:, :, None], points[:, None])[None] / curve.unit
        return rows @ table.T + curves.by_gather(curve.values, far)[0, 0]

    def ours():
        return scorer.topk(query, table, 20, anchors=anchors if with_curve else None)[0]

    def peer():
        # On the CPU, chunks whose scores stay in the cache beat one large product.
        step = 64 if device == "cpu" else len(query)
        return torch.cat([run(*chunk).topk(20)[0] for chunk in zip(query.split(step), own.split(step, 1), strict=True)])

    if name == "faiss":
        if with_curve or device != "cpu":
            pytest.skip("it has no curve, and this build no GPU")
        (index := pytest.importorskip("faiss").IndexFlatIP(64)).add(table.numpy())
        peer = lambda: torch.from_numpy(index.search(query.numpy(), 20)[0])  # noqa: E731
    run = compiled(scores) if name == "compiled" else scores
    assert_agree([ours()], [peer()], 1e-4)
    label = f"{len(query):,} users, {len(table):,} POIs" + ", distance curve" * with_curve
    call, role = (ours, "ours") if name == "fastpoi" else (peer, "peer")
    measure("top 20", label, name, role, call, flop=2 * len(query) * table.numel())


@pytest.mark.parametrize("name", ["fastpoi", "autograd", "compiled", "gradients by hand"])
@pytest.mark.parametrize(
    ("rows", "pois", "with_curve"),
    [
        (4096, 5000, False),
        (4096, 20_000, False),
        (4096, 38_333, False),
        (1024, 200_000, False),
        (256, 1_000_000, False),
        (4096, 5000, True),
        (1024, 38_333, True),
    ],
)
def test_cross_entropy(rows, pois, with_curve, name, measure, device, tiny, compiled):
    """With a bias and all gradients. A peer takes the faster of its two best chunk sizes."""
    if with_curve and name == "gradients by hand":
        pytest.skip("it has no curve")
    label, (rows, pois) = (
        f"{rows:,} rows, {pois:,} POIs" + ", distance curve" * with_curve,
        (70, 50) if tiny else (rows, pois),
    )
    query, table, bias = (
        (0.3 * torch.randn(shape, device=device)).requires_grad_() for shape in ((rows, 64), (pois, 64), (pois,))
    )
    coords = torch.tensor([40.7, -74.0], dtype=torch.float64, device=device) + 0.05 * torch.randn(
        pois, 2, device=device
    )
    targets, scorer = torch.randint(pois, (rows,), device=device), CatalogueScorer(coords if with_curve else None)
    anchors, leaves = coords[targets.flip(0)], [query, table, bias, *scorer.parameters()]
    own, points = (curves.prepare(torch.zeros(1), places)[1] for places in (anchors, coords))

    def scores(chunk, places):
        plain = torch.nn.functional.linear(chunk, table, bias)
        if not with_curve:
            return plain
        curve, lookup = scorer.relation.curves().distance, curves.by_ramps if name == "compiled" else curves.by_gather
        return plain + lookup(curve.values, curves.km(places[:, :, None], points[:, None])[None] / curve.unit)[0, 0]

    def loss(chunk, places, wanted):
        return torch.nn.functional.cross_entropy(scores(chunk, places), wanted, reduction="sum") / rows

    run = compiled(loss) if name == "compiled" else loss

    def gradients(form, step=None):
        for leaf in leaves:
            leaf.grad = None
        if form == "fastpoi":
            scorer.cross_entropy(query, table, targets, bias, anchors if with_curve else None).backward()
        elif form == "gradients by hand":
            (ByHand.apply(query, table, bias, targets, step) / rows).backward()
        else:
            for start in range(0, rows, step):
                run(query[start : start + step], own[:, start : start + step], targets[start : start + step]).backward()
        return [leaf.grad for leaf in leaves]

    steps = [None] if name == "fastpoi" else [64, 128] if device == "cpu" else [256, 1024]
    for step in steps:
        assert_agree(gradients("fastpoi"), gradients(name, step), 1e-3)
    step = min(steps, key=lambda step: timeit.timeit(lambda: gradients(name, step)[0][0, 0].item(), number=1))
    gradients_mb = round(sum(leaf.numel() for leaf in leaves) * 4 / 1e6, 1)

    def call():
        gradients(name, step)
        for leaf in leaves:
            leaf.grad = None

    role = "ours" if name == "fastpoi" else "peer"
    measure("cross-entropy", label, name, role, call, flop=6 * rows * table.numel(), gradients_mb=gradients_mb)
