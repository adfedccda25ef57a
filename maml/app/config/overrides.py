"""Hydra's ``KEY=VALUE`` overrides on a stored config."""

from collections.abc import Mapping, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from maml.app.config.composing import compose_config, explaining_mistakes, quote_path
from maml.app.config.validate import explain_unknown_key
from maml.errors import UserError

# These may hold a section, but are no group of files.
OPEN_KEYS = ("loss", "metrics", "callbacks")
_KEPT_KEYS = ("ways", "split_ways", "shots", "queries", "transform", "task_column", "target_column")


def apply_overrides(
    values: Mapping[str, Any], arguments: Sequence[str], image_format: Mapping[str, Any]
) -> DictConfig:
    """A copy of a run's whole config with other values, for ``check_config``. A later argument wins.

    ``data=NAME`` or ``task=NAME`` swaps the data set alone, before the other arguments apply. The new one
    keeps the run's episode sizes and, as far as it has keys for that, its transform, its columns and its
    ``image_format``.
    """
    overrides = [(argument, *_parse(argument)) for argument in arguments]
    swaps = [w for w, key, value in overrides if key in ("task", "data") and not isinstance(value, dict)]
    if swaps:
        kept = {key: values["data"][key] for key in _KEPT_KEYS if key in values["data"]} | dict(image_format)
        # As in training, the data group beats a task's choice.
        chosen = sorted((word.lstrip("+") for word in swaps), key=lambda word: word.startswith("data"))[-1]
        data: Any = OmegaConf.to_container(compose_config([chosen]).data)
        values = {**values, "data": data | {key: kept[key] for key in kept.keys() & data.keys()}}
    config = OmegaConf.create(dict(values), flags={"struct": True})
    for argument, key, value in (override for override in overrides if override[0] not in swaps):
        if isinstance(values.get(key), dict) and not isinstance(value, dict) and key not in OPEN_KEYS:
            raise UserError(
                f"{argument} picks a config file, which only a new run can do. "
                "Set single keys of the run's config.yaml, as in data.shots=5."
            )
        try:
            adds = argument.startswith("+") or key == "loss._target_"
            OmegaConf.update(config, key, value, force_add=adds or isinstance(value, dict))
        except (ConfigAttributeError, ConfigKeyError) as error:
            raise UserError(explain_unknown_key(key)) from error
        except (OmegaConfBaseException, ValueError, TypeError) as error:
            raise UserError(f"Cannot set {key}: {str(error).splitlines()[0]}") from error
    return config


def _parse(argument: str) -> tuple[str, Any]:
    with explaining_mistakes():
        (override,) = OverridesParser.create().parse_overrides([quote_path(argument)])
    if override.is_delete() or override.package is not None:
        raise UserError(f"Cannot apply {argument!r} to a stored run. Write KEY=VALUE.")
    if override.is_sweep_override():
        raise UserError(
            f"{argument} is a sweep, and this command takes one value, unless it is evaluate -m. "
            "Write a list as [1,2], and text with a comma as \"KEY='A,B'\"."
        )
    return override.key_or_group, override.value()
