import pytest
import torch
import torch.nn.functional as F

from maml import UserError
from maml.models import ResNet12


def test_the_default_has_the_published_size():
    with torch.device("meta"):
        model = ResNet12((3, 84, 84), 5)
    assert sum(parameter.numel() for parameter in model[:-1].parameters()) == 12_424_320
    assert list(dict(model.named_children()))[-1] == "head"


def test_it_is_the_network_written_out():
    model = ResNet12((2, 17, 20), 3, widths=(3, 4, 5, 6)).double()
    images = x = torch.randn(4, 2, 17, 20, dtype=torch.float64)

    def unit(x, layers):
        return F.batch_norm(F.conv2d(x, layers.conv.weight, padding="same"), None, None, training=True)

    for block in model[:4]:
        hidden = F.leaky_relu(unit(F.leaky_relu(unit(x, block.unit1), 0.1), block.unit2), 0.1)
        x = F.max_pool2d(F.leaky_relu(unit(hidden, block.unit3) + unit(x, block.shortcut), 0.1), 2)
    torch.testing.assert_close(model(images), x.mean((2, 3)) @ model.head.weight.T)


@pytest.mark.parametrize(
    ("shape", "widths", "message"),
    [((1, 15, 28), (4,) * 4, "16x16"), ((28,), (4,) * 4, "needs images"), ((1, 28, 28), (4,), "four widths")],
)
def test_what_does_not_fit_is_refused(shape, widths, message):
    with pytest.raises(UserError, match=message):
        ResNet12(shape, 5, widths=widths)
