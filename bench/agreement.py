"""A peer is timed only after it has given fastpoi's result."""

from collections.abc import Sequence

from torch import Tensor


def assert_agree(ours: Sequence[Tensor], theirs: Sequence[Tensor], tolerance: float) -> None:
    for number, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        error, size = (a.double() - b.double()).norm().item(), a.double().norm().item()
        assert error <= tolerance * size, f"result {number} differs by {error:.3g} in {size:.3g}"
