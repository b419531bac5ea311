"""The examples' data: a check-in file, or a small synthetic city."""

import argparse

import numpy as np
import pandas as pd

from fastpoi.data.read import read_checkins
from fastpoi.data.synthetic import synthetic_city


def load_checkins(file: str | None = None) -> pd.DataFrame:
    """Rows by user and time: user_id, item_id, timestamp (Unix seconds), latitude and longitude."""
    checkins, _ = read_checkins(file or synthetic_city(pois=300, users=100, checkins=4000).to_pandas())
    lengths = np.diff(checkins.user_offsets)
    return pd.DataFrame(
        {
            "user_id": np.repeat(np.arange(len(lengths)), lengths),
            "item_id": checkins.poi.astype(np.int64),
            "timestamp": checkins.time,
            "latitude": checkins.coords[:, 0],
            "longitude": checkins.coords[:, 1],
        }
    )


def from_command_line(description: str | None, epochs: int) -> tuple[pd.DataFrame, int]:
    """The check-ins and the number of epochs that an example was asked for."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("file", nargs="?", help="check-ins; by default a synthetic city")
    parser.add_argument("--epochs", type=int, default=epochs)
    arguments = parser.parse_args()
    print(f"Data: {arguments.file or 'a synthetic city'}")
    return load_checkins(arguments.file), arguments.epochs
