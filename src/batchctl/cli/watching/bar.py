"""Draws a progress bar on stderr, and removes it at the end."""

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from batchctl.cli.watching.progress import Reading

_WIDEST = 40
_NARROWEST = 6


class Bar:
    def __init__(self) -> None:
        # A notice that is printed meanwhile goes above the bar, as the plain text that it is.
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._live.start()
        self._console.show_cursor()  # Hidden, it would stay so after Ctrl-Z or a kill.

    def draw(self, reading: Reading, note: str) -> None:
        styles = ("bold", "cyan", "red" if reading.failed else "", "", "")
        figures = Text("  ").join(Text(*part) for part in zip(reading.figures(), styles, strict=False))
        figures.no_wrap, figures.overflow = True, "ellipsis"
        width = min(self._console.width - len(reading.subject) - len(figures) - 3, _WIDEST)
        row = Table.grid(padding=(0, 1))
        if width < _NARROWEST:
            row.add_row(figures)
        else:
            bar = ProgressBar(reading.total, reading.done, width, complete_style="green", finished_style="green")
            row.add_row(Text(reading.subject), bar, figures)
        self._live.update(Group(row, Text(note, "dim")) if note else row, refresh=True)

    def close(self) -> None:
        self._live.stop()
