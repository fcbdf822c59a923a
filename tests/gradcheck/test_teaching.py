import numpy as np
import pytest

from bprop.gradcheck import jacobian, plot_jacobian, plot_steps
from bprop.modules import Linear

X = np.array([0.5, 1.0, 2.0])


def test_jacobian_supports_functions_and_modules():
    result = jacobian(np.cumsum, lambda dy, x: dy, X)
    assert np.allclose(result.measured, np.tri(3))
    assert np.array_equal(result.claimed, np.eye(3))
    assert np.allclose(jacobian(Linear(3, 1), X, argument="weight").measured, [X])


def test_invalid_arguments_raise_descriptive_errors():
    with pytest.raises(ValueError, match=r"choose from \[0, 'weight'\]"):
        jacobian(Linear(3, 1), X, argument="bias")
    with pytest.raises(ValueError, match="exceeds the limit"):
        jacobian(np.copy, lambda dy, x: dy, np.ones(3000))


def test_plot_jacobian_displays_the_error_matrix():
    figure = plot_jacobian(np.cumsum, lambda dy, x: dy, X)
    assert np.allclose(figure.axes[2].images[0].get_array(), -np.tri(3, k=-1))


@pytest.mark.parametrize(("factor", "low", "high"), [(1, 0, 1e-9), (1.01, 1e-5, 1)])
def test_plot_steps_reaches_a_small_error_only_for_a_correct_gradient(factor, low, high):
    figure = plot_steps(np.exp, lambda dy, x: factor * dy * np.exp(x), X)
    _, central, segment = (line.get_ydata().min() for line in figure.axes[0].lines)
    assert low < central < high and low < segment < high
