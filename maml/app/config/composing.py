"""Composes a config from the built-in files, the user's files and overrides."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml
from hydra import version
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import (
    ConfigCompositionException,
    HydraException,
    MissingConfigException,
    OverrideParseException,
)
from hydra.types import RunMode
from omegaconf import DictConfig, open_dict
from omegaconf.errors import OmegaConfBaseException

from maml.app.config.files import FileConfigSource, refuse_hidden_files
from maml.app.config.hydra_private import (
    ONE_AT_A_TIME,
    ConfigLoaderImpl,
    create_config_search_path,
    fresh_singletons,
    reading_files_with,
)
from maml.app.config.overrides import check_folder_keys, explain_refused, explain_unreadable, quote_path
from maml.app.config.validate import explain_unknown_key
from maml.errors import UserError
from maml.validation import suggest

BUILT_IN = "pkg://maml.configs"
_EXTRAS = {"joblib": "joblib", "submitit_local": "slurm", "submitit_slurm": "slurm"}


def compose_config(
    overrides: Sequence[str] = (), config_dir: str | os.PathLike[str] | None = None
) -> DictConfig:
    """Build the config that `maml train` would run with these arguments.

    You can change the result further, and then pass it to `maml.train`, which checks its values. Your
    program may use Hydra itself, as Hydra's state is left as it was.

    Args:
        overrides: A list of the command's `GROUP=CHOICE` and `KEY=VALUE` arguments. Sweeps and Hydra's own
            keys, such as `hydra.run.dir`, are not allowed.
        config_dir: A folder of your own config files, like the command's `--config-dir`.

    Returns:
        An OmegaConf `DictConfig`, whose keys you can read and set as attributes.

    Raises:
        UserError: If an override cannot be read, or names an unknown key or choice.

    Example:
        >>> import maml
        >>> config = maml.compose_config(["task=omniglot", "algorithm=anil", "data.ways=20"])
        >>> config.data.ways, config.algorithm.adapt
        (20, 'head')
        >>> config.optimizer.lr = 0.01
    """
    if isinstance(overrides, str):
        raise UserError(f"overrides must be a list, as in {overrides.split()!r}.")
    with ONE_AT_A_TIME, own_hydra(), explaining_mistakes():
        config = compose(config_loader(config_dir), [quote_path(override) for override in overrides])
    for override in config.hydra.overrides.hydra:
        raise UserError(f"{override} belongs to the command line. maml.train takes the run's folder.")
    with open_dict(config):
        del config["hydra"]
    return config


@contextmanager
def own_hydra() -> Iterator[None]:
    """Hydra as this package sets it up, apart from any that the caller uses."""
    with fresh_singletons(), reading_files_with(FileConfigSource):
        version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", "maml")
        yield


def config_loader(config_dir: str | os.PathLike[str] | None, main: str = BUILT_IN) -> ConfigLoader:
    search_path = create_config_search_path(main)
    if config_dir is not None:
        folder = os.path.abspath(os.path.expanduser(config_dir))
        if not os.path.isdir(folder):
            raise UserError(f"The folder of configs {folder} does not exist.")
        refuse_hidden_files(Path(folder))
        search_path.prepend("command-line", f"file://{folder}", anchor=SearchPathQuery(provider="schema"))
    return ConfigLoaderImpl(search_path)


def compose(loader: ConfigLoader, overrides: Sequence[str], name: str = "train") -> DictConfig:
    """With its ``hydra`` section."""
    config = loader.load_configuration(name, list(overrides), RunMode.RUN)
    check_folder_keys(config.hydra)
    return config


@contextmanager
def explaining_mistakes() -> Iterator[None]:
    """Turns Hydra's complaints into ``UserError``. Train nothing in here: a fault needs its traceback."""
    try:
        yield
    except UserError:
        raise
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        raise UserError(_explain(error)) from error


def _explain(error: BaseException) -> str:
    message = str(error).strip()
    if not message and error.__cause__:
        return _explain(error.__cause__)
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if group == "hydra/launcher" and name in _EXTRAS:
            return f"This launcher is not installed. Run: pip install 'maml-trainer[{_EXTRAS[name]}]'"
        if error.options:
            return f"{group} cannot be {name!r}. {suggest(name, error.options)} Each is a file NAME.yaml."
    if isinstance(error, ConfigCompositionException) and (
        unknown := re.match(r"Could not override '(.*?)'", message)
    ):
        if unknown[1].startswith("hydra"):
            return f"There is no key {unknown[1]}. --cfg hydra lists the keys of Hydra and the launcher."
        # Hydra's advice is to add the key with a +, which would only move the typo.
        return explain_unknown_key(unknown[1])
    if isinstance(error, OverrideParseException):
        return explain_unreadable(error.override)
    if isinstance(error, yaml.YAMLError | UnicodeError):
        return f"A config file is not valid YAML in UTF-8: {message}"
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}. Choose another path."
    return explain_refused(message) or message.split("\n\nConfig search path")[0]
