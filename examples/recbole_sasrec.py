"""Train and test RecBole's SASRec with the drop-in: python -m examples.recbole_sasrec [FILE]"""

import contextlib
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import pandas as pd
from recbole.config import Config
from recbole.data import data_preparation
from recbole.trainer import Trainer
from recbole.utils import init_seed

from examples.checkins import from_command_line
from fastpoi.integrations.recbole import ExactDataset, NextPOISASRec, load_weights

SETTINGS = {
    "MAX_ITEM_LIST_LENGTH": 20,
    "n_layers": 1,
    "inner_size": 128,
    "hidden_dropout_prob": 0.2,
    "attn_dropout_prob": 0.2,
    "train_batch_size": 256,
    "learning_rate": 0.003,
}


def prepare(checkins: pd.DataFrame, folder: Path, **settings: Any) -> tuple[Config, tuple[Any, Any, Any]]:
    """Write RecBole's atomic files. Gives the config, and the loaders for training, validation and test."""
    (folder / "checkins").mkdir(exist_ok=True)
    columns = {"inter": ["user_id", "item_id", "timestamp"], "item": ["item_id", "latitude", "longitude"]}
    for kind, rows in (("inter", checkins), ("item", checkins.drop_duplicates("item_id"))):
        header = [f"{name}:{'token' if name.endswith('_id') else 'float'}" for name in columns[kind]]
        rows[columns[kind]].to_csv(folder / "checkins" / f"checkins.{kind}", sep="\t", header=header, index=False)
    needed = {
        "data_path": str(folder),
        "checkpoint_dir": str(folder),
        "load_col": columns,
        "COORD_FIELDS": ["latitude", "longitude"],
        "train_neg_sample_args": None,
        "metrics": ["Hit"],
        "topk": [1, 5, 10],
        "valid_metric": "Hit@10",
    }
    with patch.object(sys, "argv", sys.argv[:1]):  # RecBole would read our command line as its own
        config = Config(model="SASRec", dataset="checkins", config_dict=needed | SETTINGS | settings)
    init_seed(config["seed"], config["reproducibility"])
    return config, data_preparation(config, ExactDataset(config))


def fit(config: Config, model: Any, train: Any, validation: Any) -> Trainer:
    """Train, and leave the weights of the best epoch in the model."""
    with contextlib.chdir(config["checkpoint_dir"]):  # the trainer writes logs to the working directory
        trainer = Trainer(config, model.to(config["device"]))
        trainer.fit(train, validation)
        trainer.tensorboard.close()
    load_weights(model, trainer.saved_model_file)
    return trainer


def accuracy(trainer: Trainer, loader: Any) -> dict[str, float]:
    hits = trainer.evaluate(loader, load_best_model=False)
    return {name.replace("hit", "acc"): float(value) for name, value in hits.items()}


if __name__ == "__main__":
    checkins, epochs = from_command_line(__doc__, epochs=4)
    with TemporaryDirectory() as folder:
        config, (train, validation, test) = prepare(checkins, Path(folder), epochs=epochs)
        trainer = fit(config, NextPOISASRec(config, train.dataset), train, validation)
        print(accuracy(trainer, test))
