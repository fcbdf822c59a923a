"""A progress bar, on a terminal only."""

import sys
import time

from .history import History


class Progress:
    """A progress bar that appears after half a second of a fit, and is erased at the end."""

    def __init__(self, epochs: int, enabled: bool) -> None:
        self._epochs, self._bar = epochs, None
        self._display_time = (
            time.monotonic() + 0.5 if enabled and sys.stderr and sys.stderr.isatty() else None
        )

    def update(self, epoch_count: int, history: History) -> None:
        if self._display_time is None or time.monotonic() < self._display_time:
            return
        if self._bar is None:
            from rich import console, progress

            columns = (progress.BarColumn(), progress.TimeRemainingColumn(), "{task.description}")
            terminal = console.Console(stderr=True)
            self._bar = progress.Progress(
                *columns, console=terminal, transient=True, redirect_stdout=sys.stdout.isatty()
            )
            self._bar.add_task("", total=self._epochs)
            self._bar.start()
        text = f"epoch {epoch_count}/{self._epochs}, loss {history.train_loss[-1]:.4g}"
        self._bar.update(self._bar.task_ids[0], completed=epoch_count, description=text)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._bar is not None:
            self._bar.stop()
