"""An LSTM over runs of rows that may overlap, in memory that does not grow with their total length."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastpoi.data.sequences import spread
from fastpoi.ops.backend import autocast_dtype, choose_backend
from fastpoi.ops.operator import FusedOp

_SLOTS_AT_ONCE = 1 << 17


class Recurrence(NamedTuple):
    x: Tensor
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor
    bias_hh: Tensor
    starts: Tensor  # on the CPU, as are the stops
    stops: Tensor
    others: Tensor | None
    query: Tensor | None
    reverse: bool
    results: int
    backend: str


def lstm_runs(
    lstm: nn.LSTM,
    x: Tensor,
    starts: Any,
    stops: Any,
    *,
    reverse: bool = False,
    others: Tensor | None = None,
    query: Tensor | None = None,
) -> Tensor:
    """The states of `lstm` over each run x[start:stop], from a zero state: a row for each of the runs' rows, in order.

    Args:
        lstm: of one layer and one direction, with biases. Only its weights are read.
        x: [T, input_size].
        starts, stops: [R] integers on the CPU. No run is empty.
        reverse: read each run from its last row to its first.
        others: [T, hidden_size], added to each row's state.
        query: [R, hidden_size]. The result is then each run's states, averaged by a softmax of their products with it.
    """
    if not isinstance(lstm, nn.LSTM) or lstm.num_layers != 1 or lstm.bidirectional or lstm.proj_size or not lstm.bias:
        raise ValueError(f"lstm is {lstm}; pass an nn.LSTM of one layer and one direction, with biases")
    starts, stops, weights = np.asarray(starts), np.asarray(stops), lstm.all_weights[0]
    if {starts.dtype.kind, stops.dtype.kind} != {"i"} or starts.ndim != 1 or starts.shape != stops.shape:
        raise ValueError("starts and stops must be integer arrays of one length")
    for name, given, shape in (
        ("x", x, (*x.shape[:1], lstm.input_size)),
        ("others", others, (*x.shape[:1], lstm.hidden_size)),
        ("query", query, (len(starts), lstm.hidden_size)),
    ):
        if given is not None and (given.shape != shape or given.device != weights[0].device):
            raise ValueError(
                f"{name} is {list(given.shape)} on {given.device}; expected {list(shape)} on {weights[0].device}"
            )
    if not ((starts >= 0) & (starts < stops) & (stops <= x.shape[0])).all():
        raise ValueError(f"a run is empty, or reaches outside the {x.shape[0]} rows of x")
    fusable = all(own is None or autocast_dtype(own) == torch.float32 for own in (x, *weights, others, query))
    backend = choose_backend("auto", x.device, x.dtype, ("cpp",) if fusable and len(starts) else ())
    results = int((stops - starts).sum()) if query is None else len(starts)
    runs = (torch.from_numpy(own.astype(np.int64)) for own in (starts, stops))
    return _recurrence(Recurrence._make([x, *weights, *runs, others, query, reverse, results, backend]))


def _padded_runs(call: Recurrence, rows: Tensor, real: Tensor, runs: Tensor) -> Tensor:
    """The results of some `runs` [G], whose `rows` [G, n] are in the order of reading."""
    x, weights = call.x[rows], list(call[1:5])
    start = [x.new_zeros(1, len(rows), call.weight_hh.shape[1])] * 2
    states = torch.lstm(x, start, weights, True, 1, 0.0, torch.is_grad_enabled(), False, True)[0]  # type: ignore[arg-type]
    states = states if call.others is None else states + call.others[rows]
    if call.query is None:
        return states.flatten(0, 1)
    shares = (states * call.query[runs, None]).sum(2).where(real, -torch.inf).softmax(1)
    return (states * shares[..., None]).sum(1)


def _reference(call: Recurrence) -> Tensor:
    """torch's LSTM on groups of runs of about one length. If those are many, the backward pass runs them again."""
    starts, stops = call.starts.numpy(), call.stops.numpy()
    lengths, parts, places = stops - starts, [call.x.new_zeros(0, call.weight_hh.shape[1])], np.empty_like(starts)
    order, again = np.argsort(-lengths, kind="stable"), lengths.sum() > _SLOTS_AT_ONCE and torch.is_grad_enabled()

    def there(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(call.x.device, non_blocking=True)

    while len(order):
        n = lengths[order[0]]
        runs, order = np.split(order, [min(np.count_nonzero(1.7 * lengths[order] > n), _SLOTS_AT_ONCE // n + 1)])
        steps = np.minimum(np.arange(n), lengths[runs, None] - 1)
        rows = stops[runs, None] - 1 - steps if call.reverse else starts[runs, None] + steps
        group = call, there(rows), there(steps == np.arange(n)), there(runs)
        places[runs] = sum(map(len, parts)) + np.arange(len(runs)) * (n if call.query is None else 1)
        parts.append(checkpoint(_padded_runs, *group, use_reentrant=False) if again else _padded_runs(*group))
    if call.query is None:
        places = spread(places, places + lengths)[1]
        if call.reverse:
            first = places[np.cumsum(lengths) - lengths]
            places = np.repeat(2 * first + lengths - 1, lengths) - places
    return torch.cat(parts)[there(places)]


def _buffers(call: Recurrence) -> list[Tensor]:
    """The result, and the input's part of the gates."""
    size = call.weight_hh.shape[1]
    return [call.x.new_empty(call.results, size), call.x.new_empty(call.x.shape[0], 4 * size)]


_recurrence = FusedOp(
    "recurrence",
    Recurrence,
    _reference,
    _buffers,
    (*Recurrence._fields[:5], "others", "query"),
    first_read=lambda call: 0 if call.query is not None else 1,
)
