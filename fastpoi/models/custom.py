"""A user's own encoder, between msan-plus's inputs and its head."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fastpoi import Trajectory
from fastpoi.config import Config
from fastpoi.data.corpus import Corpus
from fastpoi.data.sequences import Sequences, length_groups
from fastpoi.errors import InputError
from fastpoi.models.base import Encoding, Recommender
from fastpoi.models.parts.head import ReturnSettings, make_head
from fastpoi.models.parts.inputs import CheckinEncoder, InputSettings
from fastpoi.nn.batch import Batch
from fastpoi.nn.functional import row_sums

_CHECKED_SLOTS = 512


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(Config, InputSettings, ReturnSettings):
    model: str = "custom"


class EncoderModel(Recommender):
    """`encoder(x, trajectory)` maps [B, n, dim] to [B, n, dim], padded on the right with zeros.

    It is called once for each group of sequences of about one length, so that a long one does not pad the rest.
    """

    config_type = EncoderConfig

    def __init__(self, config: EncoderConfig, corpus: Corpus, encoder: nn.Module) -> None:
        super().__init__(config, corpus)
        self.inputs, self.encoder = CheckinEncoder(config), encoder
        self.head = make_head(config, corpus, composed=config.geography == "grid")

    def describe(self, sequences: Sequences, generator: torch.Generator | None) -> Batch:
        groups, _, first_slot = length_groups(sequences.offsets[:-1], np.diff(sequences.offsets))
        padded = [
            (
                torch.from_numpy(index),
                Trajectory(*map(torch.from_numpy, (sequences.time[index], sequences.coords[index], real))),
            )
            for index, real in groups
        ]
        slots = first_slot[sequences.sequence] + sequences.position
        batch = {"groups": padded, "slots": slots[:, None], "poi_rows": self.poi_rows(sequences, generator)}
        return batch | self.inputs.describe(sequences, self.corpus, self.embedding)

    def encode(self, batch: Batch, table: Tensor) -> Encoding:
        x = self.inputs(batch, table)
        states = [
            self.encoder(row_sums(x, index[..., None]) * trajectory.mask[..., None], trajectory).flatten(0, 1)
            for index, trajectory in batch["groups"]
        ]
        return Encoding(row_sums(torch.cat(states), batch["slots"]))


@torch.no_grad()
def require_causal(encoder: nn.Module, dim: int, context: int) -> None:
    """Raise unless the encoder's early outputs stay as they are when later inputs, times, places or lengths change."""
    encoder, n = encoder.eval(), min(context, _CHECKED_SLOTS)
    cuts = torch.tensor([1, 2, 3, 7, n // 3, n // 2 + 1, n - 1, n]).clamp(1, n)
    early, shape = torch.arange(n) < cuts[:, None], (len(cuts), n)

    def run(x: Tensor, times: Tensor, coords: Tensor, mask: Tensor) -> Tensor:
        torch.default_generator.manual_seed(0)  # the same dropout each time
        hidden = encoder(x * mask[..., None], Trajectory(times, coords, mask))
        if not isinstance(hidden, Tensor) or hidden.shape != x.shape:
            found = list(hidden.shape) if isinstance(hidden, Tensor) else f"a {type(hidden).__name__}"
            raise InputError(f"the encoder gives {found} for x of {list(x.shape)}; return one tensor of that shape")
        return hidden[early]

    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(1)
        x, gaps, coords = (
            torch.randn(2, *shape, dim),
            torch.randint(1, 90_000, (2, *shape)),
            45 + torch.rand(2, *shape, 2) / 9,
        )
        x[1, early], gaps[1, early], coords[1, early] = x[0, early], gaps[0, early], coords[0, early]
        times, full = 1_700_000_000 + gaps.cumsum(2), torch.ones_like(early)
        try:
            run(x[0], times[0], coords[0], full)
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"the encoder fails on x of {[*shape, dim]} and a Trajectory: {error}; check dim and context"
            ) from error
        encoder = copy.deepcopy(encoder)  # after that call, which gives lazy layers their weights
        for weight in encoder.parameters():  # a gate that starts at zero would hide what is behind it
            weight.add_(torch.randn_like(weight) * 0.02)
        for training in (False, True):
            encoder.train(training)
            state = copy.deepcopy(encoder.state_dict())
            usual = run(x[0], times[0], coords[0], full)
            if not usual.isfinite().all():
                raise InputError("the encoder gives NaN or infinity for ordinary inputs")
            for mask in (full, early):
                encoder.load_state_dict(state)  # a call in training may move running statistics
                if not (run(x[1], times[1], coords[1], mask) - usual).abs().max() <= 1e-5 * usual.abs().max():
                    raise InputError(
                        "the encoder sees the future: later slots change earlier outputs, so it reads its targets. "
                        "Make it causal and batch first, with no bidirectional layer or batch normalisation"
                    )
