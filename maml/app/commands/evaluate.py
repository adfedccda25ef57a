"""``maml evaluate``."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.app.commands.options import RunOptions, read_options
from maml.app.config.arguments import key_of
from maml.app.config.schema.meta import MetaConfig
from maml.app.config.sizes import naming_sizes
from maml.app.output import check_keeps_inputs, check_output, writing
from maml.app.prediction.scores import encode
from maml.app.runs.stored import StoredRun
from maml.app.sweep.retesting import Tester, retest
from maml.data.sampling.episodes import TaskSet, with_each_set
from maml.errors import UserError
from maml.models.backbone import Backbone
from maml.randomness import seeded
from maml.training.job import Evaluation, Job
from maml.training.jobs.gan import GanJob
from maml.training.jobs.gan_scores import FEWEST, check_installed, with_feature_scores
from maml.training.jobs.pictures import is_images, to_bytes
from maml.training.precision import check_precision, deterministic_algorithms, rounding_as
from maml.training.progress import policy_warnings_as_lines
from maml.training.storage.record import Result, check_finite
from maml.training.storage.run_folder import replace_text

_FEATURES = "timm/resnet18.a1_in1k"
HELP = f"""Usage: maml evaluate run=RUN [output=FILE.json] [KEY=VALUE ...]
       maml evaluate -m run=SWEEP [output=DIR] [KEY=VALUE,VALUE ...]

Test a run again. Without overrides, this repeats the test at the end of its training.
With -m, test every run of a sweep, or one run, under each combination of the values, and write
summary.csv, summary.md and summary.tex to DIR. The same command goes on after a stop.

  output       gets the keys of result.json. By default only -m writes, to a folder in outputs
  checkpoint   best or last
  device       auto, cpu, cuda or cuda:N
  trust        true lets the run import the classes that its config names
  features     for a GAN's images: the backbone whose features give KID, FID, precision and recall, or none
               (default: {_FEATURES})

Any other key overrides the run's config:

  data.shots=5 data.queries=15        other episodes
  seed=1 trainer.test_tasks=2000      other test tasks, or more
  algorithm.test_inner_steps=10       other inner steps
  algorithm.batch_norm=transductive   the headline's mode: transductive, support, running or frozen
  data=folder data.root=DIR           the test classes of other data
  accept_changed_data=true            the run's own data, though it has changed"""


@dataclass(frozen=True)
class _Options(RunOptions):
    features: str | None = None


def main(arguments: Sequence[str]) -> int:
    words = [word for word in arguments if word not in ("-m", "--multirun")]
    options, overrides, device = read_options(_Options, words)
    if len(words) < len(arguments):
        return _test_each(options, overrides, device)
    if os.path.isfile(options.run / "jobs.json"):
        raise UserError(f"{options.run} is a sweep. Add -m to test all its runs, or give one job's folder.")
    run = options.open(overrides)
    if options.output is not None:
        check_output(options.output, ".json")
        check_keeps_inputs(options.output, run)
    test = _test_run(run, overrides, options.features, device)
    try:
        if options.output is not None:
            with writing(options.output):
                replace_text(options.output, json.dumps(_result(run, test), indent=2))
    finally:  # Neither a full disk nor a closed pipe loses the other result.
        print(test.as_test_report(run.state["step"]), flush=True)
    if options.output is not None:
        print(f"Wrote {options.output}")
    check_finite(test.as_test_result())
    return 0


def _test_each(options: _Options, overrides: Sequence[str], device: torch.device) -> int:
    def test(run: StoredRun, point: Sequence[str]) -> tuple[Result, Sequence[float]]:
        found = _test_run(run, point, options.features, device)
        print(found.as_test_report(run.state["step"]), flush=True)
        return _result(run, found), found.task_scores

    tester = Tester(
        lambda path, point: replace(options, run=path).open(point),
        test,
        {"checkpoint": options.checkpoint, "features": options.features},
    )
    return retest(options.run, overrides, options.output, tester)


