"""``maml evaluate -m``: tests every run of a sweep under each setting, and keeps each result as it comes."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from maml.app.config.composing import config_loader, explaining_mistakes, own_hydra, quote_path
from maml.app.output import check_keeps_inputs, check_output, writing
from maml.app.runs.stored import StoredRun, explain_missing_run
from maml.app.sweep.jobs import JobFailed, ListedJob, data_key, exit_status, read_job_list, settings_of
from maml.app.sweep.planning import MOST_JOBS, grid
from maml.app.sweep.table import FILES, JobTest, summarise
from maml.errors import UserError
from maml.training.storage.record import Result, check_finite
from maml.training.storage.run_folder import RunFolder, read_json, replace_text


@dataclass(frozen=True)
class Tester:
    """How the command tests one run."""

    open: Callable[[Path, Sequence[str]], StoredRun]
    #: Gives the result, and the score of each task.
    test: Callable[[StoredRun, Sequence[str]], tuple[Result, Sequence[float]]]
    #: Those of the command's options that change a result, or choose the weights.
    options: dict[str, str | None]


def retest(sweep: Path, overrides: Sequence[str], output: Path | None, tester: Tester) -> int:
    """``sweep`` may also be a single run. Returns the exit status."""
    is_sweep = os.path.isfile(sweep / "jobs.json")
    if not (is_sweep or os.path.isfile(sweep) or RunFolder(sweep).checkpoints):
        raise UserError(explain_missing_run(sweep))
    jobs = read_job_list(sweep) if is_sweep else [ListedJob(0, sweep, {})]
    with own_hydra(), explaining_mistakes():
        parser = OverridesParser.create(config_loader(None))
        listed = grid(parser.parse_overrides([quote_path(word, sweep=True) for word in overrides]))
    points = list(dict.fromkeys(map(tuple, listed)))
    if not 0 < (count := len(points) * len(jobs)) <= MOST_JOBS:
        raise UserError(f"These runs and values make {count:,} tests. There must be 1 to {MOST_JOBS:,}.")
    # The same command finds the same folder, and so goes on where it stopped.
    name = _digest(os.path.realpath(sweep), sorted(overrides), tester.options)[:8]
    folder = output or Path("outputs", f"evaluate_{name}")
    _check_folder(folder)
    state, tests = _Tests(folder, tester, is_sweep), []
    with RunFolder(folder).locked():
        print(f"Writing to {folder}. If this is stopped, the same command goes on with it.", flush=True)
        for place, (point, job) in enumerate(((point, job) for point in points for job in jobs), 1):
            tests.append(state.of(job, point, f"Test {place} of {count}"))
        outcomes = [test.outcome for test in tests]
        mistakes = [one.message for one in outcomes if isinstance(one, JobFailed) and not one.trace]
        if len(mistakes) == count:
            raise UserError("\n".join(list(dict.fromkeys(mistakes))[:3]))
        if state.kept:
            print(f"{state.kept} of {count} tests had been made already.")
        with writing(folder):
            summarise(folder, tests)
    return exit_status(outcomes)


def _check_folder(folder: Path) -> None:
    if folder.suffix.lower() in (".json", ".csv", ".md", ".tex") or os.path.isfile(folder):
        raise UserError(f"With -m, output must be a folder, not {folder}.")
    check_output(folder / "summary.csv", ".csv")
    place = Path(os.path.realpath(folder))
    if any(os.path.exists(place / name) for name in ("jobs.json", "multirun.yaml")):
        raise UserError(f"{folder} holds a sweep, whose own table would be replaced. Choose another output.")
    for run in map(RunFolder, (place, *place.parents)):
        if run.checkpoints and os.path.exists(run.config):
            raise UserError(f"{run.path} holds a run, which a test leaves as it is. Choose another output.")


@dataclass
class _Tests:
    folder: Path
    tester: Tester
    is_sweep: bool
    kept: int = 0
    #: Of the data, by its `data_key`. The jobs of a sweep mostly share it.
    fingerprints: dict[str, str | None] = field(default_factory=dict)

    def of(self, job: ListedJob, point: Sequence[str], title: str) -> JobTest:
        """One test's failure is not the end of another."""
        overrides = settings_of(point)
        try:
            if self.is_sweep:
                _check_finished(job)
            run = self.tester.open(job.folder, point)
            result, scores = self._result(job, run, point, " ".join([f"{title}: {job.folder}", *point]))
            check_finite(result)
            seed = run.state["config"]["seed"]
            return JobTest(job.number, job.settings, seed, result, run.config, scores, overrides)
        except BrokenPipeError:
            raise
        except Exception as error:
            failure = JobFailed.of(error)
        if failure.trace:
            failure.report(job.number)
        return JobTest(job.number, job.settings, job.settings.get("seed", ""), failure, overrides=overrides)

    def _result(
        self, job: ListedJob, run: StoredRun, point: Sequence[str], title: str
    ) -> tuple[Result, Sequence[float]]:
        """A result is stored under a digest of all that decides it, so no other test can find it."""
        for name in FILES:
            check_keeps_inputs(self.folder / name, run)
        if (data := data_key(run.config, run.state["config"]["seed"])) not in self.fingerprints:
            self.fingerprints[data] = run.fingerprint_of_data()
        with (run.checkpoint or job.folder).open("rb") as weights:
            contents = hashlib.file_digest(weights, "sha256").hexdigest()
        key = _digest(
            contents, asdict(run.config), sorted(point), self.fingerprints[data], self.tester.options
        )
        file = self.folder / "tests" / f"{job.number}_{key[:16]}.json"
        stored = read_json(file)
        if isinstance(stored.get("result"), dict) and isinstance(stored.get("task_scores"), list):
            self.kept += 1
            return stored["result"], stored["task_scores"]
        print(title, flush=True)
        result, scores = self.tester.test(run, point)
        stored = {"run": str(job.folder), "overrides": point, "result": result, "task_scores": scores}
        with writing(file):
            replace_text(file, json.dumps(stored))
        return result, scores


def _check_finished(job: ListedJob) -> None:
    """Weights from half a training would pass for the setting's own."""
    step, wanted = RunFolder(job.folder).read_result().get("step"), job.settings.get("trainer.steps", "")
    if step is None or (wanted.isdecimal() and int(wanted) != step):
        raise UserError(f"The training in {job.folder} has failed or is unfinished, so it was not tested.")


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
