"""Bad arguments raise an error that names the cause, before any kernel sees them."""

import pytest
import torch

from fastpoi import Curve, Trajectory, relation_attention


def trajectory(batch=2, n=5, coords=True):
    return Trajectory(torch.arange(batch * n).view(batch, n), torch.zeros(batch, n, 2) if coords else None)


def packed(*offsets):
    return Trajectory.packed(torch.arange(offsets[-1]), None, torch.tensor(offsets), 8)


def rows(*shape, **options):
    return dict.fromkeys("qkv", torch.zeros(shape, **options))


def call(**changes):
    return relation_attention(**(rows(2, 3, 5, 4) | {"trajectory": trajectory()} | changes))


VALUES = torch.zeros(3, 4)
MISTAKES = {
    "q must be a floating-point": {"q": torch.zeros(2, 3, 5, 4, dtype=torch.int64)},
    "v must be a floating-point": {"v": None},
    r"q has shape \[5, 4\]": rows(5, 4),
    r"q has shape \[2, 3, 6, 4\]": rows(2, 3, 6, 4),
    r"q has shape \[10, 3, 4\]": rows(10, 3, 4),
    r"q has shape \[2, 3, 5, 4\]": {"trajectory": packed(0, 2, 5)},
    r"k has shape \[2, 1, 5, 4\]": {"k": torch.zeros(2, 1, 5, 4)},
    r"v has shape \[2, 3, 5, 8\]": {"v": torch.zeros(2, 3, 5, 8)},
    "head size 0": rows(2, 3, 5, 0),
    "head size 257": rows(2, 3, 5, 257),
    "k is torch.float16": {"k": torch.zeros(2, 3, 5, 4).half()},
    "v is on meta": {"v": torch.zeros(2, 3, 5, 4, device="meta")},
    "trajectory is a Tensor": {"trajectory": torch.zeros(2, 5)},
    "time is a Tensor": {"time": VALUES},
    r"time has shape \[3, 1\]": {"time": Curve(torch.zeros(3, 1), 1.0)},
    r"time has shape \[3, 17\]": {"time": Curve(torch.zeros(3, 17), 1.0)},
    r"time has shape \[4\]": {"time": Curve(torch.zeros(4), 1.0)},
    "time has 2 rows for 3 heads": {"time": Curve(torch.zeros(2, 4), 1.0)},
    "values of time must be": {"time": Curve(VALUES.long(), 1.0)},
    "time is on meta": {"time": Curve(VALUES.to("meta"), 1.0)},
    "unit of time is 0": {"time": Curve(VALUES, 0.0)},
    "unit of distance is nan": {"distance": Curve(VALUES, float("nan"))},
    "unit of distance is a Tensor": {"distance": Curve(VALUES, torch.tensor(1.0))},
    "trajectory has no coords": {"distance": Curve(VALUES, 1.0), "trajectory": trajectory(coords=False)},
    r"daily has shape \[3, 4\]": {"daily": VALUES},
    "one layout and batch": {"query_trajectory": trajectory(batch=3)},
    "query_trajectory is on meta": {"query_trajectory": trajectory().to("meta")},
    "6 queries for 5 keys": {"query_trajectory": trajectory(n=6), "q": torch.zeros(2, 3, 6, 4)},
    "more queries than keys": rows(5, 3, 4) | {"trajectory": packed(0, 2, 5), "query_trajectory": packed(0, 3, 5)},
    "dropout probability is 1": {"dropout_p": 1.0},
    "dropout probability is -0.1": {"dropout_p": -0.1},
    "backend is 'cuda'": {"backend": "cuda"},
    "'cpp' cannot take torch.float64": rows(2, 3, 5, 4, dtype=torch.float64) | {"backend": "cpp"},
    "'triton' cannot take torch.float64": rows(2, 3, 5, 4, dtype=torch.float64) | {"backend": "triton"},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(**MISTAKES[message])


def test_a_broken_back_end_raises_instead_of_falling_back(monkeypatch):
    def broken(*names):
        raise ImportError("no extension")

    monkeypatch.setattr("fastpoi.ops.operator.launcher", broken)
    with pytest.raises(ImportError, match="no extension"):
        call()
