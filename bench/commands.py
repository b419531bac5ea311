"""Running the command line as a user does."""

import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple


class Finished(NamedTuple):
    output: str
    seconds: float
    peak_mb: float


def python(*words: object, threads: int | None = None) -> Finished:
    """A fresh interpreter, from its start to its exit. Linux only, for the unit of the peak."""
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as notices:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, words)], stdout=out, stderr=notices, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        out.seek(0)
        notices.seek(0)
        if status:
            raise RuntimeError(f"{words} failed:\n{notices.read()}")
        return Finished(out.read(), round(seconds, 2), round(usage.ru_maxrss * 1024 / 1e6))


def fastpoi(*words: object, threads: int | None = None) -> Finished:
    return python("-m", "fastpoi", *words, threads=threads)
