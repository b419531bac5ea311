"""Stock encoders in a plain loop, with full cross-entropy and with NextPOIHead: python -m bench.head FILE...

Each user's last check-in is the test, and all POIs are ranked. Both forms get the same encoder, batches and plain Adam,
and the epoch that is best on validation is tested. A file's rows replace those of the same name in the results.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench import machine
from fastpoi import Trajectory
from fastpoi.data.batches import Epoch
from fastpoi.data.corpus import Corpus
from fastpoi.data.protocols import split_checkins
from fastpoi.data.read import read_checkins
from fastpoi.evaluation.baselines import baseline_ranks
from fastpoi.evaluation.visits import Visits
from fastpoi.nn import NextPOIHead

DIM, CONTEXT, BATCH, RATE, PATIENCE, MAX_EPOCHS = 64, 100, 32, 3e-3, 3, 40


class Stock(nn.Module):
    def __init__(self, kind: str, pois: int) -> None:
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(pois, DIM), nn.Dropout(0.3)
        nn.init.normal_(self.embedding.weight, std=DIM**-0.5)
        self.gru = nn.GRU(DIM, DIM, batch_first=True) if kind == "GRU" else None
        if self.gru is None:
            self.positions = nn.Parameter(torch.randn(CONTEXT, DIM) * 0.02)
            layer = nn.TransformerEncoderLayer(DIM, 2, 2 * DIM, 0.3, batch_first=True, norm_first=True)
            self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(DIM), enable_nested_tensor=False)

    @property
    def table(self) -> Tensor:
        """Tied to the input, as in SASRec, so that a return is easy to predict."""
        return self.embedding.weight

    def forward(self, pois: Tensor) -> Tensor:
        x, n = self.dropout(self.embedding(pois) * DIM**0.5), pois.shape[1]
        if self.gru is not None:
            return self.dropout(self.gru(x)[0])
        return self.layers(x + self.positions[:n], nn.Transformer.generate_square_subsequent_mask(n), is_causal=True)


def padded(corpus: Corpus, starts: np.ndarray, stops: np.ndarray) -> tuple[Tensor, Trajectory, Tensor]:
    """POIs, trajectory and next POIs, padded on the right."""
    rows = starts[:, None] + np.arange((stops - starts).max())
    real, rows = rows < stops[:, None], np.minimum(rows, stops[:, None] - 1)
    trajectory = Trajectory(*map(torch.from_numpy, (corpus.time[rows], corpus.poi_coords[corpus.poi[rows]], real)))
    return torch.from_numpy(corpus.poi[rows]).long(), trajectory, torch.from_numpy(corpus.poi[rows + 1]).long()


def full_cross_entropy_backward(hidden: Tensor, table: Tensor, targets: Tensor) -> None:
    """cross_entropy(hidden @ table.T, targets).backward(), a few rows at a time."""
    with torch.no_grad():
        to_hidden, to_table, scores = [], torch.zeros_like(table), table.new_empty(128, len(table))
        for rows, own in zip(hidden.split(128), targets.split(128), strict=True):
            error = torch.softmax(torch.mm(rows, table.T, out=scores[: len(rows)]), 1, out=scores[: len(rows)])
            error[torch.arange(len(rows)), own] -= 1
            to_hidden.append(error @ table)
            to_table.addmm_(error.T, rows)
    torch.autograd.backward([hidden, table], [torch.cat(to_hidden) / len(hidden), to_table / len(hidden)])


@torch.no_grad()
def reciprocal_ranks(model: Stock, head: NextPOIHead | None, corpus: Corpus, targets: np.ndarray) -> np.ndarray:
    found = []
    for rows in np.array_split(targets, len(targets) // 128 + 1):
        starts = np.maximum(corpus.user_offsets[corpus.user_of(rows)], rows - CONTEXT)
        pois, trajectory, _ = padded(corpus, starts, rows)
        hidden, own = model(pois), torch.from_numpy(corpus.poi[rows]).long()
        last = hidden[np.arange(len(rows)), rows - starts - 1]
        scores = last @ model.table.T if head is None else head.log_prob(hidden, pois, trajectory)
        found.append(1 / (scores >= scores.gather(1, own[:, None])).sum(1).numpy())
    return np.concatenate(found)


def run(corpus: Corpus, kind: str, with_head: bool, tested: np.ndarray, rate: float = RATE) -> dict[str, Any]:
    torch.manual_seed(0)
    model = Stock(kind, corpus.pois)
    head = NextPOIHead(DIM, corpus.poi_coords, corpus.poi_users, corpus.poi_category) if with_head else None
    both = nn.ModuleList([model, head])
    optimizer, scores, best = torch.optim.Adam(both.parameters(), rate), [], {}
    while len(scores) < min(MAX_EPOCHS, PATIENCE + 1 + int(np.argmax(scores or [0]))):
        plan = Epoch(corpus, CONTEXT, 1, False, np.random.default_rng(len(scores)))
        both.train()
        for first in range(0, len(plan.starts), BATCH):
            pois, trajectory, targets = padded(
                corpus, plan.starts[first : first + BATCH], plan.stops[first : first + BATCH]
            )
            hidden, real = model(pois), trajectory.mask
            optimizer.zero_grad()
            if head is None:
                full_cross_entropy_backward(hidden[real], model.table, targets[real])
            else:
                head(hidden, pois, trajectory, targets).backward()
            optimizer.step()
        both.eval()
        scores.append(reciprocal_ranks(model, head, corpus, corpus.validation).mean())
        print(kind, with_head, len(scores), f"{scores[-1]:.4f}", file=sys.stderr, flush=True)
        if scores[-1] == max(scores):
            best = {name: value.clone() for name, value in both.state_dict().items()}
    both.load_state_dict(best)
    mrr = reciprocal_ranks(model, head, corpus, tested).mean()
    return {"mrr": round(float(mrr), 4), "epochs": len(scores), "best_epoch": int(np.argmax(scores)) + 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--tune", action="store_true", help="run only the head, report validation, and write nothing")
    parser.add_argument("--rate", type=float, default=RATE)
    arguments, path = parser.parse_args(), machine.RESULTS / "head.json"
    for file in arguments.files:
        corpus, rows = Corpus.build(*split_checkins(read_checkins(file)[0])), []
        tested = corpus.validation if arguments.tune else corpus.test
        counted = baseline_ranks(Visits(corpus), corpus.histories(tested))
        facts = {
            "data": file.name,
            "targets": len(tested),
            "counting": round(float(max((1 / x).mean() for x in counted.values())), 4),
        }
        for kind in ("GRU", "SASRec"):
            forms = {"head": True} if arguments.tune else {"own": False, "head": True}
            rows.append(
                facts
                | {"encoder": kind}
                | {form: run(corpus, kind, own, tested, arguments.rate) for form, own in forms.items()}
            )
            print(rows[-1], flush=True)
        if not arguments.tune:
            earlier = json.loads(path.read_text())["rows"] if path.exists() else []
            machine.store(path, [row for row in earlier if row["data"] != file.name] + rows)


if __name__ == "__main__":
    main()
