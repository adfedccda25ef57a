"""Tiny random backbones in folders, as timm and transformers save them, and folders of images for them."""

import json

import pytest
import torch
from PIL import Image

timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

MEAN, STD = (0.3, 0.5, 0.6), (0.2, 0.3, 0.4)
_VIT = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
_VIT |= {"image_size": 16, "patch_size": 8, "initializer_range": 0.2}


def save_timm(folder, architecture="resnet10t", seed=0, **arguments):
    arguments = arguments or {"channels": [8, 8, 8, 16], "stem_width": 8}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = timm.create_model(architecture, num_classes=3, **arguments)
        for layer in (layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
            layer.weight.data.uniform_(0.5, 1.5)
            layer.momentum = 1.0
        model(torch.randn(32, 3, 2, 2).kron(torch.ones(1, 1, 8, 8)))  # For its running statistics.
    folder.mkdir(parents=True, exist_ok=True)
    own = model.pretrained_cfg | {"input_size": [3, 16, 16], "mean": MEAN, "std": STD}
    config = {"architecture": architecture, "num_classes": 3, "model_args": arguments, "pretrained_cfg": own}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.save_file(model.state_dict(), folder / "model.safetensors")
    return model.eval()


def save_transformers(folder, kind="Dinov2Model", processor=True, **settings):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        kind = getattr(transformers, kind)
        model = kind(kind.config_class(**(settings or _VIT)))
    model.save_pretrained(folder)
    if processor:
        sizes = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
        transformers.BitImageProcessor(**sizes, image_mean=MEAN, image_std=STD).save_pretrained(folder)
    return model.eval()


def photo(kind, variant=0):
    """Each kind is its own pattern of colours, and a variant adds a little noise."""
    blocks = torch.rand(3, 2, 2, generator=torch.Generator().manual_seed(kind)).kron(torch.ones(1, 12, 12))
    noise = torch.rand(3, 24, 24, generator=torch.Generator().manual_seed(1000 * kind + variant + 1))
    return Image.fromarray((blocks * 215 + noise * 40).byte().permute(1, 2, 0).numpy())


def save_photos(folder, counts, first=0):
    for kind, (label, count) in enumerate(counts.items()):
        (folder / label).mkdir(parents=True, exist_ok=True)
        for variant in range(first, first + count):
            photo(kind, variant).save(folder / label / f"{variant}.png")
    return folder
