from collections import namedtuple

import pytest
import torch
from torch import nn

import maml
from maml import Objective, UserError


def arguments_for(inputs):
    heard = []

    class Listening(nn.Linear):
        def forward(self, *args, **kwargs):
            heard.append((args, kwargs))
            return self.weight.sum()

    maml.adapt(Listening(1, 1), lambda output, _: output, (inputs, torch.ones(1)))
    return heard[0]


def test_tuples_are_positional_dicts_are_keywords_and_the_rest_is_one_argument():
    one, two = torch.tensor([1]), torch.tensor([2])
    assert arguments_for((one, two)) == ((1, 2), {})
    assert arguments_for({"a": one}) == ((), {"a": 1})
    assert arguments_for([one, two]) == (([1, 2],), {})
    pair = namedtuple("Pair", "a b")(one, two)
    assert arguments_for(pair) == (((1, 2),), {})


def test_a_packed_sequence_is_one_argument():
    packed = nn.utils.rnn.pack_sequence([torch.ones(1)])
    (heard,), keywords = arguments_for(packed)
    assert (type(heard), heard.data, heard.batch_sizes, keywords) == (type(packed), 1, 1, {})


def evaluate(function):
    tasks = torch.tensor([[3.0]])
    return maml.meta_evaluate(nn.Linear(1, 1), Objective(function), tasks, tasks, steps=0)


def test_an_objective_may_hand_over_its_outputs():
    alone, both = evaluate(lambda model, x: x), evaluate(lambda model, x: (x, 2 * x))
    assert (alone.losses.tolist(), alone.outputs) == ([3], None)
    assert (both.losses.tolist(), both.outputs.tolist()) == ([3], [[6]])


@pytest.mark.parametrize(("value", "message"), [(1.0, "a float"), (torch.ones(2), r"shape \(2,\)")])
def test_a_loss_is_one_number_in_a_tensor(value, message):
    with pytest.raises(UserError, match=message):
        evaluate(lambda model, batch: value)
