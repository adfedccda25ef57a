"""A network with adapters is the network with their changes added to its weights."""

import copy

import pytest
import torch
from torch import nn

from maml.models.lora import SCALE, LoRA, add_lora
from tests.support.backbones import timm, transformers

SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4}
VIT = {"img_size": 32, "patch_size": 8, "depth": 1, "embed_dim": 16, "num_heads": 2}
TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
NETWORKS = {
    "eva02": lambda: timm.create_model("eva02_tiny_patch14_224", **VIT),
    "beit": lambda: timm.create_model("beit_base_patch16_224", **VIT),
    "swinv2": lambda: transformers.Swinv2Model(transformers.Swinv2Config(**SWIN)),
    "standardised weights": lambda: timm.create_model("test_nfnet"),
    "padded inputs": lambda: timm.layers.Conv2dSame(3, 4, 3, stride=2),
    "reflected inputs": lambda: nn.Conv2d(3, 4, 3, padding=2, dilation=2, padding_mode="reflect"),
    "multihead attention": lambda: transformers.SiglipVisionModel(
        transformers.SiglipVisionConfig(**TEXT, image_size=32, patch_size=8)
    ),
}


@pytest.mark.parametrize("kind", NETWORKS)
def test_every_adapter_changes_its_layers_weight_and_learns(kind):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = nn.Sequential(NETWORKS[kind]()).eval()
        plain, images = copy.deepcopy(network).double(), torch.rand(2, 3, 32, 32, dtype=torch.float64)
        add_lora(network.requires_grad_(False), 2)
        network.double()
        for name, layer in plain.named_modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and getattr(layer, "groups", 1) == 1:
                adapter = network.get_submodule(name)
                assert isinstance(adapter, LoRA)
                down, up = (
                    adapter.lora_A.default.weight,
                    nn.init.normal_(adapter.lora_B.default.weight, std=0.1),
                )
                layer.weight.data += SCALE * (up.flatten(1) @ down.flatten(1)).view_as(layer.weight)
    found, expected = (getattr(out, "pooler_output", out) for out in (network(images), plain(images)))
    torch.testing.assert_close(found, expected)
    found.square().sum().backward()
    assert [name for name, p in network.named_parameters() if p.requires_grad and p.grad is None] == []
