import numpy as np
import pandas as pd
import pytest

from bprop.machines import load
from bprop.trainers import Recipe, train_table
from bprop.trainers.tables.reading import parse_table
from bprop.trainers.tables.splitting import assign_folds, group_duplicates

SMALL_RECIPE = {"hidden": [16], "networks": 2}


def make_houses(n=400, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"size": rng.uniform(20, 120, n), "noise": rng.normal(size=n)})
    frame["city"] = rng.choice(["Oslo", "Lima"], n)
    frame["price"] = 10 * frame["size"] + 300 * (frame["city"] == "Oslo") + rng.normal(0, 10, n)
    return frame


@pytest.fixture(scope="module")
def fit():
    return train_table(make_houses(), "price", Recipe(**SMALL_RECIPE))


def test_model_fits_target_and_ranks_columns(fit):
    new = make_houses(seed=1)
    assert fit.machine.evaluate(new, new["price"]).rmse < 0.15 * new["price"].std()
    assert list(fit.importances) == ["size", "city", "noise"]
    assert sum(fit.importances.values()) == pytest.approx(1)
    assert fit.importances["noise"] < 0.02


TABLE_FORMS = {
    "sorted columns": lambda frame: frame[sorted(frame)],
    "other case": lambda frame: frame.rename(columns=str.upper),
    "lists": lambda frame: frame.to_dict("list"),
    "arrays": lambda frame: {name: cells.to_numpy() for name, cells in frame.items()},
    "records": lambda frame: frame.to_dict("records"),
    "text": lambda frame: frame.astype(str).to_dict("records"),
    "nullable": lambda frame: frame.convert_dtypes(),
    "positional": lambda frame: frame[["size", "noise", "city"]].to_numpy().tolist(),
}


@pytest.mark.parametrize("n_rows", [1, 5])
@pytest.mark.parametrize("form", TABLE_FORMS)
def test_predict_matches_columns_by_name(fit, form, n_rows):
    frame = make_houses(5, seed=2)
    frame.loc[0, "noise"] = None
    expected = fit.machine.predict(fit.machine.encoder.parse(frame))[:n_rows]
    np.testing.assert_allclose(
        fit.machine.predict(TABLE_FORMS[form](frame[:n_rows])), expected, 1e-5
    )


def test_predict_accepts_dict_or_series_as_one_row(fit, tmp_path):
    fit.machine.save(tmp_path / "m.npz")
    frame = make_houses(3)
    for row in frame.iloc[1], frame.iloc[1].to_dict():
        predicted = load(tmp_path / "m.npz").predict(row)
        np.testing.assert_allclose(predicted, fit.machine.predict(frame)[1:2], 1e-5)


def test_invalid_rows_raise_descriptive_errors(fit):
    with pytest.raises(ValueError, match="no column 'city'"):
        fit.machine.predict({"size": 3, "noise": 1})
    with pytest.raises(ValueError, match="'inf' is not a number"):
        fit.machine.predict({"size": np.inf, "noise": 1, "city": "Oslo"})
    with pytest.raises(ValueError, match="'size' has 2, 'city' has 1"):
        fit.machine.predict({"size": [3, 4], "noise": [1], "city": ["Oslo"]})
    with pytest.warns(UserWarning, match="'Rome'"):
        fit.machine.predict({"size": 3, "noise": 1, "city": "Rome"})


def test_column_with_target_leakage_ranks_first_and_is_reported():
    fit = train_table(
        make_houses().eval("tax = price / 7").assign(size=1.5, a=make_houses(seed=3).noise),
        "price",
        Recipe(**SMALL_RECIPE),
    )
    assert next(iter(fit.importances)) == "tax"
    assert any("'tax' has nearly all the importance" in note for note in fit.notes)


def test_duplicate_rows_do_not_inflate_score():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(300, 8))).assign(y=rng.choice(["a", "b"], 300))
    copies = pd.concat([frame] * 5).assign(id=range(1500))
    fit = train_table(copies, "y", Recipe(networks=1, epochs=15))
    assert fit.machine.evaluate(frame, frame["y"]).accuracy > 0.8  # the training rows are overfit
    assert fit.scores.metrics[0].network < 0.72


