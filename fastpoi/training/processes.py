"""The processes of one run: one alone, or those that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fastpoi.data.pairs import renumber


class ProcessGroup:
    """Only dense collectives are used, so gloo and NCCL take one path. Ids and sizes travel between the CPUs."""

    def __init__(self, together: bool = False) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if together else (0, 1)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def add(self, values: Tensor) -> Tensor:
        """The sum over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def share(self, value: Any) -> Any:
        """The leader's `value`. Machines need not share a file system."""
        if self.size == 1:
            return value
        box = [value]
        dist.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]

    def _gather(self, values: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(values) for _ in range(self.size)]
        dist.all_gather(parts, values)
        return parts

    def add_rows(self, rows: np.ndarray, grad: Tensor, table_rows: int) -> tuple[Tensor, Tensor]:
        """The distinct rows that any rank used, and their gradients added in the order of the ranks."""
        longest = int(torch.cat(self._gather(torch.tensor([len(rows)]))).max())
        padding = longest - len(rows)  # with row 0, which is never updated
        ids = self._gather(torch.from_numpy(np.pad(rows, (0, padding))))
        grads = self._gather(torch.nn.functional.pad(grad, (0, 0, 0, padding)))
        distinct, indices = renumber(table_rows, *(part.numpy() for part in ids))
        total = grad.new_zeros(len(distinct), grad.shape[1])
        for index, part in zip(indices, grads, strict=True):
            total.index_add_(0, _send(index, grad.device), part)
        return _send(distinct, grad.device), total


def _send(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


@contextmanager
def join_group(device: torch.device) -> Iterator[ProcessGroup]:
    """Join the process group that torchrun describes, if there is one."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    starts = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ and not dist.is_initialized()
    if starts:
        # A compiled step imports this. Imported later, it would hold on to the group, whose threads would then outlive
        # the interpreter and at times abort the process.
        import_module("torch._dynamo")
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield ProcessGroup(dist.is_available() and dist.is_initialized())
    finally:
        if starts:
            dist.destroy_process_group()
