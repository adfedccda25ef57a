import pytest
import torch
from torch import nn

from maml import Objective, UserError
from maml.functional.objective import call, evaluate


def test_tuples_are_positional_dicts_are_keywords_and_the_rest_is_one_argument():
    def echo(*args, **kwargs):
        return args, kwargs

    packed = nn.utils.rnn.pack_sequence([torch.ones(1)])
    assert call(echo, (1, 2)) == ((1, 2), {})
    assert call(echo, {"a": 1}) == ((), {"a": 1})
    assert call(echo, [1, 2]) == (([1, 2],), {})
    assert call(echo, packed)[0][0] is packed


def test_an_objective_may_hand_over_its_outputs():
    model, x = nn.Identity(), torch.tensor([3.0])
    assert evaluate(model, Objective(lambda m, batch: m(batch)), x) == (3, None)
    loss, outputs = evaluate(model, Objective(lambda m, batch: (m(batch), "outputs")), x)
    assert (loss.shape, outputs) == ((), "outputs")


@pytest.mark.parametrize(("value", "message"), [(1.0, "a float"), (torch.ones(2), r"shape \(2,\)")])
def test_a_loss_is_one_number_in_a_tensor(value, message):
    with pytest.raises(UserError, match=message):
        evaluate(nn.Identity(), Objective(lambda model, batch: value), None)
