"""A table of ranks as metrics, the model's beside the baselines'."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fastpoi.evaluation.baselines import BASELINES
from fastpoi.evaluation.metrics import per_target, standard_error


def report(ranks: pd.DataFrame, cutoffs: Sequence[int]) -> dict[str, Any]:
    """Metrics over all targets, and under "returns" and "first_visits" the same for each kind."""
    users, returns = pd.factorize(ranks["user"])[0], ranks["is_return"].to_numpy()
    columns = {"model": "rank"} | {name: name for name in BASELINES}
    values = {name: per_target(ranks[column].to_numpy(), cutoffs) for name, column in columns.items()}

    def part(chosen: np.ndarray) -> dict[str, Any]:
        if not chosen.any():
            return {"targets": 0}
        means = {name: {key: float(x[chosen].mean()) for key, x in own.items()} for name, own in values.items()}
        errors = {
            name: {key: standard_error(x[chosen], users[chosen]) for key, x in own.items()}
            for name, own in values.items()
        }
        return {
            "targets": int(chosen.sum()),
            "model": means.pop("model"),
            "baselines": means,
            "standard_errors": errors,
        }

    return part(np.ones(len(ranks), bool)) | {"returns": part(returns), "first_visits": part(~returns)}