def test_duplicates_share_a_fold_and_low_cardinality_rows_are_not_grouped():
    rng = np.random.default_rng(0)
    values = np.tile(rng.normal(size=(40, 2)), (3, 1))
    values[::40, 0] = np.nan
    groups = group_duplicates(values)
    assert groups.tolist() == [*range(40)] * 3
    assert (
        assign_folds(groups, 5, None, 0).reshape(3, 40) == assign_folds(groups[:40], 5, None, 0)
    ).all()
    for n_rows, n_values in (20, 2), (2000, 6):
        assert len(set(group_duplicates(rng.integers(n_values, size=(n_rows, 2))))) == n_rows


DAYS = pd.date_range("2023-10-20", periods=400, freq="13h")


@pytest.mark.parametrize("is_descending", [False, True])
@pytest.mark.parametrize(
    "dates",
    [
        DAYS,
        DAYS.strftime("%Y%m%d").astype(int),
        DAYS.as_unit("s").astype(int),
        1990 + np.arange(400) // 20,
        *map(
            DAYS.strftime, ["%d/%m/%Y", "%m/%d/%y %I:%M %p", "%a, %d %b %Y", "%B %d, %Y", "%Y-%m"]
        ),
    ],
    ids=lambda dates: str(dates[0]),
)
def test_date_sorted_table_holds_out_latest_rows(dates, is_descending):
    frame = make_houses().assign(date=dates)[:: -1 if is_descending else 1]
    rows = parse_table(frame, "price", Recipe())
    assert rows.date_column == "date"
    assert np.flatnonzero(rows.is_holdout).tolist() == [
        *(range(60) if is_descending else range(340, 400))
    ]


def test_unsorted_dates_do_not_select_holdout():
    for dates in np.random.default_rng(0).permutation(DAYS), np.tile(DAYS[:100], 4), DAYS[0]:
        assert parse_table(make_houses().assign(date=dates), "price", Recipe()).date_column is None


def test_holdout_rows_are_scored_before_retraining_on_them():
    frame = make_houses().assign(date=DAYS)
    frame.loc[340:, ["city", "price"]] = "Rome", 5000.0
    fit = train_table(frame, "price", Recipe(**SMALL_RECIPE))
    assert fit.scores.metrics[0].network > 3000
    assert abs(fit.machine.predict(frame[340:]).mean() - 5000) < 500


@pytest.mark.parametrize("activation", ["relu", "tanh", "logistic", "identity"])
@pytest.mark.parametrize("hidden", [[], [8, 4]])
def test_selected_epoch_has_low_validation_loss(activation, hidden):
    recipe = Recipe(hidden=hidden, activation=activation, networks=1, lr=0.01, holdout=0, dropout=0)
    history = train_table(make_houses(), "price", recipe).history
    assert (
        history.validation_loss[history.best_epoch - 1] < 0.05
    )  # a constant prediction has loss 0.5


def test_xor_is_learned_from_four_rows():
    table = {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "y": [0, 1, 1, 0]}
    machine = train_table(table, "y", Recipe(holdout=0)).machine
    assert machine.predict(table).tolist() == ["0", "1", "1", "0"]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["EU", "NA", "APAC"], ["APAC", "EU", "NA"]),
        (["Europe", "NA", "Asia"], ["Asia", "Europe", "NA"]),
        (["K", "Na", "Cl"], ["Cl", "K", "Na"]),
        (["YES", "NA", "NO"], ["NO", "YES"]),
        (["Y", "NA", "N"], ["N", "Y"]),
        (["0", "NA", "1"], ["0", "1"]),
        (["good", "NA", "bad", ""], ["bad", "good"]),
        (["good", "bad"] * 9 + ["NA"], ["bad", "good"]),
    ],
)
def test_na_is_a_class_only_if_it_resembles_the_other_labels(labels, classes):
    table = make_houses().assign(y=np.resize(labels, 400))
    assert parse_table(table, "y", Recipe()).labels == classes
