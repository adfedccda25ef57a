"""Open a run that was stored, perhaps by someone else. Nothing in it is executed unless it is trusted."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

import torch

from maml.app.config.arguments import key_of
from maml.app.config.device import choose_device
from maml.app.config.overrides import apply_overrides
from maml.app.config.schema.meta import MetaConfig
from maml.app.config.schema.meta_data import OwnDataConfig
from maml.app.config.schema.meta_model import PretrainedConfig
from maml.app.config.schema.run import Data, RunConfig
from maml.app.config.targets import targets_in
from maml.app.config.validate import check_config
from maml.app.runs.data_check import data_of_run, has_inventory
from maml.data.io.download import foreign_root
from maml.data.sampling.inventory import DataIndex, Inventory
from maml.errors import UserError
from maml.training.job import Job
from maml.training.storage.checkpoint import DamagedCheckpoint, load_checkpoint
from maml.training.storage.run_folder import RunFolder
from maml.validation import check_choice

AnyJob = TypeVar("AnyJob", bound=Job)
# An override of one of these keys asks for other test data.
_OTHER_DATA_KEYS = {
    *("task", "data", "data.name", "data.split", "data.split_ways", "data.min_examples", "data.resplit"),
    *("data.dataset._target_", "data.test", "data.test._target_", "data._target_"),
}


@dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    #: With the overrides. The run's own is in ``state``.
    config: RunConfig
    #: The checkpoint.
    state: dict[str, Any]
    #: By key, a sentence on each stored value that this machine cannot use, and that was replaced.
    replaced: dict[str, str]
    #: Whether someone else may have chosen ``data.root``, so that nothing may be downloaded there.
    root_is_foreign: bool = False
    #: Whether the overrides ask for another data set, or for other splits.
    asks_for_other_data: bool = False
    #: The file that ``state`` is from.
    checkpoint: Path | None = None

    def say_what_was_replaced(self, keys: Sequence[str] = ("policy.plan", "data.root")) -> None:
        """A command has a ``device`` of its own, so the run's does not matter."""
        for note in filter(None, map(self.replaced.get, keys)):
            print(note)

    def load_data(self) -> Data:
        """The run's own data, unless the overrides ask for other data or accept a change."""
        data, earlier = self._data_at_hand(), Inventory.read(self.state.get("inventory"))
        if earlier is None and isinstance(getattr(self.config, "data", None), OwnDataConfig):
            print(
                "Warning: this run does not record its classes. "
                "If they have changed, it may be tested on some that it trained on."
            )
        return data_of_run(self.config, data, earlier, self.folder.path, is_other=self.asks_for_other_data)[0]

    def fingerprint_of_data(self) -> str | None:
        """Of the data as it is now. This loads it."""
        data = self._data_at_hand()
        return DataIndex(data).inventory.fingerprint if has_inventory(data) else None

    def _data_at_hand(self) -> Data:
        with foreign_root(self.root_is_foreign):
            seed = self.state["config"].get("seed")
            return self.config.load_data(seed if isinstance(seed, int) else None)

    def restore(self, device: torch.device) -> Job:
        """The job as the checkpoint left it. This loads the data."""
        return self.loaded_into(self.config.build(device, data=self.load_data()))

    def loaded_into(self, job: AnyJob) -> AnyJob:
        if not self.asks_for_other_data:
            self.check_data_fits({"size": job.state_dict()["data"]["size"]})
        with self.naming_misfits():
            job.load_state_dict(self.state)
        return job

    def check_data_fits(self, now: dict[str, Any]) -> None:
        """Compare a job's ``data`` entry with the checkpoint's: all that a run without an inventory has."""
        conditional = getattr(getattr(self.config, "model", None), "conditional", False)
        settled = self.config.accept_changed_data or self.state.get("inventory")
        may_change = ["size", "table_format", *["classes"] * (not conditional)] if settled else []
        before = self.state.get("data", {})
        for key, value in now.items():
            if key not in ("label", "units", *may_change) and before.get(key, value) != value:
                way_on = " To use it all the same, add accept_changed_data=true." * (key == "size")
                raise UserError(
                    f"The data is not what the run in {self.folder.path} was trained on: "
                    f"its {key} is {value}, and was {before[key]}. Check data.root.{way_on}"
                )

    @contextmanager
    def naming_misfits(self) -> Iterator[None]:
        """Goes around loading the weights."""
        try:
            yield
        except RuntimeError as error:
            heading, *faults = str(error).splitlines()
            if "state_dict" not in heading or not faults:
                raise
            data = self.state.get("data", {})
            shape = f", {tuple(data['input_shape'])}" if "input_shape" in data else ""
            raise UserError(
                f"The weights in {self.folder.path} do not fit the model: {faults[0].strip()} "
                "Leave out overrides that change the model's shape, and use data of the run's own shape"
                f"{shape}."
            ) from error


def open_run(
    path: Path, overrides: Sequence[str] = (), *, checkpoint: str = "best", trust: bool = False
) -> StoredRun:
    """``path`` is a run's folder, or one of its checkpoints. ``overrides`` are ``KEY=VALUE`` arguments."""
    check_choice("checkpoint", checkpoint, ("best", "last"))
    file = path if path.is_file() else _find_checkpoint(path, checkpoint)
    try:
        state = load_checkpoint(file)
    except DamagedCheckpoint as error:
        others = [str(other) for other in RunFolder(file.parent.parent).checkpoints if other != file]
        advice = f"Try run={others[0]}" if others else "Give the run's folder, or a whole copy."
        raise UserError(f"{error} {advice}") from error
    stored, replaced = stored_config(
        state["config"], file, overrides, state.get("working_folder"), trust=trust
    )
    stored.follow(state)
    config = _overridden(stored, overrides, state) if overrides else stored
    folder = file.parent.parent if file.parent.name == "checkpoints" else file.parent
    asks = not _OTHER_DATA_KEYS.isdisjoint(map(key_of, overrides))
    return StoredRun(
        RunFolder(folder), config, state, replaced, root_is_foreign(overrides, trust=trust), asks, file
    )


