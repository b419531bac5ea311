"""Fit, save, load and test RecTools' SASRec with the drop-in: python -m examples.rectools_sasrec [FILE]"""

from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch
from rectools.dataset import Dataset
from rectools.models import SASRecModel

from examples.checkins import from_command_line
from fastpoi.integrations.rectools import next_poi_sasrec

SETTINGS = {"n_factors": 64, "n_heads": 2, "batch_size": 64, "lr": 0.005}


def hold_out(checkins: pd.DataFrame) -> tuple[Dataset, pd.DataFrame]:
    """A dataset without each user's last check-in, and those check-ins."""
    last = ~checkins.duplicated("user_id", keep="last")
    history = checkins[~last].assign(datetime=pd.to_datetime(checkins.timestamp, unit="s"), weight=1.0)
    return Dataset.construct(history, keep_extra_cols=True), checkins[last]  # the extra columns hold the places


def ranks(model: SASRecModel, dataset: Dataset, targets: pd.DataFrame) -> pd.Series:
    """Each target's rank in the top 20; NaN for a miss, as for a user or a POI that the model does not know."""
    found = model.recommend(targets.user_id, dataset, k=20, filter_viewed=False, on_unsupported_targets="ignore")
    return targets.merge(found, "left", ["user_id", "item_id"])["rank"]


if __name__ == "__main__":
    checkins, epochs = from_command_line(__doc__, epochs=15)
    dataset, targets = hold_out(checkins)
    torch.manual_seed(0)
    model = next_poi_sasrec(epochs=epochs, **SETTINGS).fit(dataset)
    with TemporaryDirectory() as folder:
        model.save(Path(folder) / "model.pkl")
        model = SASRecModel.load(Path(folder) / "model.pkl")
    found = ranks(model, dataset, targets)
    print({f"acc@{k}": round(float((found <= k).mean()), 4) for k in (1, 5, 10)})
