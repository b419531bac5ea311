"""Train, evaluate and reopen your own encoder: python -m examples.own_encoder [FILE]"""

import sys
from tempfile import TemporaryDirectory

from torch import Tensor, nn

import fastpoi
from fastpoi.data.synthetic import synthetic_city


class GRUEncoder(nn.Module):
    def __init__(self, dim: int = 64) -> None:
        super().__init__()
        self.gru = nn.GRU(dim, dim, batch_first=True)

    def forward(self, x: Tensor, trajectory: fastpoi.Trajectory) -> Tensor:
        return x + self.gru(x)[0]


if __name__ == "__main__":
    checkins = sys.argv[1] if sys.argv[1:] else synthetic_city(pois=500, users=100, checkins=6000)
    with TemporaryDirectory() as folder:
        fastpoi.train(checkins, folder, model=GRUEncoder(), dim=64, context=100)
        result = fastpoi.load(folder, model=GRUEncoder()).evaluate()
    print({"model": result["model"]["mrr"], "popular": result["baselines"]["popular"]["mrr"]})
