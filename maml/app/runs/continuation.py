"""Whether a config continues a stored run."""

from dataclasses import asdict
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from maml.app.config.schema.meta import MetaConfig
from maml.app.config.schema.run import RunConfig
from maml.app.config.validate import check_config
from maml.app.runs.stored import with_former_headline
from maml.errors import UserError
from maml.training.storage.checkpoint import flatten
from maml.training.storage.run_folder import RunFolder

# They say where, how long and how closely watched a run is. All others say what it learns.
_TRAINER_KEYS = (
    "steps",
    "log_every",
    "validate_every",
    "checkpoint_every",
    "curvature_every",
    "compile",
    "profile",
    "skip_limit",
    "process_timeout",
    "test_tasks",
    "test_samples",
    "tasks_per_batch",
    "memory_budget",
)
FREE_KEYS = (
    "device",
    "deterministic",
    "data.root",
    "model.id",  # It may move, as the checkpoint pins its contents.
    "accept_changed_data",
    "policy.route",
    "policy.pins",
    "policy.plan",
    *(f"trainer.{key}" for key in _TRAINER_KEYS),
)


def keep_headline(config: RunConfig, saved: dict[str, Any]) -> None:
    """A run that has validated as it trains goes on so, whatever the default is now."""
    stored = with_former_headline(saved["config"])["trainer"].get("headline")
    if isinstance(config, MetaConfig) and stored == "as_trained" != config.trainer.headline:
        config.trainer.headline = stored
        print("The run keeps trainer.headline=as_trained, by which it has chosen its best weights so far.")


def recorded_config(run: RunFolder, saved: dict[str, Any] | None) -> dict[str, Any]:
    """The checkpoint's config, or without a checkpoint the folder's. Nothing is evaluated."""
    if saved is not None:
        return with_former_headline(saved["config"])
    try:
        values = OmegaConf.to_container(OmegaConf.create(run.config.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, AssertionError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(
            f"{run.path} has no checkpoint, and its config.yaml cannot be read: {error}"
        ) from error
    if not isinstance(values, dict) or "trainer" not in values:
        raise UserError(f"{run.path} has no checkpoint, and its config.yaml is not that of a run.")
    return with_former_headline({str(key): value for key, value in values.items()})


def check_continues(config: RunConfig, recorded: dict[str, Any], run: RunFolder) -> list[str]:
    """Refuse a ``config`` that contradicts the run. Returns the keys that it changes."""
    if "${" not in repr(recorded):  # Checking adds the keys of later releases, but it evaluates.
        recorded = asdict(check_config(recorded))
    new, old = flatten(asdict(config)), flatten(recorded)
    if old.get("trainer.headline") == "as_trained":  # See `keep_headline`.
        new["trainer.headline"] = "as_trained"
    changed = [key for key in new | old if new.get(key) != old.get(key) and "${" not in str(old.get(key))]
    if fixed := [
        key for key in changed if key not in FREE_KEYS and not key.startswith(("callbacks", "metrics"))
    ]:
        clashes = "".join(f"\n  {key} is {old.get(key)!r} there, not {new.get(key)!r}" for key in fixed[:6])
        raise UserError(
            f"This contradicts the run in {run.path}:{clashes}\n"
            "Leave that out, or start a new run in another folder. A resumed run may change trainer.steps, "
            "its intervals, device, data.root and policy."
        )
    return changed
