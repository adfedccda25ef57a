"""Composes a config from the built-in files, the user's files and overrides."""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from maml.app.config.arguments import as_path, key_of
from maml.app.config.files import FileConfigSource, refuse_hidden_files
from maml.app.config.hydra_private import ConfigLoaderImpl, create_config_search_path, fresh_singletons
from maml.app.config.validate import explain_unknown_key
from maml.errors import UserError
from maml.validation import suggest

_EXTRAS = {"joblib": "joblib", "submitit_local": "slurm", "submitit_slurm": "slurm"}
_PATH_KEYS = ("data.root", "model.id", "model.state_dict", "policy.plan", "hydra.run.dir", "hydra.sweep.dir")
_COLUMN_KEYS = ("data.task_column", "data.target_column")
_FOLDER_KEYS = ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")
# How a list, a dict, a quotation or a sweep such as range(3) starts.
_GRAMMAR = re.compile(r"""[\[{'"]|[a-z_]*\(""")
# Composing swaps Hydra's singletons, which all threads share.
_ONE_AT_A_TIME = threading.Lock()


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
    with _ONE_AT_A_TIME, own_hydra(), explaining_mistakes():
        config = compose(config_loader(config_dir), [quote_path(override) for override in overrides])
    for override in config.hydra.overrides.hydra:
        raise UserError(f"{override} belongs to the command line. maml.train takes the run's folder.")
    with open_dict(config):
        del config["hydra"]
    return config


@contextmanager
def own_hydra() -> Iterator[None]:
    """Hydra as this package sets it up, apart from any that the caller uses."""
    with fresh_singletons(FileConfigSource):
        version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", "maml")
        yield


def config_loader(config_dir: str | os.PathLike[str] | None, main: str | None = None) -> ConfigLoader:
    """The arguments are Hydra's ``--config-dir`` and ``--config-path``."""
    main = main or "pkg://maml.configs"
    search_path = create_config_search_path(main if "://" in main else os.path.abspath(main))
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
    # Hydra lets a + add any key there, and the run would go to another folder than was meant.
    for key in (f"hydra.{kind}.{name!s}" for kind in ("run", "sweep") for name in config.hydra[kind]):
        if key not in _FOLDER_KEYS:
            raise UserError(f"There is no key {key}. {suggest(key, _FOLDER_KEYS)}")
    return with_test_steps(config)


def with_test_steps(config: DictConfig) -> DictConfig:
    """A user's algorithm that is told to train without inner steps is by default tested without them too."""
    overrides: Any = OmegaConf.to_container(config.hydra.overrides.task)  # Their interpolations stay text.
    given = set(map(key_of, overrides))
    if "algorithm.inner_steps" in given and "algorithm.test_inner_steps" not in given:
        algorithm = config.algorithm
        if algorithm.get("_target_") and not algorithm.get("prototypes") and algorithm.inner_steps == 0:
            algorithm.test_inner_steps = 0
    return config


def quote_path(argument: str, *, sweep: bool = False) -> str:
    """Hydra's grammar refuses accents, brackets and ``=`` outside quotes, and paths have them.

    Any key of a user's own class may hold a path, so other text is quoted too if Hydra cannot read it.
    """
    key, equals, value = argument.partition("=")
    is_path = key_of(argument) in _PATH_KEYS + _COLUMN_KEYS
    if not equals or value == "null" or (value[:1] in ("'", '"') and _is_readable(argument)):
        return argument
    if is_path and not value:  # Most likely an unset shell variable, and never meant as the current folder.
        wanted = "a name" if key in _COLUMN_KEYS else "a path"
        raise UserError(f"{key}= has no value. Give {wanted}, or leave the key out.")
    if not is_path and (_GRAMMAR.match(value) or _is_readable(argument)):
        return argument
    several = sweep and not key_of(argument).startswith("hydra.") and not os.path.exists(as_path(value))
    paths = value.split(",") if several else [value]
    quoted = (QuotedString(os.path.expanduser(path), Quote.single).with_quotes() for path in paths)
    return f"{key}={','.join(quoted)}"


def _is_readable(argument: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([argument])
    except HydraException:
        return False
    return True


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
    if unknown := re.match(r"Could not (?:override|delete from config\.) '(.*?)'", message):
        if unknown[1].startswith("hydra"):
            return f"There is no key {unknown[1]}. --cfg hydra lists the keys of Hydra and the launcher."
        # Hydra's advice is to add the key with a +, which would only move the typo.
        return explain_unknown_key(unknown[1])
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read {error.override!r}. Write KEY=VALUE, or \"KEY='VALUE'\" if it has odd characters."
        )
    if added := re.match(r"Multiple values for (\S+)\. |force-add of config groups .*'\+\+(.*?)=", message):
        group = added[1] or added[2]
        return (
            f"{group} has a choice already. Write {group}=NAME without a +, "
            f"or in a file's defaults 'override /{group}: NAME'."
        )
    if isinstance(error, yaml.YAMLError | UnicodeError):
        return f"A config file is not valid YAML in UTF-8: {message}"
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}. Choose another path."
    return message.split("\n\nConfig search path")[0]
