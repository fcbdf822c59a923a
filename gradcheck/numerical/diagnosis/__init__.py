"""Identify the bug that causes an incorrect gradient.

Each diagnostic predicts the numerical gradient from the analytic gradient, and yields a diagnosis
only if the prediction matches all sampled elements.
"""

from ..locate import ElementSearch, MeasuredElement
from . import chain_rule, layout, magnitude
from .evidence import Diagnosis, Evidence

#: Ordered from the most specific diagnostic to the least specific.
DIAGNOSTICS = (
    magnitude.diagnose_zero_gradient,
    magnitude.diagnose_upstream_use,
    magnitude.diagnose_conjugate,
    magnitude.diagnose_constant_factor,
    chain_rule.diagnose_resampled_mask,
    chain_rule.diagnose_missing_carry,
    magnitude.diagnose_sparsity,
    layout.diagnose_permuted_elements,
    layout.diagnose_missing_batch_sum,
    layout.diagnose_sum_over_all_axes,
    layout.diagnose_jacobian_structure,
    chain_rule.diagnose_overwritten_terms,
    chain_rule.diagnose_evaluation_point,
    magnitude.diagnose_small_error,
    chain_rule.diagnose_missing_factor,
    chain_rule.diagnose_missing_input,
    chain_rule.diagnose_missing_path,
)


def diagnose(search: ElementSearch, elements: list[MeasuredElement]) -> Diagnosis:
    """Return the first diagnosis that matches `elements`, of which at least one is incorrect."""
    evidence = Evidence(search, elements)
    for diagnostic in DIAGNOSTICS:
        for diagnosis in diagnostic(evidence):
            return diagnosis
    return "mismatch", "the analytic gradient differs from the numerical gradient"
