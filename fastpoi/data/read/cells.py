"""A column of cells to text, numbers or numbered labels."""

import unicodedata
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastpoi.data.text import quoted
from fastpoi.errors import InputError

_NUMBER = r"^[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?$"
_ROUNDED = r"^-?(?:\d(?:[.,]\d+)?[eE]\+[1-9]\d+|\d{16,}\.0+)$"
_BLANKS = " \t\r\n\x00\u00a0\u200b\u3000\ufeff"


def is_number(cells: pa.Array) -> bool:
    return pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type)


def as_text(cells: pa.Array) -> pa.Array:
    """Trimmed text, empty where a cell is missing."""
    if pa.types.is_floating(cells.type):
        # pandas turns whole numbers into floats beside a missing value, and the id 7.0 is 7.
        values = as_numbers(cells)
        whole = (values == np.floor(values)) & (np.abs(values) < 2**63)
        integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
        cells = pc.if_else(whole, integers, pa.array(values, from_pandas=True).cast(pa.string()))
    text = pc.utf8_trim(cells.cast(pa.string()), _BLANKS)
    return text.fill_null("") if text.null_count else text


def has_text(text: pa.Array) -> np.ndarray:
    return pc.binary_length(text).to_numpy() > 0


def normalized(text: pa.Array, form: str = "NFC") -> pa.Array:
    """One spelling for an accent, however a keyboard stored it. Arrow's own kernel does not compose."""
    plain = pc.string_is_ascii(text)
    if plain.false_count == 0:
        return text
    accented = pc.invert(plain)
    spellings = [unicodedata.normalize(form, value) for value in text.filter(accented).to_pylist()]  # type: ignore[arg-type]
    return pc.replace_with_mask(text, accented, pa.array(spellings, pa.string()))


def clean_id(value: object) -> str:
    """An id that was typed, spelled as the reader spells the ids of a file."""
    value = value.as_py() if isinstance(value, pa.Scalar) else value
    plain = isinstance(value, str | bytes | float | np.floating)
    return id_text(pa.array([value if plain else str(value)]))[0].as_py()


def id_text(cells: pa.Array) -> pa.Array:
    """`as_text` in NFC, with whole numbers as integers: a column that pandas saved beside a gap has 7.0 for 7."""
    text = normalized(as_text(cells))
    dotted = pc.or_(pc.ends_with(text, ".0"), pc.ends_with(text, ".00"))
    return pc.replace_substring_regex(text, r"^(-?(?:0|[1-9]\d*))\.0+$", r"\1") if dotted.true_count else text


def require_exact_ids(kind: str, cells: pa.Array) -> None:
    """Refuse ids that floating point or a spreadsheet has rounded, which merges them."""
    if pa.types.is_floating(cells.type):
        exact = 2.0 ** (np.finfo(cells.type.to_pandas_dtype()).nmant + 1)
        rounded = cells.filter(np.abs(as_numbers(cells)) >= exact)
    elif is_number(cells):
        return
    else:
        text = as_text(cells)
        rounded = text.filter(pc.match_substring_regex(text, _ROUNDED))
        rounded = rounded.filter(
            (np.abs(as_numbers(rounded)) >= 2.0**53) | pc.match_substring(rounded, "+").to_numpy(False)
        )
    if len(rounded):
        raise InputError(
            f"the {kind} id {quoted(rounded[0].as_py())} was rounded as a floating-point number, which merges ids; "
            "export the ids as text or as integers"
        )


def as_numbers(cells: pa.Array) -> np.ndarray:
    """float64, NaN where a cell holds no number. A comma is a decimal mark: no coordinate or time groups digits."""
    if not is_number(cells):
        cells = cells.cast(pa.string())
    try:
        numbers = cells.cast(pa.float64(), safe=False)
    except pa.ArrowInvalid:
        text = pc.replace_substring(normalized(as_text(cells), "NFKC"), "\N{MINUS SIGN}", "-")
        text = pc.replace_substring(text, ",", ".")
        numbers = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None).cast(pa.float64())
    return numbers.to_numpy(zero_copy_only=False)


@dataclass(frozen=True)
class Labels:
    """A text column as numbers."""

    codes: np.ndarray  # int32 [N] index into values, -1 for an empty cell
    values: pa.Array  # text; distinct and in order only after `merge_labels`

    def __getitem__(self, rows: np.ndarray) -> "Labels":
        return Labels(self.codes[rows], self.values)


def look_up(table: np.ndarray, codes: np.ndarray, missing: float = -1) -> np.ndarray:
    """`table[codes]`, with `missing` for the code -1."""
    return np.concatenate([table, np.full((1, *table.shape[1:]), missing, table.dtype)])[codes]


def as_labels(cells: pa.Array, ids_of: str | None = None) -> Labels:
    """`ids_of` names what the cells identify, if they must be exact."""
    if pa.types.is_null(cells.type):
        cells = cells.cast(pa.string())
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    if ids_of is not None:
        require_exact_ids(ids_of, encoded.dictionary)
    values = id_text(encoded.dictionary)
    codes = encoded.indices.to_numpy()
    filled = has_text(values)
    return Labels(codes if filled.all() else np.where(filled[codes], codes, np.int32(-1)), values)


def used_labels(labels: Labels) -> Labels:
    """Drop the values that no row has, keeping the order of the rest."""
    used = np.zeros(len(labels.values) + 1, bool)
    used[labels.codes] = True
    used = used[:-1]
    if used.all():
        return labels
    return Labels(look_up(np.cumsum(used, dtype=np.int32) - 1, labels.codes), labels.values.filter(used))


def merge_labels(parts: list[Labels]) -> Labels:
    """Join the parts of a column, and number its values in their order as text."""
    parts = [used_labels(part) for part in parts]
    encoded = pc.dictionary_encode(pa.chunked_array([part.values for part in parts], pa.string())).combine_chunks()
    order = pc.sort_indices(encoded.dictionary).to_numpy()
    rank = np.empty(len(order), np.int32)
    rank[order] = np.arange(len(order))
    tables = np.split(rank[encoded.indices.to_numpy()], np.cumsum([len(part.values) for part in parts[:-1]], dtype=int))
    codes = [look_up(table, part.codes) for table, part in zip(tables, parts, strict=False)]
    return Labels(np.concatenate([np.empty(0, np.int32), *codes]), encoded.dictionary.take(order))
