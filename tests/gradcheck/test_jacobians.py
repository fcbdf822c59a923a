import numpy as np
import pytest
from scipy import optimize, sparse
from scipy.sparse.linalg import aslinearoperator

from bprop.gradcheck import check_jacobian

TIMES = np.linspace(0, 4, 9)


def compute_residuals(p, times=TIMES):
    return p[0] * np.exp(-p[1] * times) + p[2]


def compute_jacobian(p, times=TIMES):
    decay = np.exp(-p[1] * times)
    return np.stack([decay, -p[0] * times * decay, np.ones_like(times)], axis=1)


@pytest.mark.parametrize(
    "convert", [np.asarray, np.ndarray.tolist, sparse.csr_array, aslinearoperator]
)
def test_dense_sparse_and_operator_jacobians_are_checked(convert):
    def compute_incorrect_jacobian(p):
        matrix = compute_jacobian(p)
        matrix[6, 1] *= 1.001
        return convert(matrix)

    assert check_jacobian(compute_residuals, lambda p: convert(compute_jacobian(p)), [2, 1, 0])
    (finding,) = check_jacobian(compute_residuals, compute_incorrect_jacobian, [2, 1, 0]).findings
    assert finding.index == (6, 1)
    assert finding.measured == pytest.approx(compute_jacobian([2, 1, 0])[6, 1], rel=1e-3)


def test_gradients_hessians_and_extra_arguments_are_supported():
    x = [0.3, -1.2, 2.0, 1.0]
    assert check_jacobian(optimize.rosen, optimize.rosen_der, x)
    assert check_jacobian(optimize.rosen_der, optimize.rosen_hess, x)
    assert check_jacobian(lambda x: (optimize.rosen(x), optimize.rosen_der(x)), True, x)
    assert check_jacobian(compute_residuals, compute_jacobian, [2, 1, 0], args=(TIMES[:4],))
    assert check_jacobian(np.sin, np.cos, 0.3)
    report = check_jacobian(optimize.rosen, lambda x: optimize.rosen_der(x) * [1, 1, 2, 1], x)
    assert report.findings[0].index == (0, 2)


def test_a_transposed_jacobian_is_diagnosed():
    for times in TIMES, TIMES[1:4]:
        report = check_jacobian(
            compute_residuals, lambda p, t: compute_jacobian(p, t).T, [2, 1, 0], (times,)
        )
        assert [finding.kind for finding in report.findings] == ["transposed"]


def test_error_in_a_low_magnitude_jacobian_row_is_located(monkeypatch):
    monkeypatch.setattr("bprop.gradcheck.adapters.jacobians.MAX_GROUPS", 16)
    scales = np.ones(600)
    scales[411] = 1e-12

    def compute_incorrect_jacobian(x):
        return sparse.diags_array(scales * np.cos(x) * np.where(scales < 1, 2, 1))

    report = check_jacobian(
        lambda x: scales * np.sin(x), compute_incorrect_jacobian, np.linspace(0.1, 1, 600)
    )
    assert [finding.index for finding in report.findings] == [(411, 411)]


def test_an_error_that_vanishes_at_x0_is_measured_at_an_offset():
    report = check_jacobian(lambda y: [y[0] + y[1] * y[2]], lambda y: [[1, y[2], -y[1]]], [1, 0, 0])
    (finding,) = report.findings
    assert finding.index == (0, 2) and finding.claimed == pytest.approx(-finding.measured, rel=1e-3)
