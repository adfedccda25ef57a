import torch

from maml.kernels import definition
from tests.support.conv_strategy import conv_cases, given, settings, st
from tests.support.kernel_calls import calls


@settings(max_examples=40)
@given(case=conv_cases(sugar=False), place=st.integers(0, 10**6))
def test_the_terms_add_up_to_the_element(case, place):
    for (shape, direction, a, b, bias), expected in calls(case, torch.float64):
        index = tuple(map(int, torch.unravel_index(torch.tensor(place % expected.numel()), expected.shape)))
        total = definition.terms(shape, direction, a, b, index).sum() + (
            0 if bias is None else bias[index[1]]
        )
        torch.testing.assert_close(total, expected[index])
