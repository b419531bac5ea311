"""One training step, and the state that it changes. On a GPU nothing in it waits for the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi.models import MSAN
from fastpoi.models.base import Batch, Recommender
from fastpoi.models.ranking import to_device
from fastpoi.nn import RelationBias, ReturnHead
from fastpoi.ops.rows import row_adam
from fastpoi.training.team import Team

TASKS = ("poi", "intention")


def curve_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Those that are added straight to scores. They must travel several units, so they get a higher learning rate."""
    owners = (module for module in model.modules() if isinstance(module, RelationBias | ReturnHead))
    return [parameter for owner in owners for parameter in owner.parameters(recurse=False)]


class Learner:
    """AdamW on the dense weights and on the table's rows in use, and a running average of the dense weights."""

    def __init__(self, model: Recommender, team: Team) -> None:
        self.model, self.team, config = model, team, model.config
        self.device = model.table.device
        curves = curve_parameters(model)
        others = [p for p in model.parameters() if not any(p is curve for curve in curves)]
        self.parameters: list[Tensor] = [*others, *curves]
        self.steps = 0
        self.optimizer = torch.optim.AdamW(others, config.learning_rate, weight_decay=config.weight_decay, fused=True)
        self.optimizer.add_param_group({"params": curves, "lr": config.curve_learning_rate, "weight_decay": 0.0})
        self.moments = torch.from_numpy(np.zeros((len(model.table), 2, config.dim), np.float32)).to(self.device)
        self.averages = [p.detach().clone() for p in self.parameters] if config.average_decay else []
        self.loss_sums = model.table.new_zeros(len(TASKS), dtype=torch.float64)
        self.on_gpu = self.device.type == "cuda"
        self.autocast = self.on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        # cuDNN's LSTM cannot be traced, and its groups have no fixed sizes.
        self.compiled = self.on_gpu and isinstance(model, MSAN)
        self.losses: Callable[[Batch, Tensor], dict[str, Tensor]] = model.losses
        if self.compiled:
            self.losses = torch.compile(model.losses, mode="reduce-overhead", dynamic=False)

    def step(self, batch: Batch | None, targets: int) -> None:
        """Learn from `batch`, which is on the CPU. `targets` counts those of all ranks; a rank may have no batch."""
        config, table = self.model.config, self.model.table
        if batch is None:
            used = rows = torch.zeros(1, dtype=torch.int64)
            grads = [table.new_zeros(1, config.dim), *map(torch.zeros_like, self.parameters)]
        else:
            used, batch = batch["rows"], to_device(batch, self.device)
            rows, grads = batch["rows"], self._gradients(batch, targets)
        row_grad, *grads = grads
        if self.team.size > 1:
            rows, row_grad = self.team.add_rows(used.numpy(), row_grad, len(table))
            flat = self.team.add(torch.cat([grad.flatten() for grad in grads]))
            grads = [
                part.view_as(grad) for part, grad in zip(flat.split([g.numel() for g in grads]), grads, strict=True)
            ]

        self.steps += 1
        row_grad[0].zero_()  # row 0 stands for anything unknown, and stays zero
        row_adam(
            table,
            self.moments,
            rows,
            row_grad,
            self.steps,
            config.embedding_learning_rate,
            config.embedding_weight_decay,
        )
        for parameter, grad in zip(self.parameters, grads, strict=True):
            parameter.grad = grad.contiguous()
        self.optimizer.step()
        if self.averages:
            share = max(1 - config.average_decay, 4 / (self.steps + 3))  # forgets the start quickly
            with torch.no_grad():
                torch._foreach_lerp_(self.averages, self.parameters, share)

    def _gradients(self, batch: Batch, targets: int) -> list[Tensor]:
        """Of the batch's rows, then of the dense weights."""
        rows = self.model.table.index_select(0, batch["rows"]).requires_grad_()
        if self.compiled:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(self.device.type, torch.bfloat16) if self.autocast else nullcontext():
            losses = self.losses(batch, rows)
        for number, task in enumerate(TASKS):
            if task in losses:
                self.loss_sums[number].add_(losses[task].detach())
        return list(torch.autograd.grad(losses["total"] / targets, [rows, *self.parameters], materialize_grads=True))

    @contextmanager
    def averaged(self) -> Iterator[Recommender]:
        """The model in evaluation mode, with the averaged weights in place of the latest."""
        self._swap()
        try:
            yield self.model.eval()
        finally:
            self.model.train()
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for parameter, average in zip(self.parameters, self.averages, strict=False):
            latest = parameter.clone()
            parameter.copy_(average)
            average.copy_(latest)

    def state(self) -> dict[str, Tensor]:
        state = {f"model.{name}": value for name, value in self.model.state_dict().items()}
        for number, values in self.optimizer.state_dict()["state"].items():
            state |= {f"adam.{number}.{name}": value for name, value in values.items()}
        state |= {f"average.{number}": value for number, value in enumerate(self.averages)}
        return state | {"moments": self.moments, "steps": torch.tensor(self.steps), "loss_sums": self.loss_sums}

    def restore(self, state: dict[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}

        self.model.load_state_dict(under("model."))
        adam = {number: under(f"adam.{number}.") for number in range(len(self.parameters))}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": adam})
        for number, average in enumerate(self.averages):
            average.copy_(state[f"average.{number}"])
        self.moments.copy_(state["moments"])
        self.loss_sums.copy_(state["loss_sums"] * self.team.leads)
        self.steps = int(state["steps"])
