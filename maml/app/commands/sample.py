"""``maml sample``."""

import math
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from maml.app.commands.options import RunOptions
from maml.app.config.arguments import read_arguments
from maml.app.config.device import choose_device
from maml.app.config.schema.gan import GanConfig
from maml.app.config.sizes import naming_sizes
from maml.app.output import check_keeps_inputs, write_csv, writing
from maml.app.prediction.trained_gan import TrainedGan, class_numbers, draw_chunks
from maml.atomic import atomic_write
from maml.errors import UserError
from maml.training.jobs.pictures import draw_grid, draw_points, is_images, to_bytes
from maml.validation import Size

HELP = """Usage: maml sample run=RUN [count=N] [output=PATH] [KEY=VALUE ...]

Draw samples from the averaged generator of a GAN run.

  output       FILE.png for a grid (for points, a plot), FILE.csv for a table, FILE.npy for the values,
               or a new folder for one PNG per sample. By default a file called samples in the run's folder
  count        by default 64 images or signals, or 2048 points or rows
  label        of a conditional run, the one class to draw; by default each in turn
  seed         the same seed gives the same samples (default: 0)
  checkpoint   best or last
  device       auto, cpu, cuda or cuda:N
  trust        true lets the run import the classes that its config names"""

_LARGEST_GRID = 4096
_OTHER_FILES = (".svg", ".pt", ".pth", ".npz", ".csv", ".json", ".txt", ".zip", ".tar", ".gz", ".mp4")


@dataclass(frozen=True)
class _Options(RunOptions):
    count: Annotated[int, Size(1, 10_000_000)] | None = None
    label: str | None = None
    seed: int = 0


def main(arguments: Sequence[str]) -> None:
    options = read_arguments(_Options, arguments)
    device, run = choose_device(options.device), options.open()
    if not isinstance(run.config, GanConfig):
        raise UserError(f"{options.run} is a meta-learning run, which has no generator. Give a GAN run.")
    with naming_sizes(options):
        gan = TrainedGan(run, device)
        count = options.count or (64 if len(gan.shape) > 1 else 2048)
        numbers = class_numbers(gan, options.label, count)
        suffix = ".csv" if gan.columns else ".png" if is_images(gan.shape) or gan.shape == (2,) else ".npy"
        output = options.output or run.folder.path / f"samples{suffix}"
        for path in (output, _labels_file(output)):
            check_keeps_inputs(path, run)
        labels = [gan.classes[number] for number in numbers.tolist()] if gan.classes else []
        with writing(output), closing(draw_chunks(gan, numbers, options.seed)) as chunks:
            listed = _write(output, gan, count, labels, chunks)
    print(f"Wrote {count} sample{'s' * (count > 1)}, from the weights of step {gan.step}, to {output}")
    if listed:
        print(f"Their labels are in {listed}")


def _write(
    output: Path, gan: TrainedGan, count: int, labels: list[str], chunks: Iterable[Tensor]
) -> Path | None:
    """Returns the file that lists the labels, if they need one."""
    suffix = output.suffix.lower()
    if suffix == ".npy":
        _write_array(output, (count, *gan.shape), "<f8" if gan.columns else "<f4", chunks)
        return _list_labels(_labels_file(output), "index", range(count), labels)
    if suffix == ".csv" and len(gan.shape) == 1:
        heading = [
            *(gan.columns or (f"x{place}" for place in range(gan.shape[0]))),
            *["label"] * bool(labels),
        ]
        rows = (row for chunk in chunks for row in chunk.numpy())
        write_csv(output, heading, ([*row, *labels[i : i + 1]] for i, row in enumerate(rows)))
    elif suffix == ".png" and gan.shape == (2,):
        _write_png(output, draw_points(torch.cat(list(chunks))))
    elif not is_images(gan.shape):
        files = "FILE.npy" + " or FILE.csv" * (len(gan.shape) == 1)
        raise UserError(f"These samples have shape {gan.shape} and are not images. Use output={files}.")
    elif suffix == ".png":
        if count > _LARGEST_GRID:
            raise UserError(f"A grid holds at most {_LARGEST_GRID} samples. Give a folder, or FILE.npy.")
        # A column per class, where they fit.
        columns = len(set(labels)) if 2 <= len(set(labels)) <= 16 else math.ceil(math.sqrt(count))
        _write_png(output, draw_grid(torch.cat(list(chunks)), columns))
    elif (suffix in _OTHER_FILES or suffix in Image.registered_extensions()) and not output.is_dir():
        raise UserError(f"output must be FILE.png, FILE.npy or a folder, not a {suffix} file.")
    else:
        return _list_labels(_labels_file(output), "filename", _write_folder(output, count, chunks), labels)
    return None


def _labels_file(output: Path) -> Path:
    """Beside an array, or beside a folder, which must hold nothing but images."""
    if output.suffix.lower() == ".npy":
        return output.with_suffix(".labels.csv")
    return Path(f"{output.resolve()}.labels.csv")


def _list_labels(path: Path, key: str, names: Iterable[object], labels: list[str]) -> Path | None:
    if not labels:
        if path.exists():
            print(f"Warning: {path} is from earlier samples. These have no labels.")
        return None
    write_csv(path, (key, "label"), zip(names, labels, strict=True))
    return path


def _write_array(output: Path, shape: tuple[int, ...], dtype: str, chunks: Iterable[Tensor]) -> None:
    with atomic_write(output) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
        for chunk in chunks:
            file.write(chunk.numpy().astype(dtype).tobytes())


def _write_folder(output: Path, count: int, chunks: Iterable[Tensor]) -> list[str]:
    if output.is_dir() and any(not entry.name.startswith(".") for entry in output.iterdir()):
        raise UserError(f"{output} already holds files, which an FID tool would mix in. Choose a new folder.")
    output.mkdir(parents=True, exist_ok=True)
    images = (image for chunk in chunks for image in to_bytes(chunk))
    names = [f"{index:0{max(6, len(str(count)))}d}.png" for index in range(count)]
    for name, image in zip(tqdm(names, file=sys.stdout, leave=False, disable=None), images, strict=True):
        _as_image(image).save(output / name)
    return names


def _write_png(output: Path, picture: Tensor) -> None:
    with atomic_write(output) as file:
        _as_image(picture).save(file, "PNG")


def _as_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())
