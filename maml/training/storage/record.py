"""Everything that a run writes. Of many processes, only the first has a ``Record``."""

import copy
import json
import os
import shlex
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from maml.errors import UserError
from maml.policy.policy import plan_of
from maml.training.job import Evaluation, Job
from maml.training.storage.board import Board
from maml.training.storage.callbacks import Callbacks
from maml.training.storage.checkpoint import load_checkpoint, non_finite_entries, save_checkpoint
from maml.training.storage.run_folder import RunFolder, replace_text

Result = dict[str, float | int | str | None]


@dataclass(frozen=True)
class Origin:
    """What a run was started with. The loop only records it."""

    config: dict[str, Any]
    #: The choice in each of Hydra's groups, if a command line made the config.
    choices: dict[str, str] = field(default_factory=dict)
    #: Whether the config names code, which resuming imports only if it is told to.
    needs_trust: bool = False
    #: Where the config's relative paths start.
    working_folder: str = field(default_factory=os.getcwd)
    #: What the run remembers of its data, as plain values.
    inventory: dict[str, Any] | None = None

    def entries(self) -> dict[str, Any]:
        """Its part of a checkpoint."""
        return {key: getattr(self, key) for key in ("config", "choices", "working_folder", "inventory")}

    def resume_command(self, folder: RunFolder) -> str:
        return f"maml train resume={shlex.quote(str(folder.path))}{' trust=true' * self.needs_trust}"


class Record:
    def __init__(
        self, folder: RunFolder, job: Job, origin: Origin, saved: dict[str, Any] | None, callbacks: Callbacks
    ) -> None:
        """``saved`` is the checkpoint that ``job`` was restored from. The folder is locked."""
        self._folder, self._job, self._origin, self._callbacks = folder, job, origin, callbacks
        self._result: Result | None = None
        # The weights of step 0, while they are the best. They are written with the first other checkpoint,
        # so that a run which fails before then leaves its folder free for the corrected command.
        self._best_start: dict[str, Any] | None = None
        # Entries that start non-finite, such as attention masks, are exempt from the divergence check.
        self._never_finite = non_finite_entries(job.state_dict())
        step = saved["step"] if saved else 0
        with self._folder.writing(self._advice):
            folder.set_result_aside()
            if origin.inventory is not None:
                replace_text(folder.inventory, json.dumps(origin.inventory, indent=1))
            if saved and folder.best.exists():
                # The other commands read this one, and it may never be written again.
                best = load_checkpoint(folder.best)
                if any(best.get(key) != value for key, value in origin.entries().items()):
                    save_checkpoint(folder.best, best | origin.entries())
            # Of a killed job, and as big as a checkpoint.
            for leftover in folder.last.parent.glob(".*.part"):
                leftover.unlink()
            self.board = Board(folder.path, purge_step=step + 1 if saved else 0)
            if saved is None or saved["config"] != origin.config:
                self.board.text("config", folder.config.read_text(encoding="utf-8"), step)
            if saved is None:
                self.board.text("job", job.description, 0)

    def close(self) -> None:
        self.board.close()
        self._callbacks.tell("on_end", self._result)

    def scalars(self, section: str, values: Mapping[str, float], step: int) -> None:
        """For TensorBoard and the callbacks alike."""
        with self._folder.writing(self._advice):
            self.board.scalars(section, values, step)
            self.board.flush()
        if values:
            self._callbacks.tell("on_log", step, {f"{section}/{name}": v for name, v in values.items()})

    def training(self, step: int, metrics: Mapping[str, float]) -> None:
        report = self._job.policy.report()
        calls = {f"calls_{route}": count for route, count in report.calls_by_route.items()}
        counts = {**calls, "fallbacks": report.fallbacks}
        self.scalars("train", metrics, step)
        # Charts of zeros would come before all others, since sections go by the alphabet.
        self.scalars("policy", {name: count for name, count in counts.items() if count}, step)

    def validation(self, step: int, validation: Evaluation, pictures: Mapping[str, Tensor]) -> None:
        self.scalars("validation", validation.metrics, step)
        if pictures:
            self._callbacks.tell(
                "on_pictures", step, {f"validation/{name}": p for name, p in pictures.items()}
            )
        with self._folder.writing(self._advice):
            self.board.histograms("validation", validation.histograms, step)
            self.board.pictures("validation", pictures, step)
            # Not as a Markdown table, in whose cells TensorBoard breaks numbers across lines.
            self.board.text("kernels", self._job.policy.report().table(), step)
            self.board.flush()
            self._kernels()

    def checkpoint(self, position: Mapping[str, Any], *, best: bool = False, is_new: bool = True) -> None:
        """Write ``best.pt`` or ``last.pt``. Unless the step ``is_new``, ``previous.pt`` stays as it is."""
        folder, state = self._folder, self._job.state_dict()
        if broken := sorted(non_finite_entries(state) - self._never_finite):
            raise UserError(
                f"Training diverged by step {position['step']}: {broken[0]} is not finite. "
                f"No checkpoint holds it. {self._job.divergence_advice}"
            )
        with self._folder.writing(self._advice):
            state |= {**position, **self._origin.entries(), "kernel_plan": plan_of(self._job.policy)}
            self.board.sync()
            waiting, self._best_start = self._best_start, None
            if best and position["step"] == 0:
                self._best_start = copy.deepcopy(state)
            elif best:
                save_checkpoint(folder.best, state)
            else:
                if waiting is not None:
                    save_checkpoint(folder.best, waiting)
                save_checkpoint(folder.last, state, keep_as=folder.previous if is_new else None)

    def test(self, step: int, test: Evaluation, result: Result) -> None:
        headline = {name: test.metrics[name] for name in test.headline or test.metrics}
        with self._folder.writing(self._advice):
            self._kernels()
            with closing(Board(self._folder.path, of_test=True)) as board:
                board.text(
                    "result", f"Test {test.summary}, with the weights of step {result['best_step']}", step
                )
                board.hyperparameters(self._origin.config, step)
                if isinstance(score := result["validation/score"], float):
                    board.scalars("validation", {"score": score}, step)
                board.scalars("test", headline, step)
                board.sync()
            if test.task_scores:
                replace_text(
                    self._folder.task_scores, json.dumps({"result": result, "scores": test.task_scores})
                )
            # Last, because it marks the run as finished.
            replace_text(self._folder.result, json.dumps(result, indent=2))
        self._result = result
        self._callbacks.tell("on_log", step, {f"test/{name}": value for name, value in headline.items()})

    def _advice(self) -> str:
        command = self._origin.resume_command(self._folder)
        return f"Its checkpoints are whole. Once that is mended, go on with\n  {command}"

    def _kernels(self) -> None:
        policy = self._job.policy
        replace_text(self._folder.kernel_report, policy.report().table())
        policy.save(self._folder.kernel_plan)


def is_finite(result: Mapping[str, Any]) -> bool:
    """Whether a result's test is. It holds None for what is not, and for the interval of a single task."""
    return all(
        v is not None for key, v in result.items() if key.startswith("test/") and not key.endswith("_ci95")
    )


def check_finite(result: Mapping[str, Any]) -> None:
    """So that a script does not take a broken model for a trained one."""
    if not is_finite(result):
        raise UserError("The test is not finite, so its figures mean nothing.")
