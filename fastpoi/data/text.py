"""Text from a user's file, made safe for a terminal and for a spreadsheet."""

import re
from typing import overload

import pyarrow as pa
import pyarrow.compute as pc

# C0 and C1 controls, line separators, and the marks that reorder text on screen.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FORMULA = r"^(?:[\t\r\n]|[ \t\r\n]*[=+@-])"
_NUMBER = r"^ *[+-]?(?:[0-9]+[.,]?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?$"


def terminal_text(text: str) -> str:
    """Spell out control characters, so that a name can neither move the cursor nor start a new line."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def quoted(value: object, limit: int = 60) -> str:
    """A cell or a name as a message shows it: short, and on one line."""
    text = str(value)
    return "'" + terminal_text(text[:limit]) + ("...'" if len(text) > limit else "'")


@overload
def spreadsheet_text(cells: str) -> str: ...
@overload
def spreadsheet_text(cells: pa.Array | pa.ChunkedArray) -> pa.Array: ...
def spreadsheet_text(cells: str | pa.Array | pa.ChunkedArray) -> str | pa.Array:
    """Put an apostrophe before a cell, or each cell of a text array, that a spreadsheet would run as a formula."""
    if isinstance(cells, str):
        return "'" + cells if re.match(_FORMULA, cells) and not re.fullmatch(_NUMBER, cells) else cells
    risky = pc.and_not(pc.match_substring_regex(cells, _FORMULA), pc.match_substring_regex(cells, _NUMBER))
    return pc.if_else(risky, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)