def root_is_foreign(overrides: Sequence[str], *, trust: bool) -> bool:
    """Whether ``data.root`` is as a stored run that is not trusted gives it."""
    return not trust and "data.root" not in map(key_of, overrides)


def stored_config(
    values: dict[str, Any], file: Path, overrides: Sequence[str], working_folder: object, *, trust: bool
) -> tuple[RunConfig, dict[str, str]]:
    """The config that ``file`` holds, and what was replaced in it apart from the keys of ``overrides``."""
    if not trust and (code := code_in(values)):
        raise UserError(f"Loading {file} would {code}. If you know where the run comes from, add trust=true.")
    # Checking gives an older run the keys that have been added since.
    config = check_config(with_former_headline(values))
    config.accept_changed_data = False  # Each change must be accepted on its own.
    given = set(map(key_of, overrides))
    notes = _fit_to_this_machine(config, working_folder)
    return config, {key: note for key, note in notes.items() if key not in given}


def with_former_headline(values: dict[str, Any]) -> dict[str, Any]:
    """A stored meta-learning run without ``trainer.headline`` was tested in the mode of its training."""
    trainer = values.get("trainer")
    if not (isinstance(trainer, dict) and "tasks_per_step" in trainer):
        return dict(values)
    return values | {"trainer": {"headline": "as_trained"} | trainer}


def code_in(config: Any) -> str | None:
    """What using ``config`` would execute, if anything."""
    for key, spec in targets_in(config):
        return f"import and call {spec['_target_']!r}, for {key}"
    found = re.search(r"\$\{[^}]*\}?", repr(config))
    return f"evaluate the interpolation {found[0]!r}" if found else None


def _overridden(stored: RunConfig, overrides: Sequence[str], state: dict[str, Any]) -> RunConfig:
    """Refuses an override that the checkpoint's values would undo."""
    image_format = state.get("data", {}).get("image_format") or {}
    if len(shape := state.get("data", {}).get("shape", ())) == 3:  # A GAN's images.
        image_format = {"channels": shape[0], "size": shape[2]}
    config = check_config(apply_overrides(asdict(stored), overrides, image_format))
    if asdict(config)["model"]["state_dict"] is not None:
        raise UserError(
            "model.state_dict starts a new run. For other weights, give their checkpoint as run=."
        )
    if isinstance(config, MetaConfig) and isinstance(stored, MetaConfig):
        if isinstance(config.model, PretrainedConfig) and isinstance(stored.model, PretrainedConfig):
            config.model.version = stored.model.version
        if any(key_of(word) in ("algorithm.inner_steps", "trainer.steps") for word in overrides):
            raise UserError("Training's steps change nothing here. Set algorithm.test_inner_steps.")
        has_rates = any(name.startswith("rates.") for name in state.get("algorithm", ()))
        if has_rates and config.algorithm.inner_lr != stored.algorithm.inner_lr:
            raise UserError(
                "This run learnt its inner rates, so algorithm.inner_lr would change nothing. Leave it out."
            )
    return config


def _fit_to_this_machine(config: RunConfig, working_folder: object) -> dict[str, str]:
    """Change the keys that name a device or a path of the run's own machine. Returns a note on each."""
    notes = {}
    try:
        choose_device(config.device)
    except UserError:
        notes["device"] = f"The run's device, {config.device}, is not here. Using device=auto."
        config.device = "auto"
    # An interpolation would be evaluated.
    start = working_folder if isinstance(working_folder, str) and "${" not in working_folder else ""
    for section, name in (("data", "root"), ("model", "id"), ("policy", "plan")):
        holder, key = getattr(config, section), f"{section}.{name}"
        if not (path := getattr(holder, name, None)):
            continue
        place = os.path.expanduser(path)
        # A relative path means what it meant to the run, if that is still there. Here it may be other data.
        there = os.path.join(start, place)
        if os.path.exists(there) and os.path.realpath(there) != os.path.realpath(place):
            notes[key], place = f"The run's {key}, {path}, is {there} from here.", there
            setattr(holder, name, there)
        if key == "policy.plan" and not (os.path.isfile(place) and os.access(place, os.R_OK)):
            notes[key], holder.plan = (
                f"The run's kernel plan, {path}, is not here. Going on without it.",
                None,
            )
        is_built_in = key == "data.root" and not holder.name.endswith(("folder", "table", "custom"))
        if is_built_in and not os.path.exists(place):
            notes[key], holder.root = f"The run's data.root, {path}, is not here. Using the default.", None
    return notes


def _find_checkpoint(path: Path, checkpoint: str) -> Path:
    folder = RunFolder(path)
    wanted, other = (folder.best, folder.last) if checkpoint == "best" else (folder.last, folder.best)
    if wanted.is_file():
        return wanted
    if other.is_file():
        raise UserError(f"{path} has no {wanted.name} yet. Use checkpoint={other.stem}.")
    raise UserError(explain_missing_run(path))


def explain_missing_run(path: Path) -> str:
    parent = path if path.is_dir() else path.parent
    runs = sorted({found.parents[1].name for found in parent.glob("*/checkpoints/*.pt")})
    if path.is_dir():
        problem, nearest = f"{path} holds no checkpoint.", runs[-1:]
    else:
        problem, nearest = f"There is no run at {path}.", get_close_matches(path.name, runs, n=1)
    advice = "Give the folder that training printed at its start."
    return f"{problem} {f'Did you mean {parent / nearest[0]}?' if nearest else advice}"
