"""Plots of curves and confusion matrices. Labels are never parsed as math text."""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.rcsetup import cycler
from numpy.typing import ArrayLike

from .picture import COLOURS, Picture, format_label

_STYLE = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser renders the text, so all writing systems work
    "svg.hashsalt": "bprop",  # a fixed salt makes the SVG output deterministic
    "text.parse_math": False,
}
_MARKERS_AND_LINE_STYLES = [("o", "-"), ("s", "--"), ("^", ":"), ("D", "-."), ("v", (0, (6, 3)))]
_MAX_MARKERS = 12
_MAX_ANNOTATED_CLASSES = 30
_MAX_TICK_LABELS = 50


@dataclass(frozen=True)
class Curve:
    """The data of one curve in a `curve_plot`. All vectors have the same length.

    Attributes:
        y: The values.
        x: The x coordinates. The default is the epoch numbers 1, 2, and so on.
        spread: The half-width of an error bar or band around each value.
    """

    y: ArrayLike
    x: ArrayLike | None = None
    spread: ArrayLike | None = None


class LossHistory(Protocol):
    """The attributes of a trainer's `History` that `history_plot` reads."""

    @property
    def train_loss(self) -> Sequence[float]: ...
    @property
    def validation_loss(self) -> Sequence[float]: ...


def curve_plot(
    curves: Mapping[str, Curve | ArrayLike],
    x_label: str = "epoch",
    y_label: str = "loss",
    *,
    levels: Mapping[str, float] | None = None,
    bounds: tuple[float, float] = (-np.inf, np.inf),
    log_x: bool = False,
    log_y: bool = False,
) -> Picture:
    """Plot named curves on one pair of axes.

    Each curve has a distinct line style and marker, so that overlapping curves stay visible.

    Args:
        curves: By name, a `Curve` or a vector with one value per epoch.
        x_label: The label of the x axis.
        y_label: The label of the y axis.
        levels: By name, the y value of a horizontal line, such as a baseline.
        bounds: The range to which error bars are clipped, such as `(0, 100)` for percentages.
        log_x: Whether the x axis is logarithmic.
        log_y: Whether the y axis is logarithmic.

    Examples:
        >>> picture = curve_plot({"training": [0.9, 0.5, 0.4]}, levels={"baseline": 0.7})
        >>> "baseline" in picture.svg
        True
    """

    def draw_axes(axes: Axes) -> None:
        axes.set(xscale="log" if log_x else "linear", yscale="log" if log_y else "linear")
        indexed_curves = enumerate(curves.values())
        lines_and_x = [
            _draw_curve(axes, curve, index, len(curves), bounds) for index, curve in indexed_curves
        ]
        lines = [line for line, _ in lines_and_x]
        for level, line_style in zip((levels or {}).values(), ["--", ":", "-."] * 9, strict=False):
            lines.append(axes.axhline(level, color="#555555", linestyle=line_style, linewidth=1.2))
        axes.set(xlabel=format_label(x_label), ylabel=format_label(y_label))
        axes.grid(alpha=0.25)
        _configure_ticks(axes.xaxis, np.unique(np.concatenate([[], *(x for _, x in lines_and_x)])))
        _configure_ticks(axes.yaxis, np.empty(0))
        names = [*curves, *(levels or {})]
        legend = axes.legend(lines, ["name"] * len(lines), loc="upper left", bbox_to_anchor=(1, 1))
        for text, name in zip(legend.get_texts(), names, strict=True):
            # Set the text last, because `legend` may drop a label with a leading underscore.
            text.set_text(format_label(name, 32))

    return _render_figure(draw_axes, 8, 3.4)


def history_plot(history: LossHistory) -> Picture:
    """Plot the training loss in the `History` of a fit, and the validation loss if it has one."""
    curves = {"training": history.train_loss, "validation": history.validation_loss}
    return curve_plot({name: curve for name, curve in curves.items() if len(curve)})


