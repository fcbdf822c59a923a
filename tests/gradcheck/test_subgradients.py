import numpy as np
import pytest

from bprop.gradcheck import check_function


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("at_zero", "verdict"), [(0.0, "pass"), (0.5, "pass"), (1.0, "fail")])
def test_subgradient_of_the_norm_at_zero_must_be_in_the_unit_ball(at_zero, verdict, seed):
    x = np.random.default_rng(seed).standard_normal((3, 4))
    x[1] = 0

    def vjp(dy, x):
        norms = np.linalg.norm(x, axis=1, keepdims=True)
        return (dy[:, None] * np.where(norms > 0, x / np.where(norms > 0, norms, 1), at_zero),)

    assert check_function(lambda x: np.linalg.norm(x, axis=1), vjp, x, rng=seed).verdict == verdict
