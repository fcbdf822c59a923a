"""The HTML report of `bprop train`."""

from collections.abc import Mapping, Sequence

from ..machines import Classifier, Regressor
from ..machines.baseline import Comparison
from ..machines.encoders.table.inference import ColumnSummary
from .page import Page
from .plots import confusion_plot, curve_plot


def build_training_page(
    machine: Classifier | Regressor,
    summaries: Sequence[ColumnSummary],
    notes: Sequence[str],
    scores: Comparison | None,
    importances: Mapping[str, float],
    curves: Mapping[str, Sequence[float]],
) -> Page:
    """Return a page with the scores, importances, loss curves and columns from `train_table`."""
    page = Page(f"Predicting {summaries[0].name}")
    if scores:
        page.section("Held-out rows")
        rows = [
            (metric.name, f"{metric.network:.4g}", f"{metric.baseline:.4g}")
            for metric in scores.metrics
        ]
        page.table(["metric", "model", "constant baseline"], rows)
        page.text(scores.note)
    if scores and scores.confusion is not None:
        assert isinstance(machine, Classifier) and machine.classes is not None
        picture = confusion_plot(scores.confusion, machine.classes)
        page.picture(picture, "Confusion matrix of the held-out rows")

    page.section("Importance")
    page.text(
        "Shuffling a column increases the loss. A column's importance is its fraction of the total "
        "increase. A dominant column may be a leak: a value that is unknown at prediction time."
    )
    rows = [
        (name, f"{fraction:.1%}", "█" * round(30 * fraction))
        for name, fraction in importances.items()
    ]
    page.table(["column", "importance", ""], rows)

    page.section("Training")
    for note in notes:
        page.text(note)
    nonempty_curves = {name: curve for name, curve in curves.items() if curve}
    page.picture(
        curve_plot(nonempty_curves), "Mean loss in each epoch, for the first of the networks"
    )
    page.section("Columns")
    page.table(
        ["column", "read as"], [(summary.name, summary.description) for summary in summaries]
    )
    return page
