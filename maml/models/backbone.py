"""A pretrained image network from timm or transformers, on Hugging Face's hub or in a folder.

Only settings and safetensors files are fetched and read, so no code from there runs and nothing is unpickled.

An image's features are the network's pooled output. If a transformers model has none, they are what that
library's classifier gives to its last layer. Failing that, they are the class token, or the mean over
positions if there is no such token.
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
#: Of the way from a backbone's files to its features and adapters. A stored run keeps the one it began with.
VERSION = 2

_CONFIG, _PROCESSOR, _WEIGHTS = "config.json", "preprocessor_config.json", "model*.safetensors"
_INDEX = "model.safetensors.index.json"
# A processor of images and text keeps its image processor's settings in here.
_JOINT_PROCESSOR = "processor_config.json"
_CLASS_TOKENS = ("cls_token", "class_token", "class_embedding")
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

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing,
        output: str | None = None,
        version: int = VERSION,
    ) -> None:
        """`output` is the entry of a transformers model's result that holds the features."""
        super().__init__()
        self.network, self._output, self._order = network, output, list(preprocessing.order)
        self._has_class_token = version == 1 or any(
            name.endswith(_CLASS_TOKENS) for name, _ in network.named_parameters()
        )
        self._channels_last = getattr(network, "output_fmt", None) == "NHWC"
        # In eval mode, LeViT and its kin keep their first attention biases, which then could never learn.
        self._caching = [m for m in network.modules() if hasattr(m, "attention_bias_cache") and version > 1]
        takes = inspect.signature(network.forward).parameters
        # Or a vision transformer takes only the size that it was trained at.
        self._options = {key: True for key in ("interpolate_pos_encoding",) if key in takes}
        for name in ("mean", "std"):
            values = torch.tensor(getattr(preprocessing, name), device="cpu")
            self.register_buffer(name, values[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1] == 3 and self._order != [0, 1, 2]:
            images = images[:, self._order]
        try:
            result = self.network((images - self.mean) / self.std, **self._options)
        finally:
            for layer in self._caching:
                layer.attention_bias_cache.clear()  # type: ignore[operator,union-attr]
        features: Tensor = result if self._output is None else result[self._output]
        if features.ndim == 4:
            return features.mean(dim=(1, 2) if self._channels_last else (2, 3))
        if features.ndim == 3:
            return features[:, 0] if self._has_class_token else features.mean(dim=1)
        return features


@dataclass(frozen=True)
class Backbone:
    """The files of one network, on this machine."""

    id: str
    folder: Path
    #: The hub's commit. None for a folder.
    revision: str | None
    sha256: str
    version: int = VERSION

    @classmethod
    def find(cls, id: str, revision: str | None = None, version: int = VERSION) -> "Backbone":
        """A folder of that name wins. Anything else is fetched from the hub once, and kept in its cache."""
        folder = Path(os.path.expanduser(id))
        if folder.is_dir():
            revision = None
        else:
            folder = _download(id, revision, _files(version))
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
        return cls(id, folder, revision, _digest(id, folder, version), version)

    def pin(self) -> dict[str, Any]:
        """What a checkpoint keeps in the place of the weights."""
        return {"id": self.id, "revision": self.revision, "sha256": self.sha256, "version": self.version}

    @property
    def stamp(self) -> str:
        """Changes whenever the features would."""
        return f"{self.sha256} {self.version} {self.preprocessing}"

    def check_is(self, pin: dict[str, Any]) -> None:
        version = version_of(pin)
        own = self.sha256 if version == self.version else _digest(self.id, self.folder, version)
        if pin["sha256"] != own:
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
                network = self._load_timm(config, size or preprocessing.size)
                return Features(network, preprocessing, version=self.version).eval()
            return self._load_transformers()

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

    def _load_transformers(self) -> Features:
        """The model's pooled output, or else what the library's classifier would give to its last layer."""
        transformers, config = self._transformers_config()
        self._refuse_other_weights()
        if hasattr(config, "mask_ratio"):  # A masked autoencoder hides random patches even in eval mode.
            config.mask_ratio = 0.0
        network, missing = self._from_pretrained(transformers.AutoModel, config)
        # A classifier's file has no weights for the pooler that its base class adds.
        if needed := [name for name in missing if "pooler" not in name]:
            raise UserError(
                f"The backbone {self.id} lacks {len(needed)} of its weights, such as {needed[0]}."
            )
        if missing:
            network.pooler = None
        network = getattr(network, "vision_model", network)  # Half of a model of images and text.
        if "pixel_values" not in inspect.signature(network.forward).parameters:
            raise self._takes_no_images()
        size = self.preprocessing.size
        image = torch.rand(1, 3, size, size, device="cpu", generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            result = network(image)
            output = "pooler_output" if "pooler_output" in result else "last_hidden_state"
            plain = Features(network, self.preprocessing, output, self.version).eval()
            if output == "pooler_output" or self.version == 1 or not (headless := self._headless(config)):
                return plain
            # Where both agree, the tensors keep the base model's names.
            agree = output in result and torch.allclose(plain(image), headless(image), atol=1e-5)
        return plain if agree else headless

    def _headless(self, config: Any) -> Features | None:
        """The family's classifier without its last layer, if there is one and the files hold its weights."""
        transformers, _ = self._transformers_config()
        if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            return None
        network, missing = self._from_pretrained(transformers.AutoModelForImageClassification, config)
        for name, layer in list(network.named_children()):
            if isinstance(layer, nn.Linear):
                setattr(network, name, nn.Identity())
        if any("pooler" not in name for name in network.state_dict().keys() & set(missing)):
            return None
        return Features(network, self.preprocessing, "logits").eval()

    def _from_pretrained(self, auto_class: Any, config: Any) -> tuple[Any, list[str]]:
        """The model, and the names of the weights that the files lack."""
        transformers, _ = self._transformers_config()
        kind = transformers.MODEL_MAPPING[type(config)]
        with _quiet(transformers):
            network, report = auto_class.from_pretrained(
                self.folder,
                config=config,
                trust_remote_code=False,
                use_safetensors=True,
                # A config could otherwise name a kernel on the hub, which is code.
                attn_implementation="sdpa" if getattr(kind, "_supports_sdpa", False) else "eager",
                dtype=torch.float32,
                output_loading_info=True,
            )
        return network, sorted(report["missing_keys"])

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
        size = getattr(config, "image_size", None) or 224
        size = size if isinstance(size, int) else size[-1]
        if not self._has_image_processor():
            if not hasattr(config, "num_channels"):
                raise self._takes_no_images()
            log.warning(
                "%s has no %s, so it gets %s pixels and ImageNet's normalisation.", self.id, _PROCESSOR, size
            )
            return Preprocessing(size, _IMAGENET_MEAN, _IMAGENET_STD)
        with _quiet(transformers):
            processor = transformers.AutoImageProcessor.from_pretrained(self.folder, trust_remote_code=False)
        # Families differ in their settings, so see what it makes of black, red, green and blue.
        side = 32 if self.version == 1 else size  # A processor that does not resize keeps it.
        colours = [Image.new("RGB", (side, side), rgb) for rgb in ("#000", "#f00", "#0f0", "#00f")]
        made = processor(colours, return_tensors="pt")["pixel_values"]
        size = made.shape[-1]
        black, *others = made[:, :, size // 2, size // 2].double()
        slopes, order = (torch.stack(others) - black).max(dim=0)
        mean, std = (-black / slopes).tolist(), slopes.reciprocal().tolist()
        return Preprocessing(size, tuple(mean), tuple(std), tuple(order.tolist()))

    def _has_image_processor(self) -> bool:
        joint = self.folder / _JOINT_PROCESSOR
        return (self.folder / _PROCESSOR).is_file() or (
            self.version > 1 and joint.is_file() and "image_processor" in json.loads(joint.read_bytes())
        )

    def _takes_no_images(self) -> UserError:
        return UserError(
            f"The backbone {self.id} takes no images. For text, use model=custom: see docs/hugging-face.md."
        )


def version_of(pin: dict[str, Any]) -> int:
    return int(pin.get("version", 1))


def _files(version: int) -> list[str]:
    return [_CONFIG, _PROCESSOR, _WEIGHTS, _INDEX, *[_JOINT_PROCESSOR] * (version > 1)]


def _digest(id: str, folder: Path, version: int) -> str:
    digest = hashlib.sha256()
    for path in (path for pattern in _files(version) for path in sorted(folder.glob(pattern))):
        with _explaining(id), path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _is_timm(config: dict[str, Any]) -> bool:
    return "architecture" in config


def _timm_preprocessing(config: dict[str, Any]) -> Preprocessing:
    own = config.get("pretrained_cfg", config)
    return Preprocessing(
        own.get("input_size", [224])[-1],
        tuple(own.get("mean", _IMAGENET_MEAN)),
        tuple(own.get("std", _IMAGENET_STD)),
    )


def _download(id: str, revision: str | None, files: list[str]) -> Path:
    hub = require("huggingface_hub", "pretrained", f"The backbone {id}, which is no folder,")
    from huggingface_hub.utils import disable_progress_bars

    try:
        with nullcontext() if sys.stderr.isatty() else disable_progress_bars():
            return Path(hub.snapshot_download(id, revision=revision, allow_patterns=files))
    except Exception as error:  # The hub's client has kinds of its own, and passes on its HTTP library's.
        # Its first line is only the status. The reason, such as a licence to accept, comes after it.
        cause = "\n".join(filter(None, str(error).splitlines())) or type(error).__name__
        advice = f"Give a folder, or a name such as {DEFAULT_BACKBONE} or timm/resnet18.a1_in1k."
        if isinstance(error, hub.errors.GatedRepoError):
            advice = "It is gated: ask for access on its page, then run `hf auth login` or set HF_TOKEN."
        raise UserError(
            f"The backbone {id} is not a folder, and cannot be fetched from Hugging Face: {cause}\n{advice}"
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
