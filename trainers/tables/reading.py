"""Parsing a table's inputs and targets, and selecting its holdout rows."""

from dataclasses import dataclass, replace

import numpy as np

from ...machines import TableEncoder
from ...machines.encoders.table import dates
from ...machines.encoders.table.cells import Cells, format_names, infer_table_separator
from ...machines.encoders.table.columns import (
    NamedRows,
    as_columns,
    detect_totals_label,
    detect_totals_value,
    find_columns,
    find_duplicate_headers,
)
from ...machines.encoders.table.encoder import get_parsed_values
from ...machines.encoders.table.fields import Category, Number
from ...machines.encoders.table.inference import (
    CATEGORIES,
    DATES,
    NUMBERS,
    ROW_INDICES,
    ColumnReader,
    ColumnSummary,
    is_class_target,
    is_na_class,
)
from ...modules.state import Array
from .recipe import Recipe
from .splitting import group_duplicates, select_latest_holdout, select_random_holdout

MIN_ROWS_TO_SPLIT = 10  # with fewer rows, there is no holdout or validation set
_MAX_CLASSES = 1000
_DEFAULT_HOLDOUT_FRACTION = 0.15


@dataclass(frozen=True)
class ParsedTable:
    """The rows that have a target. For classification, `y` holds indices into `labels`."""

    x: Array
    y: Array
    labels: list[str] | None
    groups: Array  # each row's group index, which duplicates share
    is_holdout: Array
    date_column: str | None  # the date column by which the rows are sorted, if any
    encoder: TableEncoder  # not yet fitted
    summaries: list[ColumnSummary]  # summaries of the target and then the input columns
    n_missing_targets: int  # rows that were dropped for lack of a target


def parse_table(table: NamedRows, target: str, recipe: Recipe) -> ParsedTable:
    """Infer each column's type, parse its cells, and select the holdout rows."""
    columns = as_columns(table)
    target_cells = find_columns(columns, [target])[0]
    if not len(target_cells.line_numbers):
        raise ValueError("the table has a header but no rows")
    kinds = _get_declared_column_types(columns, target_cells, recipe)
    target_summary, y, has_target = _read_target(
        target_cells, _create_reader(columns, kinds, recipe), recipe.task
    )
    target_field = target_summary.field
    labels = target_field.labels if isinstance(target_field, Category) else None

    inputs = [cells for cells in columns if cells is not target_cells]
    if not has_target.all():
        inputs = [cells.take(has_target) for cells in inputs]
        y = y[has_target]
    if len(y) < MIN_ROWS_TO_SPLIT and (recipe.holdout != 0 or len(y) < 2):
        raise ValueError(
            f"only {len(y)} rows have a target, but a holdout score requires at least "
            f"{MIN_ROWS_TO_SPLIT}; to train on 2 or more rows without a score, set `holdout` to 0"
        )
    if totals_message := detect_totals_label(inputs) or detect_totals_value(target_cells):
        raise ValueError(f"{totals_message}; delete the row, or move it up if it is a data row")

    reader = _create_reader([target_cells, *inputs], kinds, recipe)
    inputs = [cells for cells in inputs if cells.name or cells.parsed_numbers.present.any()]

    def parse_inputs(
        training_mask: Array | None,
    ) -> tuple[list[ColumnSummary], TableEncoder, Array]:
        summaries = _read_inputs(inputs, reader, kinds, training_mask)
        fields = [summary.field for summary in summaries if summary.field]
        encoder = TableEncoder(fields, target_cells.name, repeated=find_duplicate_headers(columns))
        used_columns = [
            cells for cells, summary in zip(inputs, summaries, strict=True) if summary.field
        ]
        return summaries, encoder, encoder.parse_cells(used_columns, recipe.decimal)

    summaries, encoder, x = parse_inputs(None)
    groups = group_duplicates(get_parsed_values(x))
    date_column, direction = _find_date_order(inputs, summaries, reader)
    fraction = _DEFAULT_HOLDOUT_FRACTION if recipe.holdout is None else recipe.holdout
    if not fraction:
        is_holdout = np.zeros(len(y), bool)
    elif direction:
        is_holdout = select_latest_holdout(groups, fraction, direction)
    else:
        is_holdout = select_random_holdout(groups, fraction, y if labels else None, recipe.seed)
    if recipe.holdout:  # holdout rows are never trained on, so exclude their labels too
        summaries, encoder, x = parse_inputs(~is_holdout)
    n_missing_targets = len(has_target) - len(y)
    return ParsedTable(
        x,
        y,
        labels,
        groups,
        is_holdout,
        date_column,
        encoder,
        [target_summary, *summaries],
        n_missing_targets,
    )


