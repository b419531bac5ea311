"""The run folder. Every file is replaced atomically and carries a checksum; none is a pickle.

run.json                the format version, the settings, and what was read
data.safetensors        the check-ins, POIs and split
skipped.csv             the rows that could not be used, if any
model.safetensors       the best weights so far, with the progress up to them
checkpoint.safetensors  all that a resumed run needs
"""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fastpoi import __version__
from fastpoi.config import Config
from fastpoi.errors import InputError

FORMAT = 1
DATA, MODEL, CHECKPOINT = "data.safetensors", "model.safetensors", "checkpoint.safetensors"
_SETTINGS, _LOCK, _PARTIAL = "run.json", ".lock", ".partial"
_DATA_FACTS = {"checksum", "split_notes", "usual_utc_offset_minutes", "date_order"}


def checksum(arrays: Mapping[str, np.ndarray], text: str = "") -> int:
    total = zlib.crc32(text.encode())
    for name in sorted(arrays):
        array = arrays[name]
        total = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), total)
        total = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, total)
    return total


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def has(self, name: str = _SETTINGS) -> bool:
        return (self.path / name).is_file()

    @contextmanager
    def claim(self, resume: bool) -> Iterator[None]:
        """Hold the folder for training. The system drops the lock when the process dies."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; give --out a new folder")
        created = not self.path.exists()
        if not created and not self.has() and {entry.name for entry in self.path.iterdir()} - {_LOCK, _PARTIAL}:
            raise InputError(f"{self.path} is not empty, and has no {_SETTINGS}; give --out a new folder")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / _LOCK, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"another process is training in {self.path}; wait, or give --out a new folder") from None
        try:
            if self.has() and not resume:
                raise InputError(f"{self.path} already holds a run; pass --resume to go on, or give --out a new folder")
            yield
        finally:
            lock.release()
            if created and not self.has():
                with suppress(OSError):
                    (self.path / _LOCK).unlink(missing_ok=True)
                    self.path.rmdir()

    def write(self, name: str, write: Callable[[Path], object]) -> None:
        """Have `write` fill a scratch file, and put it in place only once it is whole and on the disk."""
        # A folder, so that whatever a killed writer left, under any name, is cleared by the next write.
        scratch = self.path / _PARTIAL
        try:
            scratch.mkdir(exist_ok=True)
            write(scratch / name)
            (scratch / name).chmod(scratch.stat().st_mode & 0o666)  # safetensors ignores the umask
            _sync(scratch / name)
            os.replace(scratch / name, self.path / name)
            _sync(self.path)
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(
                f"cannot write {self.path / name}: {cause}. What was saved before is whole; make room and pass --resume"
            ) from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def write_settings(self, config: Config, data: dict[str, Any]) -> None:
        content = {"format": FORMAT, "fastpoi": __version__, "settings": asdict(config), "data": data}
        self.write(_SETTINGS, lambda path: path.write_text(json.dumps(content, indent=2) + "\n"))

    def read_settings(self) -> tuple[Config, dict[str, Any]]:
        """The settings, and what was recorded of the data."""
        if not self.has():
            raise InputError(f"{self.path} is not a run folder: it has no {_SETTINGS}")
        try:
            content = json.loads((self.path / _SETTINGS).read_bytes())
            if content["format"] <= FORMAT:
                settings, data = content["settings"], content["data"]
                if missing := (asdict(Config()).keys() - settings.keys()) | (_DATA_FACTS - data.keys()):
                    raise KeyError(", ".join(sorted(missing)))
                return Config.create(**settings), data
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self.damaged(_SETTINGS, repr(error)) from error
        raise InputError(
            f"{self.path} has format {content['format']}, and this fastpoi reads up to {FORMAT}; upgrade it"
        )

    def save(self, name: str, arrays: dict[str, np.ndarray], facts: dict[str, Any]) -> None:
        text = json.dumps(facts)
        metadata = {"facts": text, "checksum": str(checksum(arrays, text))}
        self.write(name, lambda path: save_file(arrays, path, metadata))

    def load(self, name: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        with self._open(name) as file:
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 - not a dict
            text, expected = file.metadata()["facts"], file.metadata()["checksum"]
        if expected != str(checksum(arrays, text)):
            raise self.damaged(name, "its checksum is wrong")
        return arrays, json.loads(text)

    def facts(self, name: str) -> dict[str, Any]:
        """What was saved beside the arrays, without reading those."""
        with self._open(name) as file:
            return json.loads(file.metadata()["facts"])

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        try:
            with safe_open(self.path / name, "numpy") as file:
                yield file
        except (FileNotFoundError, SafetensorError, TypeError, KeyError, ValueError) as error:
            raise self.damaged(name, str(error)) from error

    def damaged(self, name: str, cause: str) -> InputError:
        return InputError(f"{self.path / name} is damaged ({cause}); restore it from a copy, or train again")


def _sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
