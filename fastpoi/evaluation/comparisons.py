"""Several models' ranks of the same targets, as one table."""

from collections.abc import Mapping, Sequence
from statistics import NormalDist

import numpy as np
import pandas as pd

from fastpoi.errors import InputError
from fastpoi.evaluation.baselines import BASELINES
from fastpoi.evaluation.metrics import headline, per_target, standard_error

_TARGET = ["user", "time", "poi"]


def compare_ranks(models: Mapping[str, Sequence[pd.DataFrame]], metric: str, cutoffs: Sequence[int]) -> pd.DataFrame:
    """See fastpoi.compare. Each model has a table of ranks for each of its seeds."""
    tables = {name: [own.sort_values(_TARGET, ignore_index=True) for own in seeds] for name, seeds in models.items()}
    first_name, (first, *_) = next(iter(tables.items()))
    rows, counted = {}, {}
    for name, seeds in tables.items():
        for own in seeds:
            if len(own) != len(first) or not (own[_TARGET].to_numpy() == first[_TARGET].to_numpy()).all():
                raise InputError(
                    f"the targets differ: {first_name} has {len(first):,}, and {name} {len(own):,} that are not the "
                    "same; compare runs of one file, protocol and filter"
                )
        rows[name] = [own["rank"].to_numpy() for own in seeds]
    # Baselines differ where the runs' histories or training rows do.
    for baseline in BASELINES:
        forms = {seeds[0][baseline].to_numpy().tobytes(): name for name, seeds in reversed(tables.items())}
        for name in (name for name in tables if name in forms.values()):
            counted[baseline if len(forms) == 1 else f"{baseline}, as for {name}"] = [
                tables[name][0][baseline].to_numpy()
            ]

    values = {
        (name, own is counted): [per_target(x, cutoffs) for x in own[name]] for own in (rows, counted) for name in own
    }
    if metric not in (known := next(iter(values.values()))[0]):
        raise InputError(f"metric is {metric!r}; choose one of {', '.join(known)}")
    paired = {key: np.mean([seed[metric] for seed in seeds], 0) for key, seeds in values.items()}
    best, users, table = max(paired.values(), key=np.mean), pd.factorize(first["user"])[0], []
    for (name, is_baseline), by_seed in values.items():
        row = {"name": name, "baseline": is_baseline, "seeds": len(by_seed)}
        for key in dict.fromkeys([*headline(cutoffs), metric]):
            means = pd.Series([seed[key].mean() for seed in by_seed])
            row |= {key: means.mean(), f"{key} std": means.std()}
        difference = paired[name, is_baseline] - best
        mean, margin = difference.mean(), NormalDist().inv_cdf(0.975) * standard_error(difference, users)
        table.append(row | {"difference": mean, "low": mean - margin, "high": mean + margin})
    made = pd.DataFrame(table)
    made.attrs = {"metric": metric, "targets": len(first)}
    return made
