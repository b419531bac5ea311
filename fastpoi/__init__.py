"""Fast next point-of-interest recommendation.

Names load at first use, so that the command line starts without torch and the ops load without pandas.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastpoi import nn
    from fastpoi.config import Config
    from fastpoi.errors import InputError
    from fastpoi.evaluation.split import Split, split
    from fastpoi.ops.attention import GapTables, attention_weights, relation_attention
    from fastpoi.ops.bias import relation_bias
    from fastpoi.ops.curves import Curve, Curves
    from fastpoi.ops.trajectory import Trajectory
    from fastpoi.runs.compare import compare
    from fastpoi.runs.run import Run, load
    from fastpoi.training.train import train

__version__ = "0.1.0"
__all__ = [
    "Config",
    "Curve",
    "Curves",
    "GapTables",
    "InputError",
    "Run",
    "Split",
    "Trajectory",
    "attention_weights",
    "compare",
    "load",
    "nn",
    "relation_attention",
    "relation_bias",
    "split",
    "train",
]

_HOMES = {
    "Config": "config",
    "InputError": "errors",
    "Split": "evaluation.split",
    "split": "evaluation.split",
    "compare": "runs.compare",
    "Run": "runs.run",
    "load": "runs.run",
    "train": "training.train",
    "Curve": "ops.curves",
    "Curves": "ops.curves",
    "Trajectory": "ops.trajectory",
    "GapTables": "ops.attention",
    "attention_weights": "ops.attention",
    "relation_attention": "ops.attention",
    "relation_bias": "ops.bias",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("fastpoi.nn")
    if name not in _HOMES:
        raise AttributeError(f"module 'fastpoi' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"fastpoi.{_HOMES[name]}"), name)
    return globals()[name]
