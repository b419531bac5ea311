"""A DataFrame, a Parquet file or a text file as batches of cells."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fastpoi.data.columns import Layout
from fastpoi.data.delimited import READ_ERRORS, DelimitedTable
from fastpoi.data.options import ReadOptions
from fastpoi.data.table import SAMPLE_ROWS, Batch, Table, check_size
from fastpoi.data.text import terminal_text
from fastpoi.errors import InputError

Source: TypeAlias = str | PathLike[str] | pd.DataFrame | pa.Table
_BATCH_ROWS = 1 << 20
_OTHER_FORMATS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".json", ".jsonl", ".geojson", ".pkl", ".feather")


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Name the source in every complaint about it, and make complaints of what the libraries raise."""
    name = terminal_text(str(source)) if isinstance(source, str | PathLike) else "the table"
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except UnicodeError as error:
        if getattr(error, "reason", "") == "unexpected end of data":
            raise InputError(f"{name}: it is cut off inside a character; delete its last line") from None
        raise InputError(
            f"{name}: not text in the expected encoding; save it as UTF-8, "
            "or name its encoding, as in --set encoding=cp1252 or --set encoding=utf-16"
        ) from None
    except (*READ_ERRORS, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
        raise InputError(f"{name}: cannot be read: {terminal_text(reason)}") from None


def existing_file(source: object) -> Path:
    if not isinstance(source, str | PathLike):
        raise InputError(f"expected a path or a pandas DataFrame, not {type(source).__name__}")
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError("a folder or a pipe, not a file" if path.exists() else "no such file")
    return path


def open_table(source: Source, options: ReadOptions, layouts: Sequence[Layout]) -> Table:
    """`layouts` are tried on a text file with no header."""
    if isinstance(source, pa.Table):
        source = source.to_pandas(types_mapper=pd.ArrowDtype)
    if isinstance(source, pd.DataFrame):
        return FrameTable(source)
    path = existing_file(source)
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"{path.suffix.lower()} files are not read as tables; save it as CSV (UTF-8) or Parquet")
    with path.open("rb") as file:
        parquet = file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"
    return ParquetTable(path) if parquet else DelimitedTable(path, options, layouts)


def _plain(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells


class FrameTable(Table):
    def __init__(self, frame: pd.DataFrame) -> None:
        if any(name is not None and name not in frame.columns for name in frame.index.names):
            frame = frame.reset_index(allow_duplicates=True)
        check_size(*frame.shape)
        self.names = [str(name) for name in frame.columns]
        self._rows = len(frame)
        self._columns = [column for _, column in frame.items()]

    def sample(self, column: int) -> list[str]:
        return [str(cell).strip() for cell in self._columns[column].array[:SAMPLE_ROWS]]

    def batches(self, columns: Collection[int]) -> Iterator[Batch]:
        for start in range(0, self._rows, _BATCH_ROWS):
            stop = min(start + _BATCH_ROWS, self._rows)
            whole = stop - start == self._rows
            series = {i: self._columns[i] if whole else self._columns[i].iloc[start:stop] for i in columns}
            yield Batch({i: self._convert(column) for i, column in series.items()}, np.arange(start, stop) + 1)

    @staticmethod
    def _convert(column: pd.Series) -> pa.Array:
        # Arrow gives a column of datetime objects the zone of the first one, so objects go through their text.
        if column.dtype != object:
            return _plain(pa.array(column, from_pandas=True))
        return _plain(pa.array(column.astype("string"), from_pandas=True))


class ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        self._path = path
        with pq.ParquetFile(path) as file:
            self.names = file.schema_arrow.names
            check_size(file.metadata.num_rows, len(self.names))

    def sample(self, column: int) -> list[str]:
        with pq.ParquetFile(self._path) as file:
            first = next(file.iter_batches(SAMPLE_ROWS, columns=[self.names[column]]), None)
        return [] if first is None else [str(cell).strip() for cell in first[0].to_pylist()]

    def batches(self, columns: Collection[int]) -> Iterator[Batch]:
        start = 1
        with pq.ParquetFile(self._path) as file:
            for batch in file.iter_batches(_BATCH_ROWS, columns=list({self.names[i] for i in columns})):
                cells = {i: _plain(batch[self.names[i]]) for i in columns}
                yield Batch(cells, np.arange(start, start + len(batch)))
                start += len(batch)
