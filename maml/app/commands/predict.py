"""``maml predict``."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from maml.app.commands.options import AdaptOptions, read_options
from maml.app.config.sizes import naming_sizes
from maml.app.output import check_keeps_inputs, check_output, writing
from maml.app.prediction.backtracking import BATCH_SIZE, ROUNDS
from maml.app.prediction.classifier import Predictions
from maml.app.prediction.regression import Estimates
from maml.app.prediction.trained_run import TrainedRun
from maml.app.prediction.untrained import FrozenBackbone
from maml.models.backbone import DEFAULT_BACKBONE
from maml.training.progress import policy_warnings_as_lines

HELP = f"""Usage: maml predict [run=RUN | model=ID] support=DIR query=DIR [output=FILE.csv] [KEY=VALUE ...]

Label images from a few labelled ones: with a pretrained backbone and no training, or by adapting a
meta-learning run. For a run on a table, support and query are CSV files with its columns, and the output
has the query's columns and a prediction.

  support      a folder or zip with a folder of images for each label: two labels or more
  query        a folder or zip of images, or one image
  output       gets the columns path,label,probability. By default predictions.csv, in a run's folder
               or else here
  model        without a run: a pretrained backbone's name or folder (default: {DEFAULT_BACKBONE})
  batch_size   the most queries that the model sees at once (default: {BATCH_SIZE})
  device       auto, cpu, cuda or cuda:N

With a run:

  steps        inner steps. By default as many as in the run's test
  batch_norm   support, running, frozen or transductive. Only the last lets a query's label depend on the
               other queries, so a run that was trained that way predicts with support unless told
  rounds       how often to adapt to each label; fewer is faster (default: {ROUNDS})
  checkpoint   best or last
  trust        true lets the run import the classes that its config names

Any other key overrides the run's config, as in algorithm.inner_lr=0.1. The training data is not needed."""


@dataclass(frozen=True, kw_only=True)
class _Options(AdaptOptions):
    query: Path


def main(arguments: Sequence[str]) -> None:
    options, overrides, device = read_options(_Options, arguments)
    stored = options.open_if_named(arguments, overrides)
    output = options.output or (stored.folder.path if stored else Path()) / "predictions.csv"
    check_output(output, ".csv")
    check_keeps_inputs(output, stored, options.support, options.query)
    predictions: Predictions | Estimates
    with policy_warnings_as_lines(), naming_sizes(options):
        if stored is None:
            backbone = FrozenBackbone(options.backbone, device, options.batch_size)
            predictions, trust = backbone.predict(options.support, options.query)
            source = f"the features of {options.backbone}\n{trust}"
        else:
            run = TrainedRun(stored, device)
            batch_norm = options.batch_norm or run.default_batch_norm
            predictions = run.predict(options.support, options.query, **options.settings)
            source = f"the weights of step {run.step}"
            source += f" (batch_norm: {batch_norm})" * isinstance(predictions, Predictions)
    with writing(output):
        predictions.write_csv(output)
    if isinstance(predictions, Estimates):
        count = len(predictions.values)
        done = f"Predicted {count:,} row{'s' * (count > 1)}"
    else:
        count, classes = predictions.probabilities.shape
        done = f"Labelled {count:,} image{'s' * (count > 1)} with {classes:,} labels"
    print(f"{done}, from {source}\nWrote {output}")
