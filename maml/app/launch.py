"""Runs a command through Hydra's command line, and turns Hydra's complaints into ``UserError``."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import (
    ConfigCompositionException,
    HydraException,
    MissingConfigException,
    OverrideParseException,
)
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from maml.app.config import explain_unknown_key
from maml.app.overrides import explain_unreadable, quote_path
from maml.choices import suggest
from maml.errors import UserError


def launch(command: str, job: Callable[[DictConfig, Path], object], arguments: Sequence[str]) -> None:
    """Call ``job(config, folder)`` on ``configs/COMMAND.yaml``: once, or per point of a ``-m`` sweep."""
    faults: list[Exception] = []
    mistakes: list[UserError] = []

    @hydra.main(config_path="pkg://maml.configs", config_name=command, version_base="1.3")
    def run(config: DictConfig) -> object:
        try:
            return _run_one(job, config)
        except UserError as mistake:  # Raised below, or Hydra would print a line of its own before it.
            mistakes.append(mistake)
            return None
        except Exception as fault:
            faults.append(fault)
            raise

    try:
        with _hydra_command_line(command, arguments):
            run()
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        if error in faults:  # It needs its traceback.
            raise
        raise UserError(_explain(error)) from error
    if mistakes:
        raise mistakes[0]


def _run_one(job: Callable[[DictConfig, Path], object], config: DictConfig) -> object:
    hydra_config = HydraConfig.get()
    folder = Path(hydra_config.runtime.output_dir)
    in_sweep = hydra_config.mode == RunMode.MULTIRUN
    if in_sweep:
        print(f"\nJob {hydra_config.job.num}: {' '.join(hydra_config.overrides.task)}", flush=True)
    try:
        return job(config, folder)
    except Exception as error:
        if in_sweep:  # The other jobs run, and then only one failure is raised.
            print(f"Job {hydra_config.job.num} failed: {error}", file=sys.stderr, flush=True)
        with suppress(OSError):
            if folder != Path.cwd():
                folder.rmdir()  # Hydra made it before the config was checked. This removes no file.
        raise


@contextmanager
def _hydra_command_line(command: str, arguments: Sequence[str]) -> Iterator[None]:
    """``hydra.main`` reads ``sys.argv``, and prints errors in its own way unless the environment says no."""
    # argparse refuses a flag that stands between two overrides.
    sweep = [argument for argument in arguments if argument in ("-m", "--multirun")]
    others = [quote_path(argument, sweep=bool(sweep)) for argument in arguments if argument not in sweep]
    argv = [f"maml {command}", *sweep, *others]
    add_argument = argparse.ArgumentParser.add_argument

    def add_with_plain_help(parser: argparse.ArgumentParser, *names: str, **options: Any) -> argparse.Action:
        if not isinstance(options.get("help"), str | None):
            options["help"] = repr(options["help"])
        return add_argument(parser, *names, **options)

    with ExitStack() as stack:
        stack.enter_context(patch.object(sys, "argv", argv))
        stack.enter_context(patch.dict(os.environ, HYDRA_FULL_ERROR="1"))
        if sys.version_info >= (3, 14):  # Its argparse refuses the lazy help text that Hydra 1.3 passes.
            stack.enter_context(patch.object(argparse.ArgumentParser, "add_argument", add_with_plain_help))
        yield


def _explain(error: Exception) -> str:
    message = str(error).strip()
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return f"{group} cannot be {name!r}. {suggest(name, error.options)}"
    if isinstance(error, ConfigCompositionException) and (
        unknown := re.match(r"Could not override '(.*?)'", message)
    ):
        # Hydra's advice is to add the key with a +, which would only move the typo.
        return explain_unknown_key(unknown[1])
    if isinstance(error, OverrideParseException):
        return explain_unreadable(error.override)
    if isinstance(error, yaml.YAMLError | UnicodeError):
        return f"A config file is not valid YAML in UTF-8: {message}"
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}. Choose another path."
    return message.split("\n\nConfig search path")[0]
