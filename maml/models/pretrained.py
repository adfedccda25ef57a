"""A classifier on a pretrained backbone, with a choice of what learns."""

import math
from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maml.errors import UserError
from maml.extras import require
from maml.models.backbone import Backbone, Features
from maml.models.lora import SCALE, add_lora

LEARNING = ("nothing", "last", "lora", "all")
# The features' length at the start. Between two such vectors, a squared distance is 20 times 1 - cosine.
_LENGTH = math.sqrt(10)


class Neck(nn.Module):
    """Gives every example's features one length, so that any backbone suits the same rates."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(width))
        self.log_length = nn.Parameter(torch.tensor(math.log(_LENGTH)))

    def forward(self, features: Tensor) -> Tensor:
        return self.log_length.exp() * F.normalize(F.normalize(features, dim=-1) - self.centre, dim=-1)


class Pretrained(nn.Module):
    """`backbone`, `neck` and a linear `head`. It takes images, or the backbone's features of them.

    The backbone stays in eval mode, so its running statistics never move and it has no dropout.
    """

    def __init__(
        self, source: Backbone, size: int, outputs: int, *, learn: str, blocks: int = 4, rank: int = 8
    ) -> None:
        super().__init__()
        self.source, self.size = source, size
        self.backbone = source.load(size)
        self.backbone.requires_grad_(learn == "all")
        if learn == "last":
            _unfreeze_last(self.backbone, blocks, source.id)
        elif learn == "lora":
            (_add_peft_lora if source.version == 1 else add_lora)(self.backbone.network, rank)
            self.backbone.eval()
        width = feature_width(self.backbone, size, source.id)
        self.neck, self.head = Neck(width), nn.Linear(width, outputs)
        # One inner step then makes it a comparison with each class's examples.
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        held = self.backbone.state_dict(prefix="backbone.", keep_vars=True)
        self._unchanged = {name for name, tensor in held.items() if not tensor.requires_grad}

    def forward(self, inputs: Tensor) -> Tensor:
        features = inputs if inputs.ndim == 2 else self.backbone(inputs)
        return self.head(self.neck(features))  # type: ignore[no-any-return]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        return self

    @property
    def is_as_published(self) -> bool:
        """Whether the backbone is, and will stay, what its files hold."""
        return len(self._unchanged) == len(self.backbone.state_dict())

    def changes(self) -> dict[str, Any]:
        """The state dict, less all that the backbone's files hold."""
        return {name: value for name, value in self.state_dict().items() if name not in self._unchanged}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """It also takes what `changes` gives."""
        own = self.backbone.state_dict(prefix="backbone.")
        self._unchanged -= {
            name
            for name in self._unchanged & state_dict.keys()
            if not torch.equal(own[name], state_dict[name].to(own[name]))
        }
        return super().load_state_dict({**own, **state_dict}, strict, assign)


@torch.no_grad()
def feature_width(backbone: Features, size: int, id: str) -> int:
    try:
        return backbone(torch.zeros(1, 3, size, size)).shape[1]  # type: ignore[no-any-return]
    except (RuntimeError, ValueError, AssertionError) as error:
        raise UserError(f"The backbone {id} cannot take images of {size} pixels a side: {error}") from error


def _unfreeze_last(backbone: nn.Module, count: int, id: str) -> None:
    """The last `count` blocks, or as many as there are, and whatever follows them."""
    if not (blocks := _blocks(backbone)[-count:]):
        raise UserError(f"No blocks were found in {id}. Use model.learn=all or model.learn=lora.")
    parameters, first = list(backbone.parameters()), next(blocks[0].parameters())
    for parameter in parameters[[p is first for p in parameters].index(True) :]:
        parameter.requires_grad_()


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost members of lists and sequences that are themselves made of layers with weights."""
    found = []
    for child in module.children():
        is_member = isinstance(module, nn.Sequential | nn.ModuleList)
        is_compound = any(list(part.parameters()) for part in child.children())
        is_block = is_member and is_compound and not isinstance(child, nn.Sequential | nn.ModuleList)
        found += [child] if is_block else _blocks(child)
    return found


def _add_peft_lora(network: nn.Module, rank: int) -> None:
    """The adapters that stored runs of version 1 have."""
    peft = require("peft", "lora", "This run's LoRA")
    layers = [
        name
        for name, layer in network.named_modules()
        if type(layer) in (nn.Linear, nn.Conv2d) and getattr(layer, "groups", 1) == 1
    ]
    config = peft.LoraConfig(r=rank, lora_alpha=SCALE * rank, target_modules=layers)
    peft.inject_adapter_in_model(config, network)
