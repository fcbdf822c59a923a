"""A homework's report: a page that also records each of its numeric results for `results.json`."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bprop.datasets.records import Description
from bprop.reports import Curve, Page, confusion_plot, curve_plot

from .results import Estimate, Runs


class HomeworkReport(Page):
    """A `Page` that records its tables, curves and named values for `results.json`.

    Attributes:
        headline: The main results, by name.
        context: Further results that are needed to interpret the headline.
        figures: Every recorded value, by question number and then by name.
    """

    def __init__(self, title: str, data: Description, seeds: Sequence[int]) -> None:
        super().__init__(title)
        self.source = data.source
        self.seeds = list(seeds)
        self.headline: dict[str, Estimate | float] = {}
        self.context: dict[str, Estimate] = {}
        self.figures: dict[str, dict[str, object]] = {}
        self._current_question = "introduction"
        self.text(
            f"Data: {data.credit} A figure such as 5.0 ± 0.3% is the mean and the standard "
            f"deviation over seeds {seeds[0]} to {seeds[-1]}, and so are the bands and bars of the "
            'plots. "About the same" means within two standard errors, or 0.1 percentage points.'
        )

    def question(self, number: str, title: str) -> None:
        """Start a question. Later values are recorded under `number`."""
        super().question(number, title)
        self._current_question = number
        self.figures[number] = {}

    def keep[Value](self, name: str, value: Value) -> Value:
        """Record `value` as `name` under the current question, and return `value`."""
        self.figures.setdefault(self._current_question, {})[name] = value
        return value

    def table(
        self,
        header: Sequence[object],
        rows: Iterable[Sequence[object]],
        caption: str = "",
        chosen: int | None = None,
    ) -> None:
        """Add a table, and record its rows under `caption`."""
        rows = list(rows)
        super().table(header, rows, caption, chosen)
        self.keep(caption, [dict(zip(map(str, header), row, strict=True)) for row in rows])

    def errors[Name](self, heading: str, named: Mapping[Name, Runs], caption: str) -> None:
        """Add a table of the training and test loss and error rate, with a row per key."""
        header = [heading, "training loss", "training error", "test loss", "test error"]
        rows = [
            (name, runs.train_loss, runs.train_error, runs.loss, runs.error)
            for name, runs in named.items()
        ]
        self.table(header, rows, caption)

    def accuracies[Name](self, heading: str, named: Mapping[Name, Runs], caption: str) -> None:
        """Add a table of the epoch count and the training and test accuracy, with a row per key."""
        header = [heading, "epochs", "training rows correct", "test rows correct"]
        rows = [
            (name, runs.epochs, runs.train_accuracy, runs.accuracy) for name, runs in named.items()
        ]
        self.table(header, rows, caption)

    def candidates(self, tried: Sequence[Runs], caption: str, chosen: Runs | None = None) -> None:
        """Add a table of the validation scores of `tried`, with the row of `chosen` highlighted."""
        names = [name.replace("_", " ") for name in tried[0].settings]
        rows = [(*runs.settings.values(), runs.epochs, runs.loss, runs.error) for runs in tried]
        index = next((index for index, runs in enumerate(tried) if runs is chosen), None)
        self.table([*names, "epochs", "validation loss", "validation error"], rows, caption, index)

    def plot(self, curves: Mapping[str, Curve], caption: str, *labels: str, **style: Any) -> None:
        """Add and record a `curve_plot`, which receives the axis `labels` and `style`."""
        self.picture(curve_plot(self.keep(caption, curves), *labels, **style), caption)

    def confusion(self, counts: np.ndarray, classes: Sequence[str], caption: str) -> None:
        """Add a `confusion_plot`, and record `counts` under `caption`."""
        self.picture(confusion_plot(self.keep(caption, counts), classes), caption)

    def format_summary(self) -> list[str]:
        """Return one line for each value in `headline` and `context`."""
        lines = []
        for key, value in self.headline.items():
            formatted = value if isinstance(value, Estimate) else f"{value:.4f}"
            lines.append(f"{key.replace('nn_', 'network_').replace('_', ' ')}: {formatted}")
        return lines + [f"{name}: {value}" for name, value in self.context.items()]

    def save(self, directory: Path) -> None:
        """Write `report.html` and `results.json` into `directory`."""
        means = {
            name: value.mean if isinstance(value, Estimate) else value
            for name, value in self.headline.items()
        }
        figures = self.figures | {"context": self.context}
        results = {"headline": means, "seeds": self.seeds, "figures": figures}
        self.items(self.format_summary(), under_title=True)
        self.write(directory / "report.html")
        text = json.dumps(results, indent=1, default=_to_json, allow_nan=False)
        (directory / "results.json").write_text(text + "\n", encoding="utf-8")


def _to_json(value: Estimate | Curve | np.ndarray | np.generic) -> object:
    """Convert `value` to a JSON-serialisable object."""
    if isinstance(value, Estimate):
        return {"mean": value.mean, "spread": value.spread, "values": value.values}
    if isinstance(value, Curve):
        return {
            name: array for name, array in dataclasses.asdict(value).items() if array is not None
        }
    return value.tolist()
