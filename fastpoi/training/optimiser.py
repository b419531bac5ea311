"""One training step, and the state that it changes. On a GPU nothing in it waits for the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from fastpoi.models.base import Recommender
from fastpoi.nn import RelationBias, ReturnHead
from fastpoi.nn.batch import Batch, to_device
from fastpoi.nn.crowd import CrowdTerm
from fastpoi.ops.rows import row_adam
from fastpoi.training.processes import ProcessGroup

TASKS = ("poi", "intention")


def compile_losses(model: Recommender, **options: Any) -> Callable[[Batch, Tensor], dict[str, Tensor]]:
    """`model.losses` as one graph. Dynamo limits the graphs of a code object, so each run gets a copy of its own."""

    def losses(batch: Batch, rows: Tensor) -> dict[str, Tensor]:
        return model.losses(batch, rows)

    own = FunctionType(losses.__code__.replace(), losses.__globals__, closure=losses.__closure__)
    return torch.compile(own, dynamic=False, **options)


def suits_autocast(model: nn.Module, device: torch.device) -> bool:
    """To bfloat16. cuDNN's recurrent layers would take float16, whose gradients underflow without loss scaling."""
    recurrent = any(isinstance(module, nn.RNNBase | nn.RNNCellBase) for module in model.modules())
    return device.type == "cuda" and not recurrent and torch.cuda.is_bf16_supported(including_emulation=False)


class Optimiser:
    """AdamW on the dense weights and on the table's rows in use, and a running average of the dense weights."""

    def __init__(self, model: Recommender, group: ProcessGroup, compiled: bool = False) -> None:
        self.model, self.group, self.compiled, self.steps = model, group, compiled, 0
        # glibc keeps freed memory only once it has freed a large block. Until then each step faults its pages in anew.
        np.empty(32_000_000, np.uint8)
        self.table = model.embedding.weight.detach()
        self.device = self.table.device
        named = {name: p for name, p in model.named_parameters() if p.requires_grad and p is not model.embedding.weight}
        self.names, self.parameters = list(named), list[Tensor](named.values())
        # Curves are added straight to scores. They must travel several units, so they get a higher learning rate.
        owners = (module for module in model.modules() if isinstance(module, RelationBias | ReturnHead | CrowdTerm))
        curves = {id(parameter) for owner in owners for parameter in owner.parameters(recurse=False)}
        self.is_curve = [id(parameter) in curves for parameter in self.parameters]
        self.means, self.squares = ([torch.zeros_like(p) for p in self.parameters] for _ in range(2))
        self.counters = [torch.zeros((), device=self.device) for _ in self.parameters]
        self.moments = torch.from_numpy(np.zeros((len(self.table), 2, self.table.shape[1]), np.float32)).to(self.device)
        self.averages = [p.detach().clone() for p in self.parameters] if model.config.average_decay else []
        self.loss_sums = self.table.new_zeros(len(TASKS), dtype=torch.float64)
        self.on_gpu, self.autocast = self.device.type == "cuda", suits_autocast(model, self.device)
        self.losses = compile_losses(model, mode="reduce-overhead") if compiled else model.losses

    def step(self, batch: Batch | None, targets: int) -> None:
        """Learn from `batch`, which is on the CPU. `targets` counts those of all ranks; a rank may have no batch."""
        config, table = self.model.config, self.table
        if batch is None:
            used = rows = torch.zeros(1, dtype=torch.int64)
            grads = [table.new_zeros(1, config.dim), *map(torch.zeros_like, self.parameters)]
        else:
            used, batch = batch["rows"], to_device(batch, self.device)
            rows, grads = batch["rows"], self.gradients(batch, targets)
        row_grad, *grads = grads
        if self.group.size > 1:
            rows, row_grad = self.group.add_rows(used.numpy(), row_grad, len(table))
            flat = self.group.add(torch.cat([grad.flatten() for grad in grads]))
            grads = [part.view_as(g) for part, g in zip(flat.split([g.numel() for g in grads]), grads, strict=True)]

        self.steps += 1
        row_grad[0].zero_()  # row 0 stands for anything unknown, and stays zero
        rates = config.embedding_learning_rate, config.embedding_weight_decay
        row_adam(table, self.moments, rows, row_grad, self.steps, *rates)
        with torch.no_grad():
            grads = [grad.contiguous() for grad in grads]
            self._update(grads, False, config.learning_rate, config.weight_decay)
            self._update(grads, True, config.curve_learning_rate, 0.0)
            if self.averages:
                share = max(1 - config.average_decay, 4 / (self.steps + 3))  # soon forgets the initial weights
                torch._foreach_lerp_(self.averages, self.parameters, share)

    def _update(self, grads: list[Tensor], curves: bool, rate: float, weight_decay: float) -> None:
        """By torch's function, since its class imports the compiler, which takes a second or two."""
        weights, grads, means, squares, counters = (
            [x for x, is_curve in zip(tensors, self.is_curve, strict=True) if is_curve == curves]
            for tensors in (self.parameters, grads, self.means, self.squares, self.counters)
        )
        usual: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
        adamw(weights, grads, means, squares, [], counters, fused=True, lr=rate, weight_decay=weight_decay, **usual)

    def gradients(self, batch: Batch, targets: int) -> list[Tensor]:
        """Those of the batch's rows, then those of the dense weights."""
        rows = self.table.index_select(0, batch["rows"]).requires_grad_()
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

    def _own_state(self) -> dict[str, Tensor]:
        lists = {"mean": self.means, "square": self.squares, "average": self.averages}
        state = {f"{kind}.{name}": x for kind, own in lists.items() for name, x in zip(self.names, own, strict=False)}
        return state | {"moments": self.moments, "loss_sums": self.loss_sums}

    def state(self) -> dict[str, Tensor]:
        weights = {f"model.{name}": value for name, value in self.model.state_dict().items()}
        return weights | self._own_state() | {"steps": torch.tensor(self.steps)}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.model.load_state_dict({name[6:]: value for name, value in state.items() if name.startswith("model.")})
        for name, own in self._own_state().items():
            own.copy_(state[name])
        self.loss_sums *= self.group.leads
        self.steps = int(state["steps"])
        for counter in self.counters:
            counter.fill_(self.steps)
