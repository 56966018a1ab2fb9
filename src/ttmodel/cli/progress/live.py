"""Progress for a terminal: the open steps and one bar are redrawn below the finished steps."""

import time
from collections.abc import Iterator

lazy from rich.console import Console, Group, RenderableType
lazy from rich.live import Live
lazy from rich.progress_bar import ProgressBar
lazy from rich.table import Table
lazy from rich.text import Text

from ttmodel.cli import output
from ttmodel.cli.progress.plain import PlainDisplay
from ttmodel.events import StepEvent
from ttmodel.utils.formatting import format_duration

SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"


class LiveDisplay(PlainDisplay):
    """Redraws the open steps and the progress bar while any step is open."""

    _live: Live | None = None

    def show_start(self, step: StepEvent) -> None:
        if not self._live:
            console = Console(stderr=True, no_color=not output.style.is_colored)
            self._live = Live(
                console=console,
                get_renderable=lambda: Group(*self._render_rows()),
                transient=True,
                refresh_per_second=8,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()

    def show_progress(self) -> None:
        """The next redraw shows it."""

    def write(self, line: str) -> None:
        if self._live and not self.open_steps:
            self._stop()
        if not self._live:
            return super().write(line)
        return self._live.console.print(Text.from_ansi(line), soft_wrap=True)

    def close(self) -> None:
        super().close()
        self._stop()

    def _stop(self) -> None:
        live = self._live
        self._live = None
        if live:
            live.stop()

    def _render_rows(self) -> Iterator[RenderableType]:
        now = time.monotonic()
        for step, start_time in list(self.open_steps.values()):
            details = ", ".join(filter(None, (output.strip_escapes(step.detail), format_duration(now - start_time))))
            spinner = SPINNER[int(now * 8) % len(SPINNER)]
            label = f" {output.strip_escapes(step.label)}  "
            yield Text.assemble((spinner, "cyan"), label, (details, "dim"), no_wrap=True, overflow="ellipsis")
        progress = self.rate.latest
        if progress.done < progress.total:
            row = Table.grid(padding=(0, 1))
            row.add_row(" ", ProgressBar(progress.total, progress.done, width=30), Text(str(self.rate), no_wrap=True))
            yield row
