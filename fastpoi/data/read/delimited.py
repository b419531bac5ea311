"""CSV, TSV and their kin: find the separator and the header, then parse a block at a time, keeping line numbers."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fastpoi.data.options import ReadOptions
from fastpoi.data.read.columns import CHECKIN_ROLES, Layout, column_setting, fits, known_names
from fastpoi.data.read.table import SAMPLE_ROWS, Batch, Table, check_size
from fastpoi.data.text import quoted
from fastpoi.errors import InputError

MAX_LINE_BYTES = 100_000
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, csv.Error)
_BLOCK_CHARACTERS = 1 << 24
_EVEN_ROWS, _EVEN_WIDTH = 50, 10
_SEPARATORS = "\t,;|"
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": pa.input_stream}


Opener = Callable[[], AbstractContextManager[IO[bytes]]]


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    if path.suffix.lower() != ".zip":
        with _OPENERS.get(path.suffix.lower(), io.FileIO)(path) as file:
            yield file
        return
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        if len(members) != 1 or archive.getinfo(members[0]).flag_bits & 1:
            raise InputError("an archive must hold one file, with no password; unpack it first")
        with archive.open(members[0]) as file:
            yield file


@contextmanager
def open_text(opener: Opener, encoding: str | None, errors: str = "strict") -> Iterator[IO[str]]:
    with opener() as raw:
        try:
            text = io.TextIOWrapper(raw, encoding or "utf-8-sig", errors)
        except LookupError:
            raise InputError(f"unknown encoding {quoted(encoding)}") from None
        yield text


def _require_text(start: str, encoding: str | None) -> None:
    """Control characters mean UTF-16 where most are single zeros between letters, and otherwise no text at all."""
    start = start[:2000].strip("\x00")
    controls = len(re.findall("[\x00-\x08\x0e-\x19\x1c-\x1f]", start))
    if len(re.findall("[\t -~]\x00[\t -~]\x00", start[:200])) > min(len(start), 200) / 10:
        raise UnicodeDecodeError(encoding or "utf-8", b"", 0, 0, "")
    if controls > len(start) / 50 or "\x00" in start.partition("\n")[0].strip("\x00"):
        raise InputError("a binary file of a kind that is not read; save it as CSV, Parquet, JSON lines or .xlsx")


def _too_long(line: int) -> InputError:
    return InputError(f"line {line:,} is longer than {MAX_LINE_BYTES:,} bytes, which is the limit")


def _split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _unquoted(cells: pa.Array) -> pa.Array:
    inner = pc.replace_substring(pc.utf8_slice_codeunits(cells, 1, -1), '""', '"')
    return pc.if_else(pc.match_substring_regex(cells, '^"(?:[^"]|"")*"$'), inner, cells)


class DelimitedTable(Table):
    position = "line"

    def __init__(
        self, opener: Opener, size: int, options: ReadOptions, layouts: Sequence[Layout], encoding: str | None
    ) -> None:
        self._opener, self._encoding = opener, encoding
        # The layout says what the encoding is, so the first look must do without it.
        with open_text(opener, encoding or "utf-8", "replace") as file:
            start = file.read(3 * MAX_LINE_BYTES)
        _require_text(start, encoding)
        head = start.split("\n")[:SAMPLE_ROWS]
        for number, line in enumerate(head, 1):
            if len(line) > MAX_LINE_BYTES:
                raise _too_long(number)
        if head[0].startswith("\ufeff"):  # saved again by an editor, so no longer in its publisher's encoding
            head[0], self._encoding = head[0][1:], encoding or "utf-8-sig"
        filled = [line for line in head if line.strip()]
        marks = [mark for mark in _SEPARATORS if any(mark in line for line in filled)]
        # Names and times hold spaces, so a space is the separator only where nothing else can be.
        if not any(2 * sum(mark in line for line in filled) > len(filled) for mark in marks):
            marks.append(" ")
        rows = {mark: [_split(line, mark) for line in head] for mark in marks}
        # The file's size refuses one far past the limit before any of it is parsed.
        least_rows = size // (4 * max(map(len, head)) + 4) if filled else 0
        check_size(least_rows, min(max(map(len, split)) for split in rows.values()))
        self._separator, self._skip, self.names = self._find_header(rows, options) or self._find_layout(
            rows, options, layouts
        )
        self._rows = [row for row in rows[self._separator][self._skip :] if any(row)]
        self._spaced = self._separator + " " in head[max(self._skip - 1, 0)]
        self.passed_over = [line for line in head[: max(self._skip - (not self.layout), 0)] if re.search(r"\w", line)]
        # Some programs end every row with separators, but not the header.
        if self._rows and not any(cell for row in self._rows[:10] for cell in row[len(self.names) :]):
            self.names += [""] * (min(map(len, self._rows[:10])) - len(self.names))
        check_size(0, len(self.names))

    def _find_header(self, rows: dict[str, list[list[str]]], options: ReadOptions) -> tuple[str, int, list[str]] | None:
        """The first of the rows that name the most roles. Titles and notes above it are passed over."""
        best, found = 1, None
        for mark, split in rows.items():
            for number, row in enumerate(split):
                # A row of data has digits, where a header has few.
                if len(row) > best and sum(cell[:1].isdigit() for cell in row) < len(row) - best:
                    score = known_names(row[:1000], options)
                    if score > best:
                        best, found = score, (mark, number + 1, row)
        return found

    def _find_layout(
        self, rows: dict[str, list[list[str]]], options: ReadOptions, layouts: Sequence[Layout]
    ) -> tuple[str, int, list[str]]:
        """A known layout, or else columns known by their numbers, with the separator that gives the most of them."""
        numbered = any((column_setting(options, role) or "").isdecimal() for role in CHECKIN_ROLES)
        for mark, split in rows.items():
            filled = [row for row in split if any(row)]
            for layout in () if numbered else layouts:
                if 2 * sum(fits(layout, row) for row in filled) > len(filled):
                    # A title has a cell or two. Anything fuller is a row, and is counted if it is a bad one.
                    first = next(n for n, row in enumerate(split) if sum(map(bool, row)) > 2 or fits(layout, row))
                    # A header in other words may stand for another order of the columns.
                    if not re.search(r"\d", "".join(split[first])):
                        return mark, first + 1, split[first]
                    self.layout, self._encoding = layout.title, self._encoding or layout.encoding
                    return mark, first, list(layout.names)
        widths = {mark: [len(row) for row in split if any(row)] or [0] for mark, split in rows.items()}
        usual = {mark: max(set(counts), key=counts.count) for mark, counts in widths.items()}
        mark = max(usual, key=lambda mark: (usual[mark] > 1, mark == "\t", mark != " ", usual[mark]))
        first = next((number for number, row in enumerate(rows[mark]) if any(row) and len(row) == usual[mark]), 0)
        row = rows[mark][first]
        # Check-ins have numbers in every row. A table with no layouts to try is all words, so its header must be known.
        if any(row) and not any(cell[:1].isdigit() for cell in row) and (layouts or known_names(row, options)):
            return mark, first + 1, row
        return mark, 0, [str(number + 1) for number in range(usual[mark])]

    def sample(self, column: int) -> list[str]:
        return [row[column] for row in self._rows if column < len(row)]

    def batches(self, columns: Collection[int]) -> Iterator[Batch]:
        with open_text(self._opener, self._encoding) as file:
            for _ in range(self._skip):
                file.readline()
            line = self._skip + 1
            while self.names and (block := self._read_block(file)):
                finished = block.endswith(b"\n")
                block += b"" if finished else b"\n"
                ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
                lengths = np.diff(ends, prepend=-1) - 1
                if lengths.max() > MAX_LINE_BYTES:
                    raise _too_long(line + int(np.argmax(lengths > MAX_LINE_BYTES)))
                check_size(line + len(ends) - 1 - self._skip, 0)
                if lengths.any():
                    batch = self._parse(block, line, np.flatnonzero(lengths))
                    yield batch if finished else self._without_cut_cell(batch, line + len(ends) - 1)
                line += len(ends)

    def _read_block(self, file: IO[str]) -> bytes:
        """Whole lines, ending outside quotes if they close soon."""
        parts = [file.read(_BLOCK_CHARACTERS), file.readline(MAX_LINE_BYTES + 1)]
        quotes, extra = parts[0].count('"') + parts[1].count('"'), 0
        while quotes % 2 and extra < MAX_LINE_BYTES and parts[-1].endswith("\n"):
            parts.append(file.readline(MAX_LINE_BYTES + 1))
            quotes, extra = quotes + parts[-1].count('"'), extra + len(parts[-1])
        text = "".join(parts)
        if self._spaced:  # Arrow sees a quote only straight after the separator
            text = text.replace(f'{self._separator} "', f'{self._separator}"')
        return text.encode()

    def _parse(self, block: bytes, first_line: int, filled: np.ndarray, quoting: bool = True) -> Batch:
        """`filled` are the block's lines that are not empty, counted from 0."""
        ragged: list[Any] = []

        def set_aside(row: Any) -> str:
            ragged.append(row)
            return "skip"

        names = [str(i) for i in range(len(self.names))]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=self._separator,
                quote_char=quoting and '"',
                newlines_in_values=True,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )
        cells = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
        if not quoting:
            cells = [_unquoted(column) for column in cells]
        elif len(table) < len(filled) and b'"' in block:
            # Many programs write tab-separated text with no quoting, so that a quote mark is just a character.
            literal = self._parse(block, first_line, filled, quoting=False)
            if not literal.ragged:
                return literal
        whole = np.ones(len(table) + len(ragged), bool)
        whole[[row.number - 1 for row in ragged]] = False
        lines = first_line + filled if len(whole) == len(filled) else self._row_starts(block, first_line, len(whole))
        misfits = [
            (line, row.actual_columns, row.text.rstrip("\n"))
            for line, row in zip(lines[~whole].tolist(), ragged, strict=True)
            if row.text.strip(self._separator + " \t\n\x00\x1a" + '"' * quoting)
        ]
        return Batch(dict(enumerate(cells)), lines[whole], misfits)

    def _row_starts(self, block: bytes, first_line: int, rows: int) -> np.ndarray:
        """The line that each row starts on, when quoted cells hold line breaks.

        Arrow lets a stray quote swallow the rows after it; the standard library's strict parser notices.
        """
        lines = block.decode().split("\n")
        reader = csv.reader((line + "\n" for line in lines), delimiter=self._separator, strict=True)
        starts = []
        while True:
            start = reader.line_num
            try:
                if next(reader):
                    starts.append(start)
                spanned = lines[start : reader.line_num]
                if sum(line.count(self._separator) >= len(self.names) - 1 for line in spanned) > 1:
                    raise csv.Error
            except StopIteration:
                break
            except csv.Error:
                if reader.line_num > start + 1:
                    raise InputError(
                        f"line {first_line + start:,} opens a quote and does not close it in that row"
                    ) from None
                starts.append(start)
        if len(starts) != rows:
            raise InputError(f"the quotes do not pair up, somewhere after line {first_line:,}")
        return first_line + np.array(starts)

    def _without_cut_cell(self, batch: Batch, last_line: int) -> Batch:
        """A file with no final line end may be cut inside its last cell. That shows in a column of long, even cells."""
        widths = pc.binary_length(batch.cells[len(self.names) - 1]).to_numpy()
        even = len(widths) > _EVEN_ROWS and widths[0] >= _EVEN_WIDTH and (widths[:-1] == widths[0]).all()
        if not (even and widths[-1] < widths[0] and batch.lines[-1] == last_line):
            return batch
        text = self._separator.join(column[-1].as_py() for column in batch.cells.values())
        cells = {i: column[:-1] for i, column in batch.cells.items()}
        return Batch(cells, batch.lines[:-1], [*batch.ragged, (last_line, len(self.names) - 1, text)])
