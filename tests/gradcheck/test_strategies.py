import numpy as np
from hypothesis import find, given

from bprop.gradcheck import check
from bprop.gradcheck.strategies import cases
from bprop.modules import Linear, NN2Layer, Subsample


@given(cases(NN2Layer))
def test_generated_cases_have_distinct_sizes_and_nonzero_biases(case):
    module, x = case
    _, hidden_bias, _, output_bias = (param.x for param in module.params())
    assert len({x.shape[1], hidden_bias.size, output_bias.size}) == 3
    assert hidden_bias.all() and output_bias.all()


def test_batch_sizes_of_one_and_more_are_generated():
    assert len(find(cases(Linear), lambda case: len(case[1]) == 1)[1]) == 1
    assert len(find(cases(Linear), lambda case: len(case[1]) > 2)[1]) == 3


@given(cases(Subsample, low=1, high=2))
def test_strategy_falls_back_to_the_example_if_the_module_is_not_constructible_from_sizes(case):
    assert case[1].ndim == 4
    assert case[1].min() >= 1


def test_a_failure_shrinks_to_the_smallest_shape():
    class DropsThirdColumn(Linear):
        def bprop(self, inp, out):
            super().bprop(inp, out)
            inp.dx *= np.arange(self.n_in) != 2

    module, x = find(cases(DropsThirdColumn), lambda case: not check(*case))
    assert (x.shape, module.weight.x.shape) == ((2, 3), (1, 3))
