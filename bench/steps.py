"""A training step of one of our models, and of a peer with the same weights and batch."""

import itertools

import torch

import fastpoi
from bench.agreement import assert_agree
from bench.peers import models
from fastpoi.models import build_model
from fastpoi.nn.batch import to_device
from fastpoi.training.loader import Loader
from fastpoi.training.optimiser import Optimiser
from fastpoi.training.processes import ProcessGroup


class Step:
    """A model and the batch of median work from its first epoch."""

    def __init__(self, name, corpus, device, tiny):
        settings = {"dim": 8, "context": 16, "batch_checkins": 100} if tiny else {}
        self.model = model = build_model(fastpoi.Config(model=name, **settings), corpus)
        self.optimiser = Optimiser(model.to(device), ProcessGroup(), compiled=device == "cuda" and model.compilable)
        self.loader, self.fixed = (
            Loader(model, 0, ProcessGroup()),
            Loader(model, 0, ProcessGroup(), self.optimiser.compiled),
        )
        plan = self.loader.plan
        pairs = [((plan.stops - plan.starts)[a:b] ** 2).sum() for a, b in itertools.pairwise(plan.cuts)]
        self.number = sorted(range(len(pairs)), key=pairs.__getitem__)[len(pairs) // 2]
        self.peer_loss = models.bilstm_loss if name == "bilstm" else models.msan_loss
        work = self.loader.work(self.number)
        self.use(work, f"{name}, {work.targets:,} check-ins")

    def use(self, work, label):
        self.work, self.label, self.batch = work, label, to_device(work.batch, self.optimiser.device)
        self.padded = models.Padded.of(self.batch)

    def check(self, lookup):
        """The loss and every gradient, with dropout off and no weight at zero."""
        model, results = self.model, []
        with torch.no_grad():
            for weight in self.optimiser.parameters:
                weight.add_(0.02 * torch.randn_like(weight))
        model.eval()
        for module in model.modules():
            module.training |= isinstance(module, torch.nn.RNNBase)  # cuDNN has no backward pass otherwise
        rows = self.optimiser.table[self.batch["rows"]].requires_grad_()
        for loss in (
            model.losses(self.batch, rows)["total"],
            self.peer_loss(model, self.batch, rows, self.padded, lookup),
        ):
            grads = torch.autograd.grad(loss, [rows, *self.optimiser.parameters])
            results.append([loss, grads[0], torch.cat([grad.flatten() for grad in grads[1:]])])
        assert_agree(*results, 1e-2 if rows.is_cuda else 2e-3)
        model.train()

    def peer(self, lookup, wrap):
        """A step as a function of the batch, with fused Adam on all weights."""
        model, autocast = self.model, self.optimiser.autocast
        table = self.optimiser.table.clone().requires_grad_()
        optimizer = torch.optim.AdamW([table, *self.optimiser.parameters], fused=True)
        loss = wrap(lambda batch: self.peer_loss(model, batch, models.take(table, batch["rows"]), self.padded, lookup))

        def step(batch):
            optimizer.zero_grad()
            with torch.autocast(table.device.type, torch.bfloat16, enabled=autocast):
                total = loss(to_device(batch, table.device))
            (total / self.work.targets).backward()
            optimizer.step()

        return step
