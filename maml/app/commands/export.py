"""``maml export``."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from maml.app.commands.options import AdaptOptions, read_options
from maml.app.config.sizes import naming_sizes
from maml.app.output import check_keeps_inputs
from maml.app.prediction.backtracking import ROUNDS
from maml.app.prediction.exporting import check_export, export
from maml.app.prediction.trained_run import TrainedRun
from maml.app.prediction.untrained import FrozenBackbone
from maml.models.backbone import DEFAULT_BACKBONE
from maml.training.progress import policy_warnings_as_lines

HELP = f"""Usage: maml export [run=RUN | model=ID] support=DIR output=FILE.onnx [KEY=VALUE ...]

Write the classifier that maml predict would use, for any batch size. Its labels and how to prepare an image
go beside it, into FILE.onnx.json.

  run          a meta-learning run on images
  model        without a run: a pretrained backbone's name or folder (default: {DEFAULT_BACKBONE})
  support      a folder or zip with a folder of images for each label: two labels or more
  output       FILE.onnx for ONNX, or FILE.pt2 for a torch.export program
  batch_size   the most images that the model sees at once while it adapts
  device       auto, cpu, cuda or cuda:N, for adapting. The file is for a CPU

With a run, also as in maml predict: steps, batch_norm, rounds (default: {ROUNDS}), checkpoint, trust and
overrides of its config. The file holds an adapted model for each round, so rounds=1 is smaller and faster."""


@dataclass(frozen=True, kw_only=True)
class _Options(AdaptOptions):
    output: Path = field()  # It has no default here.


def main(arguments: Sequence[str]) -> None:
    options, overrides, device = read_options(_Options, arguments)
    stored = options.open_if_named(arguments, overrides)
    check_export(options.output)
    check_keeps_inputs(options.output, stored, options.support)
    with policy_warnings_as_lines(), naming_sizes(options):
        if stored is None:
            classifier, trust = FrozenBackbone(options.backbone, device, options.batch_size).fit(
                options.support
            )
            print(trust, flush=True)
            description = export(classifier, options.output)
        else:
            description = TrainedRun(stored, device).export(
                options.support, options.output, **options.settings
            )
    print(f"Wrote {options.output}\nIts labels and preprocessing are in {description}")
