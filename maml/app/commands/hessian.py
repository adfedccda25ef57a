"""``maml hessian``."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from maml.app.commands.hessian_report import FORMAT, as_tables, draw_spectra, summarise
from maml.app.commands.options import RunOptions, read_options
from maml.app.config.sizes import naming_sizes
from maml.app.output import check_keeps_inputs, check_output, writing
from maml.app.runs.stored import StoredRun
from maml.atomic import atomic_write
from maml.data.sampling.samples import SPLITS
from maml.errors import UserError
from maml.training.job import Job
from maml.training.jobs.gan import GanJob, critic_landscape
from maml.training.jobs.meta import MetaJob, task_landscape
from maml.training.landscape import Effort, Landscape, measure
from maml.training.precision import deterministic_algorithms, rounding_as
from maml.training.progress import ProductProgress, policy_warnings_as_lines
from maml.training.storage.run_folder import replace_text
from maml.validation import Range, Size

HELP = """Usage: maml hessian run=RUN [KEY=VALUE ...]

Measure the top eigenvalues, the trace and the spectrum of a run's loss: each task's before and after
adapting, or a GAN critic's with its penalty.

  output        a folder, or FILE.json with the plot beside it. By default the run's folder
  eigenvalues   how many, by magnitude (default: 5)
  tolerance     of the eigenvalues, relative (default: 0.001)
  probes        random vectors for the trace, in all (default: 128)
  density_steps, density_probes
                Lanczos steps per random vector, and such vectors in all (default: 40 and 4)
  parameters    names or patterns, as in 'parameters=conv*,head.*'. By default those that adapt
                or, for a GAN, all of the critic's
  tasks         meta-learning: how many tasks (default: 8)
  examples      meta-learning: the loss on the support (default) or the query set
  samples       GAN: how many real samples, and as many generated. By default the run's batch size
  split         train (default), validation or test
  seed          fixes the data and the random vectors. By default the run's
  checkpoint    best or last
  device        auto, cpu, cuda or cuda:N
  trust         true lets the run import the classes that its config names

Any other key overrides the run's config, as in data.root=DIR or algorithm.test_inner_steps=1."""

_TASKS = 8


@dataclass(frozen=True)
class _Options(RunOptions):
    # This and density_steps each need a dense matrix of about so many rows and columns.
    eigenvalues: Annotated[int, Size(1, 1_000)] = 5
    tolerance: Annotated[float, Range(above=0, below=1)] = 1e-3
    probes: Annotated[int, Range(2, 1_000_000)] = 128
    density_steps: Annotated[int, Size(2, 10_000)] = 40
    density_probes: Annotated[int, Range(1, 10_000)] = 4
    parameters: str | None = None
    tasks: Annotated[int, Size(1, 10_000)] | None = None
    examples: Annotated[str, ("support", "query")] | None = None
    samples: Annotated[int, Size(1, 100_000)] | None = None
    split: Annotated[str, SPLITS] = "train"
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.patterns == []:
            raise UserError("parameters names nothing. Leave it out, or take them all with 'parameters=*'.")

    @property
    def patterns(self) -> list[str] | None:
        """Commas part them, with or without the brackets of Hydra's lists."""
        if (text := self.parameters) is None:
            return None
        if text.startswith("[") and text.endswith("]"):
            text = text[1:-1]
        return [pattern for part in text.split(",") if (pattern := part.strip(" '\""))]


@dataclass(frozen=True)
class _Plan:
    caption: str
    #: What a reader needs in order to compare the result with another.
    conditions: dict[str, Any]
    #: By name, what makes each of a section's landscapes. They are made in turn, as each may hold a model.
    sections: dict[str, list[Callable[[], Landscape]]]


def main(arguments: Sequence[str]) -> None:
    options, overrides, device = read_options(_Options, arguments)
    run = options.open(overrides)
    report_file, plot_file = _output_files(options.output, run)
    run.say_what_was_replaced()
    seed = run.config.seed if options.seed is None else options.seed
    # Curvature is measured in float32, whatever the run trained in.
    with (
        policy_warnings_as_lines(),
        deterministic_algorithms(run.config.deterministic),
        rounding_as("fp32", device),
        naming_sizes(options, run.config),
    ):
        job = run.restore(device)
        plan = _plan(job, options, seed)
        caption = f"{plan.caption}, with the weights of step {run.state['step']}"
        print(f"{caption}, on {device}", flush=True)
        with job.policy:
            findings = _analyse(plan, options, seed)
    report = {
        "format": FORMAT,
        "step": run.state["step"],
        **plan.conditions,
        "split": options.split,
        "seed": seed,
        "parameters": options.patterns,
        "tolerance": options.tolerance,
        "overrides": overrides,
        **findings,
    }
    try:
        with writing(report_file):
            replace_text(report_file, json.dumps(report, indent=2, allow_nan=False))
        with writing(plot_file), atomic_write(plot_file) as file:
            draw_spectra(report, caption).savefig(file, format="png", dpi=150)
    finally:  # Neither a full disk nor a closed pipe loses the other result.
        print(f"\n{as_tables(report)}\n", flush=True)
    print(f"Wrote {report_file} and {plot_file}")


