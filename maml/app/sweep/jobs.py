"""The jobs of a sweep, and the list of them that its folder keeps."""

import itertools
import json
import sys
import traceback
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from omegaconf import DictConfig

from maml.app.config.arguments import key_of
from maml.app.config.schema.run import RunConfig
from maml.app.config.sizes import explain_memory
from maml.app.config.targets import targets_in
from maml.app.runs.continuation import check_continues, recorded_config
from maml.app.runs.data_check import describe_changes
from maml.data.sampling.inventory import DataIndex, Inventory
from maml.errors import UserError
from maml.training.storage.record import Result, is_finite
from maml.training.storage.run_folder import RunFolder, replace_text

Settings = dict[str, str]


class JobFailed(Exception):
    """Only text, because it crosses between processes. A user's mistake has no ``trace``."""

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message, trace)
        self.message, self.trace = message, trace

    @classmethod
    def of(cls, error: Exception) -> "JobFailed":
        if isinstance(error, UserError):
            return cls(str(error))
        message = explain_memory(error) or f"{type(error).__name__}: {error}"
        return cls(message, "".join(traceback.format_exception(error)).rstrip())

    def report(self, number: int) -> None:
        print(f"Job {number} failed: {self.trace or self.message}", file=sys.stderr, flush=True)


def exit_status(outcomes: Sequence[object]) -> int:
    failures = [outcome for outcome in outcomes if isinstance(outcome, JobFailed)]
    return 1 if any(failure.trace for failure in failures) else 2 if failures else 0


@dataclass(frozen=True)
class ListedJob:
    """An entry of a sweep's ``jobs.json``."""

    number: int
    folder: Path
    settings: Settings


@dataclass
class SweepJob:
    number: int
    #: Its overrides, by key.
    settings: Settings
    #: With its ``hydra`` section.
    config: DictConfig
    folder: Path
    checked: RunConfig | None = None
    outcome: Result | JobFailed | None = None

    def stored_result(self) -> Result | None:
        """If its folder holds a finished run of exactly its config. A run that contradicts it is refused."""
        run = RunFolder(self.folder)
        if self.checked is None or not run.holds_work():
            return None
        try:
            recorded = recorded_config(run, None)
        except UserError:
            return None  # The job runs, and checks against its checkpoint.
        changed = check_continues(self.checked, recorded, run)
        result = run.finished_result(self.checked.trainer.steps)
        return result if result and is_finite(result) and not changed else None


def data_key(config: RunConfig, seed: int) -> str:
    """Jobs with the same key load the same data. A user's own code may draw from the seed as it makes it."""
    section = asdict(config)["data"]
    return repr((section, seed if any(targets_in(section)) else None))


def check_data_is_unchanged(jobs: Sequence[SweepJob]) -> None:
    """Refuse to go on with a sweep on other data: its table would mix the two."""
    inventories: dict[str, Inventory | None] = {}
    for job in jobs:
        run, config = RunFolder(job.folder), job.checked
        if config is None or not run.holds_work() or not (earlier := Inventory.read(run.read_inventory())):
            continue
        if (key := data_key(config, config.seed)) not in inventories:
            inventories[key] = None
            with suppress(UserError):  # The data may be on the job's node alone. The job then checks it.
                inventories[key] = DataIndex(config.load_data()).inventory
        if (now := inventories[key]) is not None and now.fingerprint != earlier.fingerprint:
            raise UserError(
                f"The data is not what job {job.number} of this sweep was trained on."
                f"{describe_changes(now, earlier)}\nCheck data.root, or choose another hydra.sweep.dir."
            )


def settings_of(overrides: Sequence[str]) -> Settings:
    return {key_of(o): o.partition("=")[2] for o in overrides if not key_of(o).startswith("hydra")}


def varied_keys(jobs: Collection[Settings]) -> list[str]:
    keys = dict.fromkeys(key for settings in jobs for key in settings)
    return [key for key in keys if len({settings.get(key) for settings in jobs}) > 1]


def describe(settings: Settings, keys: Sequence[str]) -> str:
    return " ".join(f"{key}={settings[key]}" for key in keys if key in settings)


def write_job_list(sweep: Path, jobs: Sequence[SweepJob]) -> None:
    entries = [
        {"job": job.number, "folder": str(job.config.hydra.sweep.subdir), "settings": job.settings}
        for job in jobs
    ]
    replace_text(sweep / "jobs.json", json.dumps(entries, indent=2))


def read_job_list(sweep: Path) -> list[ListedJob]:
    file = sweep / "jobs.json"
    try:
        return [
            ListedJob(int(job["job"]), sweep / job["folder"], {k: str(v) for k, v in job["settings"].items()})
            for job in json.loads(file.read_bytes())
        ]
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise UserError(
            f"{file} is damaged. Remove it, and repeat the sweep's command with resume=auto, "
            "to number the jobs in the command's order."
        ) from error


def number_jobs(sweep: Path, points: Sequence[Settings]) -> list[int]:
    """A point keeps the number that it had in ``sweep``, so values can be added or put in another order."""
    if not (sweep / "jobs.json").exists():
        return list(range(len(points)))
    listed = read_job_list(sweep)
    earlier = {job.number: job.settings for job in listed}
    started = {job.number for job in listed if RunFolder(job.folder).holds_work()}
    keys = [*varied_keys(points), *varied_keys(earlier.values())]
    fresh = itertools.count(max(earlier, default=-1) + 1)
    known: dict[str, list[int]] = {}
    for number, settings in earlier.items():
        known.setdefault(describe(settings, keys), []).append(number)
    numbers = []
    for point in points:
        same = known.get(describe(point, keys))
        numbers.append(same.pop(0) if same else next(fresh))
    for number in sorted(started - set(numbers)):
        raise UserError(
            f"{sweep} holds another sweep: this one lacks its job {number}, "
            f"{describe(earlier[number], list(earlier[number]))}. "
            "resume=auto can add values but drop none. Choose another hydra.sweep.dir for a new sweep."
        )
    return numbers
