"""Low-rank adapters (Hu et al. 2021) that act however a network uses its layers.

An adapter that only adds to a layer's output misses the networks that read the layer's `weight` and never
call it, such as EVA-02, BEiT and SwinV2, and the layers that standardise their weight or pad their input.
"""

from typing import Any

from torch import Tensor, nn
from torch.func import functional_call

# LoRA's alpha over its rank.
SCALE = 2


class LoRA(nn.Module):
    """Stands for `base_layer` with a low-rank change to its weight. Its tensors have peft's names."""

    def __init__(self, layer: nn.Linear | nn.Conv2d, rank: int) -> None:
        super().__init__()
        down: nn.Module
        up: nn.Linear | nn.Conv2d
        if isinstance(layer, nn.Linear):
            down = nn.Linear(layer.in_features, rank, bias=False)
            up = nn.Linear(rank, layer.out_features, bias=False)
        else:
            names = ("kernel_size", "stride", "padding", "dilation", "padding_mode")
            down = nn.Conv2d(layer.in_channels, rank, bias=False, **{n: getattr(layer, n) for n in names})
            up = nn.Conv2d(rank, layer.out_channels, 1, bias=False)
        nn.init.zeros_(up.weight)
        self.base_layer = layer
        self.lora_A, self.lora_B = nn.ModuleDict({"default": down}), nn.ModuleDict({"default": up})

    @property
    def weight(self) -> Tensor:
        down, up = (self.get_submodule(f"lora_{half}.default").weight.flatten(1) for half in "AB")  # type: ignore[operator]
        return self.base_layer.weight + SCALE * (up @ down).view(self.base_layer.weight.shape)

    def forward(self, inputs: Tensor, *more: Any, **options: Any) -> Any:
        if type(self.base_layer).forward in (nn.Linear.forward, nn.Conv2d.forward):
            # The same, without a gradient of the whole weight's size.
            return self.base_layer(inputs) + SCALE * self.lora_B["default"](self.lora_A["default"](inputs))
        return functional_call(self.base_layer, {"weight": self.weight}, (inputs, *more), options)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "weight":
                raise
            return getattr(super().__getattr__("base_layer"), name)


def add_lora(network: nn.Module, rank: int) -> None:
    """To every linear layer and every convolution without groups."""
    adapters: dict[nn.Module, LoRA] = {}
    for name, layer in reversed(list(network.named_modules(remove_duplicate=False))):
        if isinstance(layer, nn.Linear | nn.Conv2d) and getattr(layer, "groups", 1) == 1:
            network.set_submodule(name, adapters.setdefault(layer, LoRA(layer, rank)))