def _plan(job: Job, options: _Options, seed: int) -> _Plan:
    if isinstance(job, GanJob):
        if options.tasks is not None or options.examples is not None:
            raise UserError("tasks and examples go with a meta-learning run. For a GAN run, set samples.")
        count, algorithm = options.samples or job.batch_size, job.algorithm
        return _Plan(
            f"The critic's loss ({algorithm.name}) on {count} samples of {job.data.label}",
            {"data": job.data.label, "samples": count, "penalty_weight": algorithm.penalty_weight},
            {"critic": [partial(critic_landscape, job, count, seed=seed, split=options.split)]},
        )
    assert isinstance(job, MetaJob)
    if options.samples is not None:
        raise UserError("samples goes with a GAN run. For this one, set tasks or data.shots.")
    count, examples = options.tasks or _TASKS, options.examples or "support"
    make = partial(task_landscape, job, seed=seed, split=options.split, examples=examples)
    steps = job.algorithm.test_inner_steps
    return _Plan(
        f"The {examples} loss of {count} {'task' if count == 1 else 'tasks'} of {job.tasks.label}",
        {
            "data": job.tasks.label,
            "tasks": count,
            "examples": examples,
            "inner_lr": job.algorithm.inner_lr,
            "inner_steps": steps,
        },
        {
            name: [partial(make, index, steps=taken) for index in range(count)]
            for name, taken in (("before_adapting", 0), ("after_adapting", steps))
        },
    )


def _analyse(plan: _Plan, options: _Options, seed: int) -> dict[str, Any]:
    count = len(next(iter(plan.sections.values())))
    effort = Effort(
        options.eigenvalues, options.tolerance, options.probes, options.density_steps, options.density_probes
    ).shared_among(count)
    sections: dict[str, Any] = {}
    failures = {}
    with closing(ProductProgress(len(plan.sections) * count * effort.expected_products)) as progress:
        spectrum = partial(measure, seed=seed, parameters=options.patterns, progress=progress.advance)
        for name, makers in plan.sections.items():
            spectra = []
            try:
                for index, make in enumerate(makers):
                    label = name.replace("_", " ") + (f", task {index + 1}/{count}" if count > 1 else "")
                    progress.begin(label, effort.expected_products)
                    spectra.append(spectrum(make(), effort, index=index))
                sections[name] = summarise(spectra)
            except UserError as error:
                if not sections:
                    raise
                # Where adapting diverges, the curvature before it is just what the user needs.
                failures[name] = str(error)
    return {"sections": sections, "failures": failures}


def _output_files(output: Path | None, run: StoredRun) -> tuple[Path, Path]:
    """The report and the plot. A place that cannot take them is refused now, before the work."""
    place = output or run.folder.path
    suffix = "" if os.path.isdir(place) else place.suffix.lower()
    if suffix in (".jpg", ".jpeg", ".svg", ".pdf", ".csv", ".txt", ".pt", ".npy", ".yaml"):
        raise UserError(f"output must be a folder, FILE.json or FILE.png, not a {suffix} file.")
    named = place if suffix in (".json", ".png") else place / "hessian"
    report, plot = (named if suffix == kind else named.with_suffix(kind) for kind in (".json", ".png"))
    check_keeps_inputs(plot, run)
    check_output(report, ".json")
    check_output(plot, ".png")
    if report.exists() and not _is_report(report):
        raise UserError(f"{report} is not an earlier result of maml hessian. Choose another output.")
    return report, plot


def _is_report(path: Path) -> bool:
    """An empty file counts, as one that mktemp has made."""
    try:
        return not (text := path.read_bytes()) or json.loads(text)["format"] == FORMAT
    except (OSError, ValueError, TypeError, KeyError):
        return False
