"""Notices and progress bars, on standard error."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from fastpoi.data.text import terminal_text


class Display:
    def __init__(self, verbose: bool) -> None:
        self.console = Console(
            stderr=True, quiet=not verbose, markup=False, emoji=False, highlight=False, soft_wrap=True
        )

    def say(self, line: str) -> None:
        self.console.print(terminal_text(line))

    def warn(self, line: str) -> None:
        """Shown even where notices are not."""
        if self.console.quiet:
            warnings.warn(line, stacklevel=2)
        self.say(line)

    @contextmanager
    def bar(self, title: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        """Yields a function that adds to what is done. The bar shows only on a terminal, and vanishes at the end."""
        if self.console.quiet or not self.console.is_terminal:
            yield lambda amount: None
            return
        columns = TextColumn(title), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        with Progress(
            *columns, console=self.console, transient=True, refresh_per_second=4, redirect_stdout=False
        ) as bars:
            task = bars.add_task(title, total=total, completed=done)
            yield lambda amount: bars.advance(task, amount)
