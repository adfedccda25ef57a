"""The ``model`` section of a meta-learning run."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Annotated, Any

import torch
from torch import nn

from maml.app.config.arguments import as_path
from maml.app.config.model_fit import Fit, check_fit
from maml.app.config.starting_weights import load_starting_weights
from maml.app.config.targets import instantiate_network
from maml.data.sampling.episodes import TaskSet
from maml.errors import UserError
from maml.models import LSTM, MLP, Conv4, ResNet12
from maml.models.backbone import VERSION, Backbone, version_of
from maml.models.pretrained import LEARNING, Pretrained
from maml.validation import NonNegative, Range, Size

# Their sections' keys are their arguments.
_NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "conv4": Conv4,
    "mlp": MLP,
    "resnet12": ResNet12,
    "lstm": LSTM,
}
OWN_MODEL_ADVICE = (
    "For a class of your own, write model=custom model._target_=my_module.MyClass, "
    "and each argument as +model.NAME=VALUE."
)


@dataclass
class ModelConfig:
    name: str
    state_dict: str | None = field(default=None, kw_only=True)

    def build(self, input_shape: Sequence[int], outputs: int) -> nn.Module:
        """With fresh weights or a backbone's, on the CPU. It needs no data."""
        if self.name in ("conv4", "resnet12"):
            self._require_images(input_shape)
        arguments = {key: value for key, value in asdict(self).items() if key not in ("name", "state_dict")}
        return _NETWORKS[self.name](input_shape, outputs, **arguments)

    def prepare(self, tasks: TaskSet, device: torch.device, fit: Fit) -> nn.Module:
        """As training starts: on ``device``, tried on the data, and with the starting weights."""
        if not tasks.input_shape and not isinstance(self, CustomModelConfig):
            raise UserError(
                f"model={self.name} takes one tensor, and {tasks.label} has other inputs. " + OWN_MODEL_ADVICE
            )
        model = self.build(tasks.input_shape, tasks.outputs).to(device)
        check_fit(model, tasks, device, fit)
        if self.state_dict is not None:
            load_starting_weights(
                model, as_path(self.state_dict), tasks.outputs, None if fit == "nothing" else tasks
            )
        return model

    def follow(self, checkpoint: dict[str, Any]) -> None:
        self.state_dict = None

    def _require_images(self, input_shape: Sequence[int]) -> None:
        if len(input_shape) != 3:
            raise UserError(
                f"model={self.name} takes images, and these inputs have shape {tuple(input_shape)}. "
                "Use model=mlp, or model=lstm for sequences."
            )


@dataclass
class Conv4Config(ModelConfig):
    filters: Annotated[int, Size(1, 4_096)]
    downsample: Annotated[str, ("stride", "pool")]
    head: Annotated[str, ("flatten", "mean")]
    normalize: bool = False
    head_std: NonNegative | None = None
    centre: bool = False


@dataclass
class MLPConfig(ModelConfig):
    hidden: list[Annotated[int, Size(1, 65_536)]]


@dataclass
class ResNet12Config(ModelConfig):
    widths: list[Annotated[int, Size(1, 8_192)]]


@dataclass
class LSTMConfig(ModelConfig):
    units: Annotated[int, Size(1, 16_384)]
    layers: Annotated[int, Size(1, 100)]


@dataclass
class PretrainedConfig(ModelConfig):
    id: str
    revision: str | None
    learn: Annotated[str, LEARNING]
    blocks: Annotated[int, Range(1, 10_000)]
    lora_rank: Annotated[int, Size(1, 4_096)]

    def __post_init__(self) -> None:
        self.version = VERSION  # No key: only a checkpoint changes it.

    @cached_property
    def source(self) -> Backbone:
        return Backbone.find(self.id, self.revision, self.version)

    def build(self, input_shape: Sequence[int], outputs: int) -> nn.Module:
        self._require_images(input_shape)
        size = input_shape[-1]
        return Pretrained(
            self.source, size, outputs, learn=self.learn, blocks=self.blocks, rank=self.lora_rank
        )

    def follow(self, checkpoint: dict[str, Any]) -> None:
        super().follow(checkpoint)
        pin = checkpoint.get("backbone", {})
        self.version = version_of(pin) if pin else VERSION
        self.__dict__.pop("source", None)  # It may have been found with another version.
        if pin.get("id") == self.id:  # The hub's main branch may have moved on.
            self.revision = pin["revision"]


@dataclass
class CustomModelConfig(ModelConfig):
    _target_: str
    arguments: Any

    def build(self, input_shape: Sequence[int], outputs: int) -> nn.Module:
        return instantiate_network("model", {**self.arguments, "_target_": self._target_})


MODEL_VARIANTS: dict[str, type] = {
    "conv4": Conv4Config,
    "mlp": MLPConfig,
    "resnet12": ResNet12Config,
    "lstm": LSTMConfig,
    "pretrained": PretrainedConfig,
    "custom": CustomModelConfig,
}
