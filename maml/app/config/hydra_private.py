"""Every private name of Hydra and OmegaConf that we use. They are why pyproject.toml holds Hydra at 1.3.

Hydra's public entry points exit on a mistake, and run a sweep without checking its jobs first.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobRuntime, JobStatus
from hydra.plugins.config_source import ConfigSource
from omegaconf.basecontainer import BaseContainer

__all__ = [
    "ONE_AT_A_TIME",
    "Callbacks",
    "ConfigLoaderImpl",
    "FileConfigSource",
    "create_config_search_path",
    "fresh_singletons",
    "hiding_group",
    "job_return",
    "outcome_of",
    "read_header",
    "reading_files_with",
    "replacing",
]

#: Held by library calls that swap the singletons, which all threads share.
ONE_AT_A_TIME = threading.Lock()


@contextmanager
def replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Within the block, an attribute has another value. This is for what Hydra offers no hook for."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def fresh_singletons() -> Iterator[None]:
    """Hydra keeps its state in singletons. The block gets new ones, and shares only what is registered."""
    Plugins.instance()
    private = (GlobalHydra, HydraConfig, JobRuntime, version.VersionBase)
    shared = {kind: instance for kind, instance in Singleton._instances.items() if kind not in private}
    with (
        replacing(Singleton, "_instances", shared),
        replacing(BaseContainer, "_resolvers", dict(BaseContainer._resolvers)),
    ):
        yield


@contextmanager
def reading_files_with(source: type[ConfigSource]) -> Iterator[None]:
    Plugins.instance()  # Fills the registry.
    registry = SourcesRegistry.instance()
    with replacing(registry, "types", registry.types | {"file": source}):
        yield


@contextmanager
def hiding_group(name: str) -> Iterator[None]:
    """Within the block, ``--help`` does not list this group. Configs are composed from it as before."""
    list_groups = ConfigLoaderImpl.list_groups

    def others(loader: ConfigLoaderImpl, parent_name: str) -> list[str]:
        return [group for group in list_groups(loader, parent_name) if parent_name or group != name]

    with replacing(ConfigLoaderImpl, "list_groups", others):
        yield


def read_header(text: str) -> dict[str, str | None]:
    """The ``# @package`` line of a config file."""
    return ConfigSource._get_header_dict(text)


def outcome_of(returned: JobReturn) -> Any:
    """What a job returned or raised. Hydra's own accessor prints a line and raises."""
    return returned._return_value


def job_return(outcome: Any, overrides: Sequence[str] | None = None) -> JobReturn:
    """The reverse of ``outcome_of``."""
    status = JobStatus.FAILED if isinstance(outcome, Exception) else JobStatus.COMPLETED
    return JobReturn(overrides, status=status, _return_value=outcome)
