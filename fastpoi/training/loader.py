"""The batches of an epoch. All randomness comes from the seed, the epoch, the step and the rank."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastpoi.data.batches import Epoch
from fastpoi.models.base import Recommender
from fastpoi.nn.batch import Batch
from fastpoi.training.processes import ProcessGroup

_THREADS, _AHEAD = 3, 6


class Work(NamedTuple):
    batch: Batch | None  # None where an epoch's last step has no batch for this rank
    targets: int  # of all ranks
    dropout_seed: int


class Loader:
    def __init__(self, model: Recommender, epoch: int, group: ProcessGroup, padded: bool = False) -> None:
        """If `padded`, all batches of all epochs have one shape, for a compiled step."""
        config = model.config
        self.model, self.epoch, self.group, self.padded = model, epoch, group, padded
        random = np.random.default_rng([config.seed, epoch])
        sizes = config.context, config.batch_checkins, config.last_window_only
        self.plan = Epoch(model.corpus, *sizes, random, config.history, config.balance)
        self.targets = self.plan.checkins(0, len(self.plan))

    def __len__(self) -> int:
        return -(-len(self.plan) // self.group.size)

    def work(self, step: int) -> Work:
        keys = [self.model.config.seed, self.epoch, step, self.group.rank, 1]
        negatives_seed, dropout_seed = np.random.SeedSequence(keys).generate_state(2).tolist()
        first, batch = step * self.group.size, None
        if first + self.group.rank < len(self.plan):
            # Told steps are spread evenly, and all ranks have the same ones.
            number, share = (
                self.epoch * len(self) + step,
                1 if self.model.config.target_time else self.model.config.timed_share,
            )
            sequences = self.plan.batch(
                first + self.group.rank, int((number + 1) * share) > int(number * share), self.padded
            )
            batch = self.model.prepare(sequences, torch.Generator().manual_seed(negatives_seed))
            if self.padded:
                bounds = self.model.bounds(self.plan.shape.checkins)
                batch |= {name: _pad(name, batch[name], rows) for name, rows in bounds.items() if name in batch}
        return Work(batch, self.plan.checkins(first, first + self.group.size), dropout_seed)

    def steps(self, first: int, ahead: bool) -> Iterator[Work]:
        """With `ahead`, threads prepare the next batches while the device works, and pin them if it is a GPU."""
        if not ahead or first >= len(self):
            yield from map(self.work, range(first, len(self)))
            return
        yield self._pinned(first)  # alone, as it builds the samplers
        with ThreadPoolExecutor(_THREADS) as pool:
            waiting = deque(pool.submit(self._pinned, step) for step in range(first + 1, len(self))[:_AHEAD])
            for step in range(first + 1, len(self)):
                if step + _AHEAD < len(self):
                    waiting.append(pool.submit(self._pinned, step + _AHEAD))
                yield waiting.popleft().result()

    def _pinned(self, step: int) -> Work:
        work = self.work(step)
        if not self.model.embedding.weight.is_cuda:
            return work
        with torch.cuda.device(self.model.embedding.weight.device):  # a new thread starts on GPU 0
            return work._replace(batch=tree_map_only(Tensor, Tensor.pin_memory, work.batch))


def _pad(name: str, values: Tensor, rows: int) -> Tensor:
    """Padding is not "counted", and names row 0. Other arrays repeat, so that no one row gathers its gradients."""
    mode = "constant" if name in ("counted", "rows") or not len(values) else "wrap"
    return torch.from_numpy(np.pad(values.numpy(), [(0, rows - len(values))] + [(0, 0)] * (values.dim() - 1), mode))  # type: ignore[call-overload]