def _create_reader(columns: list[Cells], kinds: dict[str, str], recipe: Recipe) -> ColumnReader:
    numeric_columns = (cells for cells in columns if kinds.get(cells.name, NUMBERS) == NUMBERS)
    separator = recipe.decimal or infer_table_separator(numeric_columns)
    return ColumnReader(separator, bool(recipe.decimal), recipe.keep_case)


def _get_declared_column_types(
    columns: list[Cells], target: Cells, recipe: Recipe
) -> dict[str, str]:
    kinds: dict[str, str] = {}
    names_by_kind = {
        "as asked": recipe.ignore,
        NUMBERS: recipe.numeric,
        CATEGORIES: recipe.categorical,
    }
    for kind, names in names_by_kind.items():
        for cells in find_columns(columns, list(dict.fromkeys(names)), may_repeat=names):
            if cells is target:
                raise ValueError(f"{cells.name!r} is the target; set `task` to choose its type")
            if kinds.setdefault(cells.name, kind) != kind:
                raise ValueError(
                    f"column {cells.name!r} is in two of `ignore`, `numeric`, `categorical`"
                )
    return kinds


def _read_target(
    cells: Cells, reader: ColumnReader, task: str | None
) -> tuple[ColumnSummary, Array, Array]:
    """Return the target's summary, each row's value or class index, and a non-missing mask."""
    kind = reader.infer_kind(cells, is_target=True)
    if task == "regression" or (task is None and kind == NUMBERS):
        summary = reader.read_numbers(cells, "correct it, or set `task` to classification")
        assert isinstance(summary.field, Number)
        y = summary.field.parse(cells, summary.field.decimal, is_explicit=True)
        if task or not is_class_target(cells.name, y[~np.isnan(y)]):
            return summary.with_role("target for regression"), y, ~np.isnan(y)
    elif task is None and kind != CATEGORIES:
        raise ValueError(
            f"the target {cells.name!r} is neither numeric nor categorical ({kind}); choose "
            "another target column, or set `task` to classification"
        )
    field = Category.learn(cells, reader.keep_case, keep_na=is_na_class(cells))
    if not 2 <= len(field.labels) <= _MAX_CLASSES:
        raise ValueError(
            f"a classifier needs 2 to {_MAX_CLASSES} classes, but the target {cells.name!r} has "
            f"{len(field.labels)}: {format_names(field.labels)}"
        )
    summary, y = reader.summarise_categories(cells, field), field.parse(cells)
    if singleton_labels := [field.labels[i] for i in np.flatnonzero(np.bincount(y[y >= 0]) == 1)]:
        description = (
            f"{summary.description}; only one row each has {format_names(singleton_labels)}"
        )
        summary = replace(summary, description=description)
    return summary.with_role("target for classification"), y, y >= 0


def _read_inputs(
    columns: list[Cells], reader: ColumnReader, kinds: dict[str, str], training_mask: Array | None
) -> list[ColumnSummary]:
    summaries = [reader.read(cells, kinds.get(cells.name), training_mask) for cells in columns]
    if not any(summary.field for summary in summaries):  # an index-like column is the only input
        summaries = [
            reader.read(cells, NUMBERS) if summary.kind == ROW_INDICES else summary
            for cells, summary in zip(columns, summaries, strict=True)
        ]
    if not any(summary.field for summary in summaries):
        reasons = "".join(
            f"; {summary.name!r} is {summary.description}" for summary in summaries[:6]
        )
        raise ValueError(
            f"the table has no feature column{reasons}; name one in `numeric` or `categorical`"
        )
    return summaries


def _find_date_order(
    columns: list[Cells], summaries: list[ColumnSummary], reader: ColumnReader
) -> tuple[str | None, int]:
    """Return the first sorted column of dates or years, and its direction (1 or -1)."""
    for cells, summary in zip(columns, summaries, strict=True):
        kind = reader.infer_kind(cells) if summary.kind == "as asked" else summary.kind
        numbers = cells.parsed_numbers
        is_date_column = kind == DATES or dates.are_years(
            numbers.by_separator["."][numbers.present]
        )
        if is_date_column and (direction := dates.detect_sort_direction(cells)):
            return cells.name, direction
    return None, 0
