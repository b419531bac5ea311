"""Times and places of a batch, prepared once and shared by all layers."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils._pytree import GetAttrKey, register_pytree_node

from fastpoi import _C
from fastpoi.ops.backend import choose_backend
from fastpoi.ops.operator import Operator

DAY_SECONDS = 86_400
MAX_LENGTH = 65_536
MAX_SECONDS = 10**11

# The planes of a prepared trajectory. Days and seconds of the day are both exact in float32, so a gap is the
# integer difference rounded once, and the time of day needs no modulo. x, y, z is the place as a unit vector.
DAY, SECOND, X, Y, Z, REAL = range(6)
_FAULTS = (  # in the order of csrc/trajectory.h
    "times has a value that is NaN or past 1e11, which means milliseconds or finer; pass Unix seconds",
    "coords has a latitude that is NaN or outside -90 to 90; pass (lat, lon)",
    "coords has a longitude that is NaN or outside -360 to 360 degrees",
    "offsets must start at 0 and end at len(times)",
    "offsets must not fall, or rise by more than max_length",
)


def require(holds: Tensor, message: str) -> None:
    """Raise unless `holds` is true everywhere. Off the CPU the device asserts, so that the host does not wait."""
    if holds.device.type != "cpu":
        torch._assert_async(holds.all(), message)
    elif not holds.all():
        raise ValueError(message)


def require_between(ids: Tensor, least: int, stop: int, message: str) -> None:
    """`require`, for least <= ids < stop."""
    if not ids.is_cpu:
        require((ids >= least) & (ids < stop), message)
    elif ids.numel() and not least <= (ends := ids.aminmax())[0].item() <= ends[1].item() < stop:
        raise ValueError(message)


def unit_vectors(coords: Tensor) -> Tensor:
    """[..., 2] degrees to float64 [3, ...]."""
    latitude, longitude = torch.deg2rad(coords.double()).unbind(-1)
    ring = latitude.cos()
    return torch.stack([ring * longitude.cos(), ring * longitude.sin(), latitude.sin()])


def require_degrees(coords: Tensor) -> None:
    """Raise unless [..., 2] `coords` are places on Earth."""
    require(coords[..., 0].abs() <= 90, _FAULTS[1])
    require(coords[..., 1].abs() <= 360, _FAULTS[2])


def full_spans(slots: Tensor) -> Tensor:
    """The spans of a batch shaped like `slots` [B, n], in which every slot is taken to be real."""
    rows, n = slots.shape
    start = torch.arange(rows, device=slots.device) * n
    length = torch.full_like(start, n)
    return torch.stack([start, length, torch.zeros_like(start), length, length], 1)


def _prepare_kernel(
    times: Tensor, coords: Tensor | None, mask: Tensor | None, offsets: Tensor | None, max_length: int
) -> list[Tensor]:
    if choose_backend("auto", times.device, torch.float32, ("cpp",)) == "reference":
        return _reference(times, coords, mask, offsets, max_length)
    planes, spans = _prepare_buffers(times, coords, mask, offsets, max_length)
    prepare = _C.prepare_float_trajectory if times.is_floating_point() else _C.prepare_trajectory
    if fault := prepare(times, coords, mask, offsets, max_length, planes, spans, torch.get_num_threads()):
        raise ValueError(_FAULTS[fault - 1])
    return [planes, spans]


def _reference(
    times: Tensor, coords: Tensor | None, mask: Tensor | None, offsets: Tensor | None, max_length: int
) -> list[Tensor]:
    planes = times.new_zeros((6, *times.shape), dtype=torch.float32)
    if mask is not None:
        times = times.where(mask, 0)
    require((times >= -MAX_SECONDS) & (times <= MAX_SECONDS), _FAULTS[0])
    seconds = times.round().long() if times.is_floating_point() else times
    planes[DAY] = seconds.div(DAY_SECONDS, rounding_mode="floor")
    planes[SECOND] = seconds.remainder(DAY_SECONDS)
    planes[REAL] = 1 if mask is None else mask
    if coords is not None:
        if mask is not None:
            coords = coords.where(mask[..., None], 0)
        require_degrees(coords)
        planes[X : Z + 1] = unit_vectors(coords)

    rows, n = times.shape
    if offsets is None:
        start = torch.arange(rows, device=times.device) * n
        length = torch.full_like(start, n)
    else:
        start, length = offsets[:-1], offsets.diff()
        require((offsets[0] == 0) & (offsets[-1] == n), _FAULTS[3])
        require((length >= 0) & (length <= max_length), _FAULTS[4])
    first, stop, count = torch.zeros_like(start), length, length
    if mask is not None and n:
        slots = torch.arange(n, device=times.device)
        stop = torch.where(mask, slots + 1, 0).amax(1)
        first = torch.where(mask, slots, n).amin(1).minimum(stop)
        count = mask.sum(1)
    return [planes, torch.stack([start, length, first, stop, count], 1)]


def _prepare_buffers(
    times: Tensor, coords: Tensor | None, mask: Tensor | None, offsets: Tensor | None, max_length: int
) -> list[Tensor]:
    sequences = times.shape[0] if offsets is None else offsets.shape[0] - 1
    return [times.new_empty((6, *times.shape), dtype=torch.float32), times.new_empty((sequences, 5), dtype=torch.int64)]


_prepare = Operator("prepare_trajectory", _prepare_kernel, _prepare_buffers)


def _constant(x: Tensor | None) -> Tensor | None:
    return x.detach() if x is not None and x.requires_grad else x


def _check_inputs(times: Tensor, coords: Tensor | None, shape: str) -> None:
    if not isinstance(times, Tensor) or not isinstance(coords, Tensor | None):
        raise TypeError("times and coords must be tensors; convert them with torch.as_tensor")
    if times.dtype not in (torch.int64, torch.float64):
        name = str(times.dtype).removeprefix("torch.")
        raise TypeError(f"times is {name}, which cannot hold Unix seconds; pass int64")
    if times.dim() != shape.count(",") + 1:
        raise ValueError(f"times has shape {list(times.shape)}; expected {shape}")
    if coords is None:
        return
    if coords.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"coords is {coords.dtype}, which cannot hold a place; pass float64 or float32 degrees")
    if coords.shape != (*times.shape, 2):
        raise ValueError(f"coords has shape {list(coords.shape)}; expected {[*times.shape, 2]}")
    if coords.device != times.device:
        raise ValueError(f"coords is on {coords.device} and times on {times.device}; move them to one device")


class Trajectory:
    """When and where the check-ins of a batch happened.

    Args:
        times: [B, n] Unix seconds, int64 or float64 (rounded), in any order.
        coords: [B, n, 2] latitude and longitude in degrees, or None for time alone.
        mask: [B, n] bool, true at real check-ins.
        padding_mask: the same in torch's sense, true at padding.

    Attributes:
        planes: float32 [6, B, n], or [6, 1, total] when packed: DAY, SECOND, X, Y, Z and REAL. Finite at padding.
        spans: int64 [B, 5]. For each sequence: its start in a flattened plane, its slots, its first real slot,
            one past its last real slot, and its number of real slots.
        packed_length: `max_length` when packed, else None.
    """

    planes: Tensor
    spans: Tensor
    has_coords: bool
    has_mask: bool
    packed_length: int | None

    def __init__(
        self,
        times: Tensor,
        coords: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        padding_mask: Tensor | None = None,
    ) -> None:
        _check_inputs(times, coords, "[B, n]")
        if mask is not None and padding_mask is not None:
            raise ValueError("mask and padding_mask are both given; pass one")
        for name, given in (("mask", mask), ("padding_mask", padding_mask)):
            if given is None:
                continue
            if not isinstance(given, Tensor):
                raise TypeError(f"{name} is a {type(given).__name__}; pass a bool tensor")
            if given.dtype != torch.bool:
                raise TypeError(f"{name} is {given.dtype}; pass bool")
            if given.shape != times.shape or given.device != times.device:
                raise ValueError(
                    f"{name} is {list(given.shape)} on {given.device}; expected {list(times.shape)} on {times.device}"
                )
        if times.shape[1] > MAX_LENGTH:
            raise ValueError(f"times has {times.shape[1]} slots a sequence; the limit is {MAX_LENGTH}")
        mask = mask if padding_mask is None else ~padding_mask
        self.planes, self.spans = _prepare(_constant(times), _constant(coords), mask, None, 0)
        self.has_coords, self.has_mask, self.packed_length = coords is not None, mask is not None, None

    @classmethod
    def packed(cls, times: Tensor, coords: Tensor | None, offsets: Tensor, max_length: int) -> Trajectory:
        """Sequences laid end to end: `times` [total], `coords` [total, 2], and B + 1 `offsets` from 0 to total."""
        _check_inputs(times, coords, "[total]")
        if not isinstance(offsets, Tensor):
            raise TypeError(f"offsets is a {type(offsets).__name__}; pass an int64 tensor")
        if offsets.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"offsets is {offsets.dtype}; pass int64 or int32")
        if offsets.dim() != 1 or offsets.shape[0] < 1 or offsets.device != times.device:
            raise ValueError(
                f"offsets is {list(offsets.shape)} on {offsets.device}; expected [B + 1] on {times.device}"
            )
        if not 0 <= max_length <= MAX_LENGTH:
            raise ValueError(f"max_length is {max_length}; it must be from 0 to {MAX_LENGTH}")
        rows = (None if x is None else _constant(x.unsqueeze(0)) for x in (times, coords))
        planes, spans = _prepare(*rows, None, offsets.long(), max_length)
        return cls._assemble(planes, spans, coords is not None, False, max_length)

    @classmethod
    def _assemble(
        cls, planes: Tensor, spans: Tensor, has_coords: bool, has_mask: bool, packed_length: int | None
    ) -> Trajectory:
        made = object.__new__(cls)
        made.planes, made.spans = planes, spans
        made.has_coords, made.has_mask, made.packed_length = has_coords, has_mask, packed_length
        return made

    def _map(self, change: Callable[[Tensor], Tensor]) -> Trajectory:
        return self._assemble(change(self.planes), change(self.spans), *self._facts)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Trajectory:
        """A copy on `device`. There is no dtype to choose: times and places keep their precision."""
        target = torch.device(device)
        return self._map(lambda tensor: tensor.to(target, non_blocking=non_blocking))

    def take(self, index: Tensor) -> Trajectory:
        """From a packed trajectory, the [B, n] batch of the check-ins that `index` numbers."""
        return self._assemble(self.planes[:, 0, index], full_spans(index), self.has_coords, False, None)

    def pin_memory(self) -> Trajectory:
        """A copy in pinned memory; DataLoader calls this."""
        return self._map(Tensor.pin_memory)

    @property
    def _facts(self) -> tuple[bool, bool, int | None]:
        return self.has_coords, self.has_mask, self.packed_length

    @property
    def is_packed(self) -> bool:
        return self.packed_length is not None

    @property
    def max_length(self) -> int:
        """A bound on the slots of one sequence."""
        return self.planes.shape[2] if self.packed_length is None else self.packed_length

    @property
    def device(self) -> torch.device:
        return self.planes.device

    @property
    def shape(self) -> torch.Size:
        """[B, n], or [total] when packed."""
        return self.planes.shape[2:] if self.is_packed else self.planes.shape[1:]

    @property
    def mask(self) -> Tensor:
        """True at real check-ins, in the shape of `times`."""
        return self.planes[REAL].reshape(self.shape) > 0

    @property
    def times(self) -> Tensor:
        """int64 Unix seconds, and zero at padding."""
        return (self.planes[DAY].long() * DAY_SECONDS + self.planes[SECOND].long()).reshape(self.shape)

    @property
    def positions(self) -> Tensor:
        """int64, in the shape of `times`: how many real check-ins come before each in its sequence."""
        if not self.is_packed:
            return self.mask.cumsum(1) - self.mask.long()
        slots, starts = torch.arange(self.shape[0], device=self.device), self.spans[:, 0].contiguous()
        return slots - starts[torch.searchsorted(starts, slots, right=True) - 1]

    def __repr__(self) -> str:
        return f"Trajectory(shape={list(self.shape)}, sequences={self.spans.shape[0]}, coords={self.has_coords})"


register_pytree_node(
    Trajectory,
    lambda made: ([made.planes, made.spans], made._facts),
    lambda tensors, context: Trajectory._assemble(*tensors, *context),
    serialized_type_name="fastpoi.Trajectory",
    flatten_with_keys_fn=lambda made: (
        [(GetAttrKey("planes"), made.planes), (GetAttrKey("spans"), made.spans)],
        made._facts,
    ),
)
