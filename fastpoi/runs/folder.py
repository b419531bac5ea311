"""The run folder. Every file is private, is replaced atomically, and carries a checksum; none is a pickle.

run.json                the format version, the run's id, the settings, and what was read
data.safetensors        the check-ins, POIs and split
skipped.csv             the rows that could not be used, if any
model.safetensors       the best weights so far, with the progress up to them
checkpoint.safetensors  all that a resumed run needs
initial.safetensors     the first weights, in a run that started from another

Each file of arrays states its own format, so a run that is resumed by a later version changes over a file at a time.
"""

import json
import os
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fastpoi import __version__
from fastpoi.config import Config
from fastpoi.errors import InputError, OutOfMemoryError
from fastpoi.files import PARTIAL, write_atomically

FORMAT = 2
DATA, MODEL, CHECKPOINT = "data.safetensors", "model.safetensors", "checkpoint.safetensors"
INITIAL = "initial.safetensors"
SKIPPED, _SETTINGS, _LOCK = "skipped.csv", "run.json", ".lock"
_STARTING = ".starting"  # there until the first checkpoint, so that a deleted checkpoint can be told from none yet
_DATA_FACTS = {"checksum", "split_notes", "date_order"}


class Stored(NamedTuple):
    arrays: dict[str, np.ndarray]
    facts: dict[str, Any]
    format: int


def checksum(arrays: Mapping[str, np.ndarray], text: str = "") -> int:
    total = zlib.crc32(text.encode())
    for name in sorted(arrays):
        array = arrays[name]
        total = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), total)
        total = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, total)
    return total


