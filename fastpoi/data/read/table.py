"""What every kind of source offers the reader."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fastpoi.data.read.cells import as_text, has_text
from fastpoi.errors import InputError

MAX_ROWS = 200_000_000
MAX_COLUMNS = 1_000
SAMPLE_ROWS = 100


def check_size(rows: int, columns: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"more than {MAX_ROWS:,} rows, which is the limit; keep one city or a shorter period")
    if columns > MAX_COLUMNS:
        raise InputError(f"more than {MAX_COLUMNS:,} columns, which is the limit")


@dataclass(frozen=True)
class Batch:
    cells: dict[int, pa.Array]  # by column; at least those that were asked for
    lines: np.ndarray  # int64 [N] the line, or row, that each starts on, from 1
    ragged: Sequence[tuple[int, int, str]] = ()  # line, fields and text of the rows with too few or too many fields


class Table(ABC):
    names: list[str]
    layout: str | None = None  # the title of a layout with no header
    passed_over: Sequence[str] = ()  # titles and notes above the table
    position = "row"  # what `Batch.lines` counts

    @abstractmethod
    def sample(self, column: int) -> list[str]:
        """A column's first cells, as text; empty where one is missing."""

    @abstractmethod
    def batches(self, columns: Collection[int]) -> Iterator[Batch]:
        """All rows, from the start each time it is called."""

    def is_blank(self, column: int) -> bool:
        """Whether the table has rows, and none has anything in the column."""
        if not (sample := self.sample(column)) or any(sample):
            return False
        return not any(has_text(as_text(batch.cells[column])).any() for batch in self.batches([column]))