def confusion_plot(confusion: ArrayLike, classes: Sequence[object] | np.ndarray) -> Picture:
    """Plot a confusion matrix.

    Args:
        confusion: An (n, n) matrix of counts, indexed by true class and then by predicted class.
        classes: The names of the n classes.
    """
    counts = np.asarray(confusion)
    size = len(classes)
    if counts.shape != (size, size):
        raise ValueError(
            f"confusion must have shape ({size}, {size}) for {size} classes, got {counts.shape}"
        )
    tick_indices = range(0, size, math.ceil(size / _MAX_TICK_LABELS))
    names = [format_label(classes[index], 24) for index in tick_indices]
    max_name_length = max(map(len, names))

    def draw_axes(axes: Axes) -> None:
        # The square root keeps small off-diagonal counts visible.
        intensities = np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
        axes.imshow(intensities, cmap="Blues", vmin=0, vmax=1, interpolation="none")
        axes.set_xticks(
            tick_indices, names, rotation=90 if max_name_length > max(2, 24 // size) else 0
        )
        axes.set_yticks(tick_indices, names)
        axes.set(xlabel="predicted class", ylabel="true class")
        axes.spines[:].set_visible(True)
        if size > _MAX_ANNOTATED_CLASSES:
            return
        for (row, column), count in np.ndenumerate(counts):
            if count or size <= 12:
                colour = "white" if intensities[row, column] > 0.6 else "black"
                style = {"ha": "center", "va": "center", "size": 9 if size <= 12 else 7}
                axes.text(column, row, str(count), color=colour, in_layout=False, **style)

    figure_size = min(7.5, 2.0 + 0.3 * size) + 0.07 * max_name_length
    return _render_figure(draw_axes, figure_size, figure_size)


def _draw_curve(
    axes: Axes,
    values: Curve | ArrayLike,
    curve_index: int,
    n_curves: int,
    bounds: tuple[float, float],
) -> tuple[Line2D, np.ndarray]:
    curve = values if isinstance(values, Curve) else Curve(values)
    y = np.asarray(curve.y, float)
    x = np.arange(1, len(y) + 1) if curve.x is None else np.asarray(curve.x, float)
    has_markers = len(y) <= _MAX_MARKERS
    # Each curve has a distinct style and offset error bars, so overlapping curves stay visible.
    original_x = x
    if has_markers and curve.spread is not None and len(x) > 1:
        offset = 0.018 * (curve_index - (n_curves - 1) / 2)  # a fraction of the axis length
        is_log = axes.get_xscale() == "log"
        x = x * (x.max() / x.min()) ** offset if is_log else x + offset * np.ptp(x)
    marker, line_style = _MARKERS_AND_LINE_STYLES[curve_index % len(_MARKERS_AND_LINE_STYLES)]
    style = {"markersize": 6, "fillstyle": "none", "linestyle": line_style}
    (line,) = axes.plot(x, y, marker=marker if has_markers else "", **style)
    if curve.spread is not None:
        spread = np.asarray(curve.spread)
        colour = line.get_color()
        low = np.clip(y - spread, *bounds)
        high = np.clip(y + spread, *bounds)
        if has_markers:
            axes.errorbar(x, y, np.abs([y - low, high - y]), fmt="none", ecolor=colour, capsize=3)
        else:
            axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
    return line, original_x


def _configure_ticks(axis: Axis, points: np.ndarray) -> None:
    """Label the ticks in decimal; matplotlib's default for a logarithmic axis is math text."""
    low, high = axis.get_view_interval()
    if 0 < len(points) <= _MAX_MARKERS:
        axis.set_major_locator(ticker.FixedLocator(points.tolist()))
    elif axis.get_scale() == "log" and high < 300 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high > 5 * low else "all"))
    elif axis.get_scale() == "linear" and len(points):
        axis.set_major_locator(ticker.MaxNLocator(steps=[1, 2, 5], integer=True))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(ticker.NullLocator())


def _render_figure(draw_axes: Callable[[Axes], None], width: float, height: float) -> Picture:
    """Render without pyplot, so that no window opens and the user's rcParams have no effect."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((width, height), layout="constrained")
        svg = io.StringIO()
        draw_axes(figure.add_subplot())
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Type"]))
    return Picture(svg.getvalue())
