"""Traces of a pass, plots, network diagrams, and a self-contained HTML page to embed them in."""

from .._common.imports import import_eagerly
from .diagrams import diagram, unit_diagram
from .page import Page
from .picture import Picture
from .plots import Curve, confusion_plot, curve_plot, history_plot
from .tracing import PassTrace, TracedState, trace

# matplotlib fails to initialise if its own imports are lazy.
import_eagerly("matplotlib.figure")

__all__ = [
    "Curve",
    "Page",
    "PassTrace",
    "Picture",
    "TracedState",
    "confusion_plot",
    "curve_plot",
    "diagram",
    "history_plot",
    "trace",
    "unit_diagram",
]