def _seal(content: dict[str, Any]) -> int:
    return checksum({}, json.dumps({key: value for key, value in content.items() if key != "checksum"}, sort_keys=True))


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def has(self, name: str = _SETTINGS) -> bool:
        return (self.path / name).is_file()

    @contextmanager
    def claim(self, resume: bool) -> Iterator[None]:
        """Hold the folder for training. The system drops the lock when the process dies."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; give --out a new folder")
        created = not self.path.exists()
        names = () if created or self.has() else (entry.name for entry in self.path.iterdir())
        if any(name not in (_LOCK, _STARTING) and not name.endswith(PARTIAL) for name in names):
            raise InputError(f"{self.path} is not empty, and has no {_SETTINGS}; give --out a new folder")
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        lock = FileLock(self.path / _LOCK, timeout=0, mode=0o600)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"another process is training in {self.path}; wait, or give --out a new folder") from None
        new = not self.has()
        try:
            if not new and not resume:
                raise InputError(f"{self.path} already holds a run; pass --resume to go on, or give --out a new folder")
            self._check_resumable()
            yield
        except OutOfMemoryError:
            if new and not self.has(MODEL):  # so that the same command can be tried with lower settings
                for name in (
                    DATA,
                    INITIAL,
                    _SETTINGS,
                    _STARTING,
                    *(path.name for path in self.path.glob(f"*{SKIPPED}")),
                ):
                    (self.path / name).unlink(missing_ok=True)
            raise
        finally:
            lock.release()
            if created and not self.has():
                with suppress(OSError):
                    (self.path / _LOCK).unlink(missing_ok=True)
                    self.path.rmdir()

    def _check_resumable(self) -> None:
        if self.has(CHECKPOINT):
            self.load(MODEL)  # training may never write it again
            (self.path / _STARTING).unlink(missing_ok=True)
        elif self.has(MODEL) and not self.has(_STARTING):
            raise InputError(
                f"{self.path} has a model but no {CHECKPOINT}, so it cannot go on; restore that file, or train into a "
                "new folder. The model is unchanged"
            )

    def write(self, name: str, write: Callable[[Path], object]) -> None:
        try:
            write_atomically(self.path / name, write)
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(
                f"cannot write {self.path / name}: {cause}. What was saved before is whole; make room and pass --resume"
            ) from error

    def write_settings(self, config: Config, data: dict[str, Any]) -> None:
        past = self._content() if self.has() else {}
        # Files of format 1 carry no id, so the run names them by their checksums.
        adopted = [
            self._stated_checksum(name)
            for name in (DATA, MODEL, CHECKPOINT)
            if past.get("format") == 1 and self.has(name)
        ]
        content = {"format": FORMAT, "fastpoi": __version__, "id": past.get("id", uuid.uuid4().hex)}
        content |= {"adopted": past.get("adopted", adopted), "settings": asdict(config), "data": data}
        text = json.dumps(content | {"checksum": _seal(content)}, indent=2) + "\n"
        if not self.has(CHECKPOINT):
            (self.path / _STARTING).touch(0o600)
        self.write(_SETTINGS, lambda path: path.write_text(text))

    def _content(self) -> dict[str, Any]:
        if not self.has():
            raise InputError(f"{self.path} is not a run folder: it has no {_SETTINGS}")
        try:
            content = json.loads((self.path / _SETTINGS).read_bytes())
            newer = content["format"] > FORMAT
            if not newer and (missing := _DATA_FACTS - content["data"].keys()):
                raise KeyError(", ".join(sorted(missing)))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self.damaged(_SETTINGS, repr(error)) from error
        if newer:
            raise InputError(
                f"{self.path} has format {content['format']}, and this fastpoi reads up to {FORMAT}; upgrade it"
            )
        if (content["format"] != 1 or "id" in content) and content.get("checksum") != _seal(content):
            raise self.damaged(_SETTINGS, "it was edited; settings change only through train --resume")
        return content

    def read_settings(self) -> tuple[Config, dict[str, Any]]:
        """The settings, and what was recorded of the data. A setting that the run predates behaves as it did."""
        content = self._content()
        try:
            usual = Config(model=content["settings"]["model"])
            settings = usual.earlier_values() | content["settings"]
            if content["format"] == 1:  # it lists the settings of all models
                settings = {name: value for name, value in settings.items() if name in usual.names()}
            return Config(**settings), content["data"]
        except InputError as error:
            raise InputError(f"{self.path / _SETTINGS}: {error}. If a newer fastpoi wrote it, upgrade") from error
        except (KeyError, TypeError, AttributeError) as error:
            raise self.damaged(_SETTINGS, repr(error)) from error

    def save(self, name: str, arrays: dict[str, np.ndarray], facts: dict[str, Any]) -> None:
        text = json.dumps(facts)
        metadata = {"format": str(FORMAT), "id": self._content()["id"], "facts": text}
        self.write(name, lambda path: save_file(arrays, path, metadata | {"checksum": str(checksum(arrays, text))}))
        if name == CHECKPOINT:
            (self.path / _STARTING).unlink(missing_ok=True)

    def load(self, name: str) -> Stored:
        with self._open(name) as file:
            metadata = self._own(name, file.metadata())
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 - not a dict
            if metadata["checksum"] != str(checksum(arrays, metadata["facts"])):
                raise self.damaged(name, "its checksum is wrong")
            return Stored(arrays, json.loads(metadata["facts"]), int(metadata.get("format", 1)))

    def facts(self, name: str) -> dict[str, Any]:
        """What was saved beside the arrays, without reading those."""
        with self._open(name) as file:
            return json.loads(self._own(name, file.metadata())["facts"])

    def _stated_checksum(self, name: str) -> str:
        with self._open(name) as file:
            return file.metadata()["checksum"]

    def _own(self, name: str, metadata: dict[str, str]) -> dict[str, str]:
        content = self._content()
        if metadata.get("id") != content.get("id") and metadata["checksum"] not in content.get("adopted", ()):
            raise self.damaged(name, "it belongs to another run")
        return metadata

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        try:
            with safe_open(self.path / name, "numpy") as file:
                yield file
        except InputError:
            raise
        except (FileNotFoundError, SafetensorError, TypeError, KeyError, ValueError, AttributeError) as error:
            raise self.damaged(name, str(error)) from error

    def damaged(self, name: str, cause: str) -> InputError:
        return InputError(f"{self.path / name} is damaged ({cause}); restore it from a copy, or train again")

    def misfit(self, name: str, own_encoder: bool, error: Exception) -> InputError:
        """The error for weights that do not fit the model."""
        if not own_encoder:
            return self.damaged(name, "its weights do not fit the settings and the data")
        detail = " ".join(str(error).split())[:300]
        return InputError(f"the encoder is not the one that {self.path} was trained with; pass that one. {detail}")
