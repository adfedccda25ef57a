import copy
import math
import pickle

import pytest
import torch
from torch import nn

from maml import UserError
from maml.models import Conv4


@pytest.mark.parametrize(
    ("shape", "options", "features"),
    [
        ((1, 28, 28), {}, 256),
        ((1, 28, 28), {"head": "mean"}, 64),
        ((1, 28, 28), {"downsample": "pool"}, 64),
        ((3, 84, 84), {"downsample": "pool", "filters": 32}, 800),
        ((3, 17, 33), {"filters": 4}, 4 * 2 * 3),
    ],
)
def test_feature_counts(shape, options, features):
    model = Conv4(shape, 5, **options)
    assert model.head.in_features == features
    assert model(torch.rand(2, *shape)).shape == (2, 5)


def test_weights_are_glorot_uniform_and_biases_zero():
    layers = [layer for layer in Conv4((1, 28, 28), 5) if isinstance(layer, nn.Conv2d | nn.Linear)]
    for layer, fans in zip(layers, [9 + 576, 1152, 1152, 1152, 256 + 5], strict=True):
        assert 0.95 < layer.weight.abs().max() / math.sqrt(6 / fans) < 1.0001
        assert not layer.bias.any()


def test_batch_norm_uses_the_batch_in_either_mode():
    model, x = Conv4((1, 28, 28), 5), torch.rand(4, 1, 28, 28)
    assert torch.equal(model.train()(x), model.eval()(x))
    assert not torch.allclose(model(x)[:2], model(x[:2]))


def test_checkpoint_keys():
    layers = [f"{kind}{block}" for block in range(1, 5) for kind in ("conv", "norm")] + ["head"]
    keys = [f"{layer}.{name}" for layer in layers for name in ("weight", "bias")]
    assert list(Conv4((1, 28, 28), 5).state_dict()) == keys


def test_slices_and_copies():
    model, x = Conv4((1, 28, 28), 5), torch.rand(4, 1, 28, 28)
    assert model[:-1].conv1 is model[0]
    assert torch.equal(model[-1](model[:-1](x)), model(x))
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(clone(x), model(x))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"input_shape": (1,)}, "needs images"),
        ({"input_shape": (1, 15, 28), "downsample": "pool"}, "at least 16x16"),
        ({"downsample": "avg"}, "downsample cannot be .avg.*stride, pool"),
        ({"head": "max"}, "head cannot be .max.*flatten, mean"),
        ({"head_std": -1}, "head_std must be a number of at least 0"),
        ({"filters": 0}, "filters"),
        ({"outputs": 2.5}, "outputs"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises(UserError, match=cause):
        Conv4(**{"input_shape": (1, 28, 28), "outputs": 5, **options})


def test_a_drawing_is_centred_to_the_same_image_wherever_and_however_large_it_was():
    def blots(x, y, size):
        rows, columns = torch.meshgrid(torch.arange(64.0), torch.arange(64.0), indexing="ij")
        parts = ((x, y), (x + 3 * size, y + size))
        return sum((-((columns - a) ** 2 + (rows - b) ** 2) / size**2).exp() for a, b in parts)[None]

    drawings = torch.stack([blots(12, 15, 3), blots(30, 40, 5), torch.zeros(1, 64, 64)])
    small, large, blank = Conv4((1, 64, 64), 2, centre=True)[0](drawings)
    assert (small - large).abs().max() < 0.06
    assert not blank.any()
    line, shares = torch.linspace(-1, 1, 64), large[0] / large.sum()
    sides = torch.stack([shares.sum(dim=0), shares.sum(dim=1)])
    assert (sides @ line).abs().max() < 0.01
    assert (sides @ line**2).sum().sqrt().item() == pytest.approx(0.55, abs=0.02)
