import pytest
import torch

from maml import UserError
from maml.models import MLP


def test_the_default_is_the_sinusoid_network():
    model, x = MLP((1,), 1), torch.linspace(-5, 5, 7)[:, None]
    first, second, head = model.linear1.weight, model.linear2.weight, model.head.weight
    assert [first.shape, second.shape, head.shape] == [(40, 1), (40, 40), (1, 40)]
    torch.testing.assert_close(model(x), ((x @ first.T).relu() @ second.T).relu() @ head.T)


@pytest.mark.parametrize("hidden", [(), [8, 4, 2]])
def test_images_are_flattened(hidden):
    assert MLP((3, 4, 5), 6, hidden=hidden)(torch.rand(2, 3, 4, 5)).shape == (2, 6)


def test_an_empty_layer_is_refused():
    with pytest.raises(UserError, match="hidden"):
        MLP((1,), 1, hidden=(40, 0))