def _test_run(
    run: StoredRun, overrides: Sequence[str], features: str | None, device: torch.device
) -> Evaluation:
    check_precision(run.config.precision, device)
    run.say_what_was_replaced()
    with (
        policy_warnings_as_lines(),
        deterministic_algorithms(run.config.deterministic),
        naming_sizes(run.config),
    ):
        job = _restore(run, device, "algorithm.batch_norm" in map(key_of, overrides))
        with seeded(device, run.config.seed, "test"), rounding_as(run.config.precision, device):
            return _test(job, features, device)


def _test(job: Job, features: str | None, device: torch.device) -> Evaluation:
    if not (isinstance(job, GanJob) and is_images(job.data.shape)):
        if features not in (None, "none"):
            raise UserError("features is for a GAN on grey or colour images, and this run is none.")
        return job.test()
    sets = job.compared("test", job.test_samples)
    test = job.score(sets, with_controls=True)
    if features == "none":
        return test
    try:
        if len(sets.fake) < FEWEST:
            raise UserError(f"They need {FEWEST} held-out images, and there are {len(sets.fake)}.")
        check_installed()
        backbone = Backbone.find(features or _FEATURES)
        network, size = backbone.load().to(device), backbone.preprocessing.size
    except UserError as error:
        if features is not None:
            raise
        return replace(test, details=f"KID, FID, precision and recall are left out. {error}")

    def of_batch(images: Tensor) -> Tensor:
        # As bytes, since real images are, and as other tools would get them from maml sample.
        pixels = to_bytes(images).to(device).float() / 255
        return network(F.interpolate(pixels, size, mode="bicubic", antialias=True).clamp(0, 1))  # type: ignore[no-any-return]

    of_all = partial(encode, of_batch, device=device, batch_size=len(sets.fake), label="Features")
    return with_feature_scores(test, sets, of_all, f"{backbone.id} at {size} pixels")


def _restore(run: StoredRun, device: torch.device, mode_is_given: bool) -> Job:
    config, stored = run.config, run.state["config"]
    if not isinstance(config, MetaConfig):
        return run.restore(device)
    outputs, own_format = run.state["data"]["outputs"], run.state["data"]["image_format"]
    if run.state["data"]["classification"] and (config.data.scored_ways or 0) > outputs:
        raise UserError(
            f"data.ways is {config.data.ways}, and this run's head was trained for {outputs}. Train again "
            f"with data.ways={config.data.ways} model.state_dict={run.folder.path}, which keeps the other "
            "weights. Or use maml predict, which takes any number of classes."
        )
    # The mode of training decides which statistics the checkpoint holds.
    as_trained = replace(config.algorithm, batch_norm=stored["algorithm"]["batch_norm"])
    tasks = run.load_data()
    assert isinstance(tasks, TaskSet)
    if own_format and tasks.image_format and own_format["invert"] != tasks.image_format.invert:
        # Ink is 1 in some data sets and 0 in others. A run must see new images as it saw its own.
        tasks = with_each_set(tasks, lambda batch, _: (1 - batch[0], batch[1]), ["test"])
    job = run.loaded_into(
        replace(config, algorithm=as_trained).build_on(replace(tasks, outputs=outputs), device)
    )
    job.ways = job.ways or min(tasks.outputs, outputs)
    job.batch_norm = config.algorithm.batch_norm if mode_is_given else None
    job.rate_ways = None if stored["data"]["name"] == "custom" else stored["data"]["ways"]
    return job


def _result(run: StoredRun, test: Evaluation) -> Result:
    """As in ``result.json``, ``step`` is how far training went and ``best_step`` is the tested weights'."""
    trained, score = run.folder.read_result(), run.state.get("best_score", math.nan)
    if run.state["step"] not in (trained.get("step"), trained.get("best_step")):
        trained = {}  # The checkpoint was copied beside another run's result.
    return {
        "step": trained.get("step", run.state["step"]),
        "best_step": run.state["step"],
        **test.as_test_result(),
        "validation/score": score if math.isfinite(score) else None,
        "train/seconds": trained.get("train/seconds"),
        "train/skipped_steps": trained.get("train/skipped_steps", run.state.get("skipped_steps")),
    }
