"""A frame, a file or a folder as batches of cells."""

import csv
import io
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds

from fastpoi.data.options import ReadOptions
from fastpoi.data.read.columns import Layout, known_names, listed
from fastpoi.data.read.delimited import READ_ERRORS, DelimitedTable, open_bytes, open_text
from fastpoi.data.read.table import SAMPLE_ROWS, Batch, Table, check_size
from fastpoi.data.text import terminal_text
from fastpoi.errors import InputError

# Or any table that offers Arrow's stream, as polars' does.
Source: TypeAlias = str | PathLike[str] | pd.DataFrame | pa.Table
_BATCH_ROWS = 1 << 20
_SPREADSHEETS, _JSON = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}, {".json", ".jsonl", ".ndjson"}
_NOT_RECORDS = "neither JSON with one object a line, nor a list of objects"
_OTHER_FORMATS = {".numbers", ".geojson", ".pkl", ".pickle", ".pdf", ".docx", ".npz"}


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
    except MemoryError:
        raise
    except (*READ_ERRORS, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
        raise InputError(f"{name}: cannot be read: {terminal_text(reason)}") from None


def existing_file(source: object) -> Path:
    if not isinstance(source, str | PathLike):
        raise InputError(f"expected a path, or a pandas, polars or Arrow table, not {type(source).__name__}")
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError("a pipe, or a folder with no .parquet file" if path.exists() else "no such file")
    return path


def open_table(source: Any, options: ReadOptions, layouts: Sequence[Layout]) -> Table:
    """`layouts` are tried on a text file with no header."""
    if isinstance(source, pd.DataFrame):
        return FrameTable(source)
    if hasattr(source, "__arrow_c_stream__"):
        return ArrowTable(ds.dataset(pa.table(source)))
    if isinstance(source, str | PathLike) and (files := sorted(Path(source).expanduser().rglob("*.parquet"))):
        return _open_folder(Path(source).expanduser(), files)
    path = existing_file(source)
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(f"{suffix} files are not read as tables; save it as CSV (UTF-8) or Parquet")
    with path.open("rb") as file:
        if file.read(4) == b"PAR1" or suffix == ".parquet":
            return ArrowTable(ds.dataset(path, format="parquet"))
    if suffix in (".feather", ".arrow"):
        return ArrowTable(ds.dataset(path, format="feather"))
    if _JSON & set(map(str.lower, path.suffixes[-2:])):
        return _open_json(path, options)
    if suffix in _SPREADSHEETS:
        text = _sheet_text(path, options)
        return DelimitedTable(lambda: io.BytesIO(text), len(text), options, layouts, encoding="utf-8")
    return DelimitedTable(partial(open_bytes, path), path.stat().st_size, options, layouts, options.encoding)


def _open_folder(path: Path, files: list[Path]) -> Table:
    """Folders named NAME=VALUE give columns, which stay text so that an id keeps its zeros."""
    files = [file for file in files if not any(part[0] in "._" for part in file.relative_to(path).parts)]
    names = dict.fromkeys(
        part.partition("=")[0] for file in files for part in file.relative_to(path).parts[:-1] if "=" in part
    )
    keys = pa.schema([(name, pa.string()) for name in names])
    paths = [str(file) for file in files if file.is_file()]
    if not paths:
        raise InputError("a folder with no .parquet file")
    stored = pa.unify_schemas([ds.dataset(file).schema for file in paths], promote_options="permissive")
    schema = pa.schema([*stored, *(key for key in keys if key.name not in stored.names)])
    partitions = ds.partitioning(pa.schema([schema.field(name) for name in names]), flavor="hive")
    return ArrowTable(ds.dataset(paths, schema, "parquet", partitioning=partitions, partition_base_dir=str(path)))


def _open_json(path: Path, options: ReadOptions) -> Table:
    """One object a line, or a list of objects. Values stay objects, so that no long id passes through a float."""
    with open_text(partial(open_bytes, path), options.encoding) as file:
        lines = filter(str.strip, file)
        first = next(lines, "[]")
        try:
            records = (
                json.loads(first + file.read())
                if first.lstrip()[0] == "["
                else [*map(json.loads, chain([first], lines))]
            )
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{_NOT_RECORDS}: {error}") from None
    if not all(isinstance(record, dict) for record in records):
        raise InputError(_NOT_RECORDS)
    return FrameTable(pd.DataFrame(records, dtype=object))


def _sheet_text(path: Path, options: ReadOptions) -> bytes:
    """The sheet that has a header, as tab-separated text, so that it is read as its export would be."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            sheets = {
                name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(False)
                for name in book.sheet_names
            }
    except CalamineError as error:
        raise InputError(f"not a spreadsheet that can be read: {error}") from None
    scores = {
        name: max(known_names(list(map(str, row)), options) for row in rows[:SAMPLE_ROWS])
        for name, rows in sheets.items()
        if rows
    }
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise InputError(f"several sheets could be the table: {listed(best)}; save one in a file of its own")
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows(map(_cell_text, row) for name in best for row in sheets[name])
    return text.getvalue().encode(errors="replace")


def _cell_text(cell: object) -> object:
    """A spreadsheet keeps 15 digits, so a longer number is written as what it is: rounded."""
    if isinstance(cell, float | int) and not isinstance(cell, bool) and cell % 1 == 0:
        return int(cell) if abs(cell) < 1e15 else f"{cell:.16e}"
    return cell


def _plain(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    """In a type that Arrow's kernels take. Of a list, such as one of categories, the first item counts."""
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    if pa.types.is_dictionary(cells.type):
        return _plain(cells.dictionary).take(cells.indices)
    if pa.types.is_nested(cells.type) or isinstance(cells.type, pa.BaseExtensionType):
        return _object_text(pd.Series(cells.to_pylist(), dtype=object))
    return cells.cast(pa.string()) if pa.types.is_string_view(cells.type) else cells


def _object_text(column: pd.Series) -> pa.Array:
    if not pd.api.types.infer_dtype(column).startswith("string"):
        column = pd.Series([_first(x) if isinstance(x, list | tuple | np.ndarray) else x for x in column], dtype=object)
    return _plain(pa.array(column.astype("string"), from_pandas=True))


def _first(items: Any) -> Any:
    """A pair of numbers is kept whole, as it is a point."""
    if len(items) == 2 and isinstance(items[0], float):
        return f"[{items[0]},{items[1]}]"
    return str(items[0]) if len(items) else None


class FrameTable(Table):
    def __init__(self, frame: pd.DataFrame) -> None:
        if any(name is not None and name not in frame.columns for name in frame.index.names):
            frame = frame.reset_index(allow_duplicates=True)
        check_size(*frame.shape)
        self.names = [str(name) for name in frame.columns]
        self._rows = len(frame)
        self._columns = [column for _, column in frame.items()]

    def sample(self, column: int) -> list[str]:
        cells = self._columns[column].array[:SAMPLE_ROWS]
        return ["" if missing else str(cell).strip() for cell, missing in zip(cells, cells.isna(), strict=True)]

    def batches(self, columns: Collection[int]) -> Iterator[Batch]:
        for start in range(0, self._rows, _BATCH_ROWS):
            stop = min(start + _BATCH_ROWS, self._rows)
            whole = stop - start == self._rows
            series = {i: self._columns[i] if whole else self._columns[i].iloc[start:stop] for i in columns}
            yield Batch({i: self._convert(column) for i, column in series.items()}, np.arange(start, stop) + 1)

    @staticmethod
    def _convert(column: pd.Series) -> pa.Array:
        # Arrow gives a column of datetime objects the zone of the first one, so objects go through their text.
        if column.dtype == object or column.dtype.name == "geometry":
            return _object_text(pd.Series(np.asarray(column, object), dtype=object))
        return _plain(pa.array(column, from_pandas=True))


class ArrowTable(Table):
    def __init__(self, dataset: ds.Dataset) -> None:
        self._dataset, self.names = dataset, dataset.schema.names
        check_size(dataset.count_rows(), len(self.names))

    def sample(self, column: int) -> list[str]:
        first = self._dataset.head(SAMPLE_ROWS, [self.names[column]], batch_readahead=0, fragment_readahead=0)
        return ["" if cell is None else str(cell).strip() for cell in _plain(first[0]).to_pylist()]

    def batches(self, columns: Collection[int]) -> Iterator[Batch]:
        start, names = 1, list({self.names[i] for i in columns})
        # One thread and no reading ahead, or Arrow decodes the file faster than it is used, and holds it all.
        options = {"use_threads": False, "batch_readahead": 0, "fragment_readahead": 0}
        for batch in self._dataset.to_batches(names, batch_size=_BATCH_ROWS, **options):
            yield Batch({i: _plain(batch[self.names[i]]) for i in columns}, np.arange(start, start + len(batch)))
            start += len(batch)
