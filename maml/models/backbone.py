"""A pretrained image network from timm or transformers, on Hugging Face's hub or in a folder.

Only settings and safetensors files are fetched and read, so no code from there runs and nothing is unpickled.
"""

import hashlib
import inspect
import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from maml.errors import UserError
from maml.extras import require

DEFAULT_BACKBONE = "facebook/dinov2-small"

_CONFIG, _PROCESSOR, _WEIGHTS = "config.json", "preprocessor_config.json", "model*.safetensors"
_INDEX = "model.safetensors.index.json"
_FILES = (_CONFIG, _PROCESSOR, _WEIGHTS, _INDEX)
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preprocessing:
    """The pixels a side and the normalisation that the network's publisher gives."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    #: Of red, green and blue. Some networks take blue first.
    order: tuple[int, ...] = (0, 1, 2)


class Features(nn.Module):
    """From grey or colour images with values from 0 to 1, to one vector each."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, preprocessing: Preprocessing, output: str | None = None) -> None:
        """`output` is the entry of a transformers model's result that holds the features."""
        super().__init__()
        self.network, self._output, self._order = network, output, list(preprocessing.order)
        takes = inspect.signature(network.forward).parameters
        # Or a vision transformer takes only the size that it was trained at.
        self._options = {key: True for key in ("interpolate_pos_encoding",) if key in takes}
        for name in ("mean", "std"):
            values = torch.tensor(getattr(preprocessing, name), device="cpu")
            self.register_buffer(name, values[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1] == 3 and self._order != [0, 1, 2]:
            images = images[:, self._order]
        result = self.network((images - self.mean) / self.std, **self._options)
        if self._output is None:
            return result  # type: ignore[no-any-return]
        features: Tensor = result[self._output]
        if features.ndim == 4:
            return features.mean(dim=(2, 3))
        return features[:, 0] if features.ndim == 3 else features


@dataclass(frozen=True)
class Backbone:
    """The files of one network, on this machine."""

    id: str
    folder: Path
    #: The hub's commit. None for a folder.
    revision: str | None
    sha256: str

    @classmethod
    def find(cls, id: str, revision: str | None = None) -> "Backbone":
        """A folder of that name wins. Anything else is fetched from the hub once, and kept in its cache."""
        folder = Path(os.path.expanduser(id))
        if folder.is_dir():
            revision = None
        else:
            folder = _download(id, revision)
            revision = folder.name
        if not (folder / _CONFIG).is_file():
            raise UserError(
                f"The backbone {id} has no {_CONFIG}. Give a name such as {DEFAULT_BACKBONE}, or a folder "
                "that transformers' save_pretrained or timm's save_for_hf wrote."
            )
        if not any(folder.glob(_WEIGHTS)):
            raise UserError(
                f"The backbone {id} has no model.safetensors. Other weight files are pickles, which can run "
                "code, so they are not read. If you trust it, load it yourself and save it as safetensors."
            )
        digest = hashlib.sha256()
        for path in (path for pattern in _FILES for path in sorted(folder.glob(pattern))):
            with _explaining(id), path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return cls(id, folder, revision, digest.hexdigest())

    def pin(self) -> dict[str, str | None]:
        """What a checkpoint keeps in the place of the weights."""
        return {"id": self.id, "revision": self.revision, "sha256": self.sha256}

    def check_is(self, pin: dict[str, Any]) -> None:
        if pin["sha256"] != self.sha256:
            at = f" at revision {pin['revision']}" if pin["revision"] else ""
            raise UserError(
                f"The run holds only its changes to the backbone {pin['id']}{at}, and the files of {self.id} "
                "are not those that it started from. Set model.id to a copy of those."
            )

    @cached_property
    def preprocessing(self) -> Preprocessing:
        with _explaining(self.id):
            config = self._config()
            return _timm_preprocessing(config) if _is_timm(config) else self._transformers_preprocessing()

    def load(self, size: int | None = None) -> Features:
        """On the CPU and in eval mode, for images of `size` pixels a side: by default its own."""
        preprocessing = self.preprocessing
        # Its layers draw weights that the file then replaces.
        with _explaining(self.id), torch.random.fork_rng(devices=[]):
            if _is_timm(config := self._config()):
                return Features(self._load_timm(config, size or preprocessing.size), preprocessing).eval()
            network, output = self._load_transformers()
            return Features(network, preprocessing, output).eval()

    def _config(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / _CONFIG).read_bytes()))

    def _load_timm(self, config: dict[str, Any], size: int) -> nn.Module:
        timm = require("timm", "pretrained", f"The backbone {self.id}")
        if not (self.folder / "model.safetensors").is_file():  # timm would try a pickle beside it first.
            raise UserError(f"The backbone {self.id} has no model.safetensors.")
        fixed = config.get("pretrained_cfg", config).get("fixed_input_size")
        return timm.create_model(  # type: ignore[no-any-return]
            f"local-dir:{self.folder}",
            pretrained=True,
            pretrained_cfg_overlay={"custom_load": False},
            num_classes=0,
            img_size=size if fixed else None,
        )

    def _load_transformers(self) -> tuple[nn.Module, str]:
        transformers, config = self._transformers_config()
        self._refuse_other_weights()
        if hasattr(config, "mask_ratio"):  # A masked autoencoder hides random patches even in eval mode.
            config.mask_ratio = 0.0
        kind = transformers.MODEL_MAPPING[type(config)]
        with _quiet(transformers):
            network, report = transformers.AutoModel.from_pretrained(
                self.folder,
                config=config,
                trust_remote_code=False,
                use_safetensors=True,
                # A config could otherwise name a kernel on the hub, which is code.
                attn_implementation="sdpa" if getattr(kind, "_supports_sdpa", False) else "eager",
                dtype=torch.float32,
                output_loading_info=True,
            )
        # A classifier's file has no weights for the pooler that its base class adds.
        if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
            raise UserError(
                f"The backbone {self.id} lacks {len(missing)} of its weights, such as {missing[0]}."
            )
        if report["missing_keys"]:
            network.pooler = None
        network = getattr(network, "vision_model", network)  # Half of a model of images and text.
        if "pixel_values" not in inspect.signature(network.forward).parameters:
            raise self._takes_no_images()
        size = self.preprocessing.size
        with torch.no_grad():
            result = network(torch.zeros(1, 3, size, size, device="cpu"))
        return network, "pooler_output" if "pooler_output" in result else "last_hidden_state"

    def _refuse_other_weights(self) -> None:
        """transformers would read these files, which are not pinned and may be pickles."""
        named = [self._config().get("transformers_weights")]
        if (index := self.folder / _INDEX).is_file():
            named += json.loads(index.read_bytes())["weight_map"].values()
        own = {_INDEX, None, *(path.name for path in self.folder.glob(_WEIGHTS))}
        adapters = [path.name for path in self.folder.glob("adapter_config.json")]
        if others := [name for name in named if name not in own] + adapters:
            raise UserError(
                f"The backbone {self.id} also takes weights through {others[0]}, and only {_WEIGHTS} is "
                "read. Load it yourself, merge any adapter, and save_pretrained it into a new folder."
            )

    def _transformers_config(self) -> tuple[Any, Any]:
        transformers = require("transformers", "pretrained", f"The backbone {self.id}")
        if self._config().get("model_type") not in transformers.CONFIG_MAPPING:
            raise UserError(
                f"The backbone {self.id} is of no kind that timm or transformers has built in. Code that "
                "comes with a model is never run. For a class that you trust, use model=custom."
            )
        return transformers, transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    def _transformers_preprocessing(self) -> Preprocessing:
        transformers, config = self._transformers_config()
        config = getattr(config, "vision_config", config)
        if not (self.folder / _PROCESSOR).is_file():
            if not hasattr(config, "num_channels"):
                raise self._takes_no_images()
            size = getattr(config, "image_size", 224)
            log.warning(
                "%s has no %s, so it gets %s pixels and ImageNet's normalisation.", self.id, _PROCESSOR, size
            )
            return Preprocessing(size, _IMAGENET_MEAN, _IMAGENET_STD)
        with _quiet(transformers):
            processor = transformers.AutoImageProcessor.from_pretrained(self.folder, trust_remote_code=False)
        # Families differ in their settings, so see what it makes of black, red, green and blue.
        colours = [Image.new("RGB", (32, 32), rgb) for rgb in ("#000", "#f00", "#0f0", "#00f")]
        made = processor(colours, return_tensors="pt")["pixel_values"]
        size = made.shape[-1]
        black, *others = made[:, :, size // 2, size // 2].double()
        slopes, order = (torch.stack(others) - black).max(dim=0)
        mean, std = (-black / slopes).tolist(), slopes.reciprocal().tolist()
        return Preprocessing(size, tuple(mean), tuple(std), tuple(order.tolist()))

    def _takes_no_images(self) -> UserError:
        return UserError(
            f"The backbone {self.id} takes no images. For text, use model=custom: see docs/hugging-face.md."
        )


def _is_timm(config: dict[str, Any]) -> bool:
    return "architecture" in config


def _timm_preprocessing(config: dict[str, Any]) -> Preprocessing:
    own = config.get("pretrained_cfg", config)
    return Preprocessing(
        own.get("input_size", [224])[-1],
        tuple(own.get("mean", _IMAGENET_MEAN)),
        tuple(own.get("std", _IMAGENET_STD)),
    )


def _download(id: str, revision: str | None) -> Path:
    hub = require("huggingface_hub", "pretrained", f"The backbone {id}, which is no folder,")
    from huggingface_hub.utils import disable_progress_bars

    try:
        with nullcontext() if sys.stderr.isatty() else disable_progress_bars():
            return Path(hub.snapshot_download(id, revision=revision, allow_patterns=list(_FILES)))
    except Exception as error:  # The hub's client has kinds of its own, and passes on its HTTP library's.
        cause = next(filter(None, str(error).splitlines()), type(error).__name__)
        raise UserError(
            f"The backbone {id} is not a folder, and cannot be fetched from Hugging Face: {cause}\n"
            f"Give a folder, or a name such as {DEFAULT_BACKBONE} or timm/resnet18.a1_in1k."
        ) from error


@contextmanager
def _explaining(id: str) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError, ImportError):
        raise
    except Exception as error:  # Each library reports a damaged or odd file in ways of its own.
        raise UserError(f"Cannot load the backbone {id}: {type(error).__name__}: {error}") from error


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Without its bar, and its table of the classifier's weights that are left out on purpose."""
    theirs = transformers.utils.logging
    verbosity, had_bar = theirs.get_verbosity(), theirs.is_progress_bar_enabled()
    theirs.set_verbosity_error()
    theirs.disable_progress_bar()
    try:
        yield
    finally:
        theirs.set_verbosity(verbosity)
        if had_bar:
            theirs.enable_progress_bar()
