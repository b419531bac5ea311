"""Small and wide shapes, and long lists, against stock PyTorch on the CPU. bench/sweep.py draws sizes at random."""

import pytest
import torch

from bench.stock import layer, top_k
from fastpoi.nn import CatalogueScorer

sides = pytest.mark.parametrize(("side", "name", "role"), [(0, "fastpoi", "ours"), (1, "stock", "peer")])


@sides
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize(
    ("batch", "n", "heads", "size", "widening"),
    [(1, 20, 2, 32, 2), (32, 20, 2, 32, 2), (128, 100, 2, 32, 2), (32, 20, 4, 64, 4), (32, 100, 8, 64, 4)],
)
def test_encoder_layer(batch, n, heads, size, widening, train, side, name, role, measure, tiny):
    call = layer(train, *((2, 5, 2, 4, 2) if tiny else (batch, n, heads, size, widening)))[side]
    label = f"{batch} x {n} x {heads * size}, {'training' if train else 'inference'}"
    measure(
        "encoder layer",
        label,
        name,
        role,
        call,
        flop=(2 + 4 * train) * batch * n * (4 + 2 * widening) * (heads * size) ** 2,
    )


@pytest.mark.parametrize("name", ["fastpoi", "stock", "faiss"])
@pytest.mark.parametrize(("users", "pois", "k"), [(256, 38_333, 1000), (256, 38_333, 10_000), (1, 1_000_000, 10)])
def test_top_k(users, pois, k, name, measure, tiny):
    label = f"top {k:,} for {users} of {pois:,} POIs"
    pois, k = (200, 10) if tiny else (pois, k)
    if name != "faiss":
        call = top_k(users, pois, 64, k)[name == "stock"]
        return measure("top k", label, name, "ours" if name == "fastpoi" else "peer", call)
    index, query, table = pytest.importorskip("faiss").IndexFlatIP(64), torch.randn(users, 64), torch.randn(pois, 64)
    index.add(table.numpy())
    found = torch.from_numpy(index.search(query.numpy(), k)[0])
    torch.testing.assert_close(found, CatalogueScorer().topk(query, table, k)[0], atol=1e-3, rtol=0)
    measure("top k", label, name, "peer", lambda: index.search(query.numpy(), k))
