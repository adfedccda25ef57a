"""``maml sample``."""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from maml.app.config.arguments import read_arguments, wants_help
from maml.app.config.device import choose_device
from maml.app.config.schema.gan import GanConfig
from maml.app.config.sizes import naming_sizes
from maml.app.output import writing
from maml.app.runs.stored import open_run
from maml.atomic import atomic_write
from maml.errors import UserError
from maml.gan.pair import Pair
from maml.randomness import seeded, stream
from maml.training.jobs.pictures import draw_grid, draw_points, is_images, to_bytes
from maml.training.precision import rounding_as
from maml.validation import Size, check_choice

_HELP = """Usage: maml sample run=RUN [count=N] [output=PATH] [KEY=VALUE ...]

Draw samples from the averaged generator of a GAN run.

  output       FILE.png for a grid (for points, a plot), FILE.npy for the raw values, or a new folder
               for one PNG per sample. By default samples.png in the run's folder
  count        by default 64 images, or 2048 points
  label        of a conditional run, the one class to draw; by default each in turn
  seed         the same seed gives the same samples (default: 0)
  checkpoint   best or last
  device       auto, cpu, cuda or cuda:N
  trust        true lets the run import the classes that its config names"""

_LARGEST_GRID = 4096
_OTHER_FILES = (".svg", ".pt", ".pth", ".npz", ".csv", ".json", ".txt", ".zip", ".tar", ".gz", ".mp4")


@dataclass(frozen=True)
class _Options:
    run: Path
    count: Annotated[int, Size(1, 10_000_000)] | None = None
    output: Path | None = None
    label: str | None = None
    seed: int = 0
    checkpoint: str = "best"
    device: str = "auto"
    trust: bool = False


def main(arguments: Sequence[str]) -> None:
    if wants_help(arguments):
        return print(_HELP)
    options = read_arguments(_Options, arguments)
    device = choose_device(options.device)
    run = open_run(options.run, checkpoint=options.checkpoint, trust=options.trust)
    if not isinstance(run.config, GanConfig):
        raise UserError(f"{options.run} is a meta-learning run, which has no generator. Give a GAN run.")
    with (
        seeded(device, options.seed, "sample"),
        rounding_as(run.config.precision, device),
        naming_sizes(options),
    ):
        data, weights = run.state["data"], run.state["model"]
        pair = run.config.model.build(tuple(data["shape"]), tuple(data["classes"]), device)
        networks = torch.nn.ModuleDict({"generator": pair.generator, "critic": pair.critic}).eval()
        with run.naming_misfits():
            networks.load_state_dict(weights)
        labels = _labels(pair, options)
        output = options.output or run.folder.path / "samples.png"
        with writing(output):
            _write(output, pair, labels, pair.stream_samples(labels, stream(options.seed, "sample"), device))
    written = "1 sample" if len(labels) == 1 else f"{len(labels)} samples"
    print(f"Wrote {written}, from the weights of step {run.state['step']}, to {output}")


def _labels(pair: Pair, options: _Options) -> Tensor:
    count = options.count if options.count is not None else 64 if len(pair.shape) > 1 else 2048
    if options.label is None:
        return pair.each_class_in_turn(count)
    if not pair.classes:
        raise UserError("label needs a run that was trained with model.conditional=true.")
    check_choice("label", options.label, pair.classes)
    return torch.full((count,), pair.classes.index(options.label))


def _write(output: Path, pair: Pair, labels: Tensor, chunks: Iterable[Tensor]) -> None:
    suffix, count = output.suffix.lower(), len(labels)
    if suffix == ".npy":
        return _write_array(output, (count, *pair.shape), chunks)
    if suffix == ".png" and pair.shape == (2,):
        return _write_png(output, draw_points(torch.cat(list(chunks))))
    if not is_images(pair.shape):
        raise UserError(f"These samples have shape {pair.shape} and are not images. Use output=FILE.npy.")
    if suffix == ".png":
        if count > _LARGEST_GRID:
            raise UserError(f"A grid holds at most {_LARGEST_GRID} samples. Give a folder, or FILE.npy.")
        # A column per class, where they fit.
        by_class = 2 <= len(labels.unique()) <= 16
        columns = len(labels.unique()) if by_class else math.ceil(math.sqrt(count))
        return _write_png(output, draw_grid(torch.cat(list(chunks)), columns))
    if (suffix in _OTHER_FILES or suffix in Image.registered_extensions()) and not output.is_dir():
        raise UserError(f"output must be FILE.png, FILE.npy or a folder, not a {suffix} file.")
    _write_folder(output, count, chunks)


def _write_array(output: Path, shape: tuple[int, ...], chunks: Iterable[Tensor]) -> None:
    with atomic_write(output) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for chunk in chunks:
            file.write(chunk.numpy().astype("<f4").tobytes())


def _write_folder(output: Path, count: int, chunks: Iterable[Tensor]) -> None:
    if output.is_dir() and any(not entry.name.startswith(".") for entry in output.iterdir()):
        raise UserError(f"{output} already holds files, which an FID tool would mix in. Choose a new folder.")
    output.mkdir(parents=True, exist_ok=True)
    images = (image for chunk in chunks for image in to_bytes(chunk))
    for index, image in enumerate(tqdm(images, total=count, file=sys.stdout, leave=False, disable=None)):
        _as_image(image).save(output / f"{index:0{max(6, len(str(count)))}d}.png")


def _write_png(output: Path, picture: Tensor) -> None:
    with atomic_write(output) as file:
        _as_image(picture).save(file, "PNG")


def _as_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())
