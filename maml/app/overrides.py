"""Hydra's ``KEY=VALUE`` overrides, on a command line and on a stored config."""

import os
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any, cast

from hydra import compose, initialize_config_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from maml.app.config import explain_unknown_key
from maml.choices import check_choice
from maml.errors import UserError

_PATH_KEYS = ("data.root", "model.state_dict", "policy.plan", "hydra.run.dir", "hydra.sweep.dir")
_EPISODE_KEYS = ("ways", "split_ways", "shots", "queries")


def quote_path(argument: str, *, sweep: bool = False) -> str:
    """Hydra's grammar refuses accents, brackets and ``=`` outside quotes, and paths have them."""
    key, equals, value = argument.partition("=")
    is_path = equals and key.lstrip("+") in _PATH_KEYS
    if not is_path or value == "null" or value.startswith(("'", '"')):
        return argument
    paths = value.split(",") if sweep and not key.startswith("hydra.") else [value]
    quoted = (QuotedString(os.path.expanduser(path), Quote.single).with_quotes() for path in paths)
    return f"{key}={','.join(quoted)}"


def explain_unreadable(argument: str) -> str:
    return f"Cannot read {argument!r}. Write KEY=VALUE, or \"KEY='VALUE'\" if it has odd characters."


def apply_overrides(
    values: Mapping[str, Any], arguments: Sequence[str], image_format: Mapping[str, Any]
) -> DictConfig:
    """A copy of a run's whole config with other values, for ``check_config``. A later argument wins.

    ``data=NAME`` or ``task=NAME`` swaps the data set alone, before the other arguments apply. The new one
    keeps the run's episode sizes and, as far as it has keys for that, its ``image_format``.
    """
    overrides = [(argument, _parse(argument)) for argument in arguments]
    swaps = {argument: override for argument, override in overrides if _swaps_data(override)}
    if swaps:
        kept = {key: values["data"][key] for key in _EPISODE_KEYS if key in values["data"]} | dict(
            image_format
        )
        # As in training, the data group beats a task's choice.
        chosen = sorted(swaps.values(), key=lambda override: override.key_or_group == "data")[-1]
        data = _data_section(chosen.key_or_group, str(chosen.value()))
        values = {**values, "data": data | {key: kept[key] for key in kept.keys() & data.keys()}}
    config = OmegaConf.create(dict(values))
    for argument, override in (pair for pair in overrides if pair[0] not in swaps):
        key, value = override.key_or_group, override.value()
        if isinstance(values.get(key), dict) and not isinstance(value, dict):
            raise UserError(
                f"{argument} picks a config file, which only a new run can do. "
                "Set single keys of the run's config.yaml, as in data.shots=5."
            )
        if not (override.is_add() or override.is_force_add() or _holds(values, key)):
            raise UserError(explain_unknown_key(key))
        try:
            OmegaConf.update(config, key, value)
        except (OmegaConfBaseException, ValueError, TypeError) as error:
            raise UserError(f"Cannot set {key}: {str(error).splitlines()[0]}") from error
    return config


def _swaps_data(override: Override) -> bool:
    return override.key_or_group in ("task", "data") and not isinstance(override.value(), dict)


def _data_section(group: str, name: str) -> dict[str, Any]:
    folder = files("maml.configs") / group
    check_choice(group, name, sorted(file.name.removesuffix(".yaml") for file in folder.iterdir()))
    with initialize_config_module("maml.configs", version_base="1.3"):
        return cast(dict[str, Any], OmegaConf.to_container(compose("train", [f"{group}={name}"]).data))


def _parse(argument: str) -> Override:
    try:
        override = OverridesParser.create().parse_overrides([quote_path(argument)])[0]
    except HydraException as error:
        raise UserError(explain_unreadable(argument)) from error
    if override.is_delete() or override.package is not None:
        raise UserError(f"Cannot apply {argument!r} to a stored run. Write KEY=VALUE.")
    if override.is_sweep_override():
        raise UserError(
            f"{argument} is a sweep, and this command takes one value. Write a list as [1,2], "
            "and text with a comma as \"KEY='A,B'\"."
        )
    return override


def _holds(values: Any, key: str) -> bool:
    for name in key.split("."):
        if isinstance(values, list):
            values = {str(index): item for index, item in enumerate(values)}
        if not isinstance(values, Mapping) or name not in values:
            return False
        values = values[name]
    return True
