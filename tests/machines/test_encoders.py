import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bprop.machines import (
    Chain,
    Log,
    MinMax,
    OneHot,
    PiecewiseLinear,
    Regressor,
    RobustScale,
    Standardise,
)
from bprop.modules import Identity


@given(st.integers(0, 999), st.integers(2, 30), st.sampled_from([1e-200, 1.0, 1e200]))
def test_scalers_match_their_formulas_at_any_scale(seed, n_rows, scale):
    x = np.random.default_rng(seed).normal(3, 2, (n_rows, 3))
    for scaler, expected in (
        (Standardise(), (x - x.mean(axis=0)) / x.std(axis=0)),
        (MinMax(), (x - x.min(axis=0)) / np.ptp(x, axis=0)),
    ):
        encoded = scaler.fit(scale * x).transform(scale * x)
        np.testing.assert_allclose(encoded, expected, atol=1e-9)
        np.testing.assert_allclose(scaler.inverse(encoded), scale * x)


def test_statistics_cover_all_chunks_of_a_long_table():
    x = np.arange(600_000.0).reshape(-1, 2)
    scaler = Standardise().fit(x)
    np.testing.assert_allclose([scaler.offset, scaler.scale], [x.mean(axis=0), x.std(axis=0)])


@pytest.mark.parametrize("scaler", [Standardise(), MinMax()], ids=repr)
def test_constant_column_maps_to_zero_and_uint8_does_not_overflow(scaler):
    assert not scaler.fit([[0.1]] * 7).transform([[0.1]]).any()
    assert scaler.fit(np.uint8([[3], [5]])).transform(np.uint8([[1]])) < 0


def test_robust_scale_ignores_and_bounds_outliers():
    x = np.array([[0, 1, 2, 3, 1e300], [0, 0, 0, 0, 8], [7] * 5]).T
    z = np.array([[-1, -0.5, 0, 0.5, 1e9], [0, 0, 0, 0, 2], [0] * 5]).T
    np.testing.assert_allclose(RobustScale().fit(x).transform(x), z / np.sqrt(1 + z**2 / 9))


def test_piecewise_features_span_quantiles_and_have_zero_mean():
    x = np.array([[0, 1, 2, 6, 10], [0, 1, 0, 1, 1]]).T
    encoder = PiecewiseLinear(2).fit(x)
    np.testing.assert_allclose(encoder.transform(x)[:, 2:].mean(axis=0), 0, atol=1e-15)
    encoded = encoder.transform([[-5, 0], [1, 0], [4, 0], [99, 1]])
    assert encoded[:, :2].tolist() == [[-5, 0], [1, 0], [4, 0], [99, 1]]
    features = encoded[:, 2:] - encoded[0, 2:]
    np.testing.assert_allclose(features, [[0, 0], [0.5, 0], [1, 0.25], [1, 1]])


def test_chain_fits_each_encoder_on_the_previous_output():
    x = np.exp([[0.0], [1], [4]]) - 0.5
    np.testing.assert_allclose(Chain(Log(0.5), MinMax()).fit(x).transform(x), [[0], [0.25], [1]])


def test_missing_and_unseen_categories_encode_as_zeros():
    encoder = OneHot().fit([["b", 2], ["a", None], ["?", 1], ["a", np.nan]])
    assert encoder.symbols == [["a", "b"], [1, 2]]
    assert encoder.transform([["b", 1], ["z", np.nan]]).tolist() == [[0, 1, 1, 0], [0, 0, 0, 0]]


def test_declared_category_order_is_preserved():
    assert OneHot(["cba"]).fit([["a"]]).transform([["c"]]).tolist() == [[1, 0, 0]]


def test_row_list_is_encoded_like_the_fitted_dataframe():
    pandas = pytest.importorskip("pandas")
    encoder = OneHot().fit(pandas.DataFrame({"doors": [2, 4], "colour": ["red", "blue"]}))
    assert encoder.transform([[4, "red"]]).tolist() == [[0, 1, 0, 1]]


@pytest.mark.parametrize("cell", [np.nan, None, "n/a"])
@pytest.mark.parametrize("encoder", [Standardise(), Chain(Log(), MinMax())], ids=repr)
def test_invalid_cell_is_reported_with_row_and_column(encoder, cell):
    x = np.ones((5000, 2), object)
    machine = Regressor(Identity(), encoder=encoder.fit(x))
    x[4321, 1] = cell
    with pytest.raises(ValueError, match="row 4321, column 1"):
        machine.predict(x)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: MinMax().transform([[1]]), "not fitted"),
        (lambda: MinMax().fit(np.ones((0, 2))), "no rows"),
        (lambda: MinMax().fit([[1, 2]]).transform([[1]]), r"\(2,\) but got \(1,\)"),
        (lambda: Log().fit([[0, 0]]).transform([[0, -3]]), "column 1 has the minimum -3"),
        (lambda: OneHot(["ab"]).fit([["a", "b"]]), "1 columns"),
        (lambda: Chain(Log, MinMax), "encoders"),
    ],
)
def test_invalid_encoder_call_raises_a_descriptive_error(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()
