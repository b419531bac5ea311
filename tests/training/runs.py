"""Training in this process and in others, and comparing what it stored."""

import os
import subprocess
import sys

import numpy as np

import fastpoi
from fastpoi.runs.folder import CHECKPOINT, RunFolder
from tests.cities import SMALL, as_flags


def train(checkins, out, **settings):
    return fastpoi.train(checkins, out, verbose=False, **{"device": "cpu"} | SMALL | settings)


def start(file, out, *flags, launcher=(), **options):
    command = [sys.executable, *launcher, "-m", "fastpoi", "train", file, "--out", out, "--device", "cpu"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        [*command, *as_flags(SMALL), *flags], stderr=subprocess.PIPE, text=True, env=environment, **options
    )


def differences(first, second, name=CHECKPOINT):
    """The names of the arrays that differ in any bit."""
    a, b = (RunFolder(path).load(name)[0] for path in (first, second))
    return [key for key in a.keys() | b.keys() if not np.array_equal(a[key], b[key])]
