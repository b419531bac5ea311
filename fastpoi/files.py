"""The one way that a file is written."""

import os
import shutil
import stat
from collections.abc import Callable
from pathlib import Path

PARTIAL = ".partial"


def write_atomically(path: Path, write: Callable[[Path], object], private: bool = True) -> None:
    """Have `write` fill a scratch file, and put it in place only once it is whole and on the disk.

    A file that is replaced keeps its permissions. A new one is for its owner alone if `private`.
    """
    # A folder, so that whatever a killed writer left, under any name, is cleared by the next write.
    scratch = path.with_name(f".{path.name}{PARTIAL}")
    draft = scratch / path.name
    try:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(0o700)
        write(draft)
        _sync(draft)
        if path.exists() or private:
            draft.chmod(stat.S_IMODE(path.stat().st_mode) if path.exists() else 0o600)
        os.replace(draft, path)
        _sync(path.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
