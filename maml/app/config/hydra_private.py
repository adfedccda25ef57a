"""Every private name of Hydra and OmegaConf that we use. They are why pyproject.toml holds Hydra at 1.3.

Hydra's public entry points exit on a mistake, and run a sweep without checking its jobs first.
"""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import _locate as locate
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobRuntime, JobStatus
from omegaconf.basecontainer import BaseContainer

__all__ = [
    "BasicSweeper",
    "Callbacks",
    "ConfigLoaderImpl",
    "FileConfigSource",
    "Hydra",
    "create_config_search_path",
    "locate",
]


@contextmanager
def fresh_singletons(file_source: type[FileConfigSource]) -> Iterator[None]:
    """Hydra keeps its state in singletons. The block gets new ones, and shares only what is registered."""
    Plugins.instance()
    private = (GlobalHydra, HydraConfig, JobRuntime, version.VersionBase)
    shared = {kind: instance for kind, instance in Singleton._instances.items() if kind not in private}
    with (
        patch.object(Singleton, "_instances", shared),
        patch.object(BaseContainer, "_resolvers", dict(BaseContainer._resolvers)),
        patch.dict(SourcesRegistry.instance().types, file=file_source),
    ):
        yield


def flags_parser() -> argparse.ArgumentParser:
    """Hydra's own. One of its help texts is lazy, and Python 3.14's argparse would refuse that."""
    with patch.object(argparse.ArgumentParser, "_check_help", create=True):
        parser = get_args_parser()
    parser.prog = "maml train"
    return parser


def outcome_of(returned: JobReturn) -> Any:
    """What a job returned or raised. Hydra's own accessor prints a line and raises."""
    return returned._return_value


def job_return(outcome: Any, overrides: Sequence[str] | None = None) -> JobReturn:
    """The reverse of ``outcome_of``."""
    status = JobStatus.FAILED if isinstance(outcome, Exception) else JobStatus.COMPLETED
    return JobReturn(overrides, status=status, _return_value=outcome)
