import pytest
import torch

from bench.agreement import assert_agree
from bench.peers import curves
from fastpoi.nn import CatalogueScorer


@pytest.mark.parametrize("name", ["fastpoi", "eager", "compiled"])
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

    run = compiled(scores) if name == "compiled" else scores
    assert_agree([ours()], [peer()], 1e-4)
    label = f"{len(query):,} users, {len(table):,} POIs" + ", distance curve" * with_curve
    call, role = (ours, "ours") if name == "fastpoi" else (peer, "peer")
    measure("top 20", label, name, role, call, flop=2 * len(query) * table.numel())
