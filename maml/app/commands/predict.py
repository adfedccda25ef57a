"""``maml predict``."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from maml.app.config.arguments import read_arguments, rename_keys, wants_help
from maml.app.config.device import choose_device
from maml.app.config.overrides import split_overrides
from maml.app.config.sizes import naming_sizes
from maml.app.output import check_output, writing
from maml.app.prediction.regression import Estimates
from maml.app.prediction.trained_run import BATCH_SIZE, ROUNDS, PredictSizes, TrainedRun
from maml.app.runs.stored import open_run
from maml.training.progress import policy_warnings_as_lines

_HELP = f"""Usage: maml predict run=RUN support=DIR query=DIR [output=FILE.csv] [KEY=VALUE ...]

Adapt a meta-learning run to a few labelled images, and label the rest. For a run on a table, support
and query are CSV files with its columns, and the output has the query's columns and a prediction.

  support      a folder or zip with a folder of images for each label: two labels or more
  query        a folder or zip of images, or one image
  output       gets the columns path,label,probability. By default predictions.csv in the run's folder
  steps        inner steps. By default as many as in the run's test
  batch_norm   support, running or transductive. Only the last lets a query's label depend on the other
               queries, so a run that was trained that way predicts with support unless told
  rounds       how often to adapt to each label; fewer is faster (default: {ROUNDS})
  batch_size   the most queries that the model sees at once (default: {BATCH_SIZE})
  checkpoint   best or last
  device       auto, cpu, cuda or cuda:N
  trust        true lets the run import the classes that its config names

Any other key overrides the run's config, as in algorithm.inner_lr=0.1. The training data is not needed."""

# These keys shape what the run has learnt. Here they can only mean how to adapt.
_SYNONYMS = {"algorithm.inner_steps": "steps", "algorithm.batch_norm": "batch_norm"}


@dataclass(frozen=True, kw_only=True)
class _Options(PredictSizes):
    run: Path
    support: Path
    query: Path
    output: Path | None = None
    batch_norm: str | None = None
    checkpoint: str = "best"
    device: str = "auto"
    trust: bool = False


def main(arguments: Sequence[str]) -> None:
    if wants_help(arguments):
        return print(_HELP)
    own, overrides = split_overrides(_Options, rename_keys(arguments, _SYNONYMS))
    options = read_arguments(_Options, own)
    device = choose_device(options.device)
    stored = open_run(options.run, overrides, checkpoint=options.checkpoint, trust=options.trust)
    output = options.output or stored.folder.path / "predictions.csv"
    check_output(output, ".csv")
    if note := stored.replaced.get("policy.plan"):
        print(note)
    with policy_warnings_as_lines(), naming_sizes(options):
        run = TrainedRun(stored, device)
        batch_norm = options.batch_norm or run.default_batch_norm
        predictions = run.predict(
            options.support,
            options.query,
            steps=options.steps,
            batch_norm=batch_norm,
            rounds=options.rounds,
            batch_size=options.batch_size,
        )
    with writing(output):
        predictions.write_csv(output)
    if isinstance(predictions, Estimates):
        count = len(predictions.values)
        return print(
            f"Predicted {count:,} row{'s' * (count > 1)}, from the weights of step {run.step}\nWrote {output}"
        )
    count, classes = predictions.probabilities.shape
    print(
        f"Labelled {count:,} {'image' if count == 1 else 'images'} with {classes:,} labels, from the weights "
        f"of step {run.step} (batch_norm: {batch_norm})\nWrote {output}"
    )
