"""Pictures of a run, as PNG files. Nothing is fetched: the map has no background tiles."""

import os
import re
import warnings
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib

from fastpoi.files import write_atomically
from fastpoi.plots.learning import curves_figure, training_figure
from fastpoi.plots.user import user_figure
from fastpoi.runs.run import Moment, Run

# A name with dollar signs in a user's file is text, not a formula.
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "axes.spines.top": False, "axes.spines.right": False}


def plot_run(
    run: Run, user: Any = None, *, at: Moment | None = None, out: str | os.PathLike[str] | None = None
) -> list[Path]:
    """Write training.png and curves.png, or with `user` that user's picture, to `out` (by default RUN/plots)."""
    folder = run.folder.path / "plots" if out is None else Path(out).expanduser()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        if user is None:
            figures = {"training": training_figure(run), "curves": curves_figure(run)}
        else:
            figures = {f"user-{_file_name(str(user))}": user_figure(run, user, at)}
        folder.mkdir(parents=True, exist_ok=True)
        drawn = {folder / f"{name}.png": figure for name, figure in figures.items() if figure is not None}
        for path, figure in drawn.items():
            write_atomically(path, partial(figure.savefig, dpi=120), private=user is not None or out is None)
    return list(drawn)


def _file_name(text: str) -> str:
    """An id may hold a slash, so any that is changed gets a checksum, which keeps it apart from others."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", text)[:60]
    return safe if safe == text else f"{safe}-{zlib.crc32(text.encode(errors='replace')):08x}"
