"""A user's YAML files in a ``--config-dir``, however they were saved."""

import glob
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from maml.app.config import hydra_private
from maml.data.io.text_files import decode_text
from maml.errors import UserError

_SUFFIXES = (".yaml", ".yml")
# A group of train.yaml without files. It reads a user's algorithm again, less its built-in defaults.
OWN_ALGORITHM = "own_algorithm"


@contextmanager
def tolerant_config_files() -> Iterator[None]:
    """Within the block, Hydra reads a byte-order mark, UTF-16 and ``.yml``, and an error names the file.

    A launcher's workers compose their own configs. They get Hydra's registry, and so this class too.
    """
    with hydra_private.reading_files_with(FileConfigSource):
        yield


class FileConfigSource(hydra_private.FileConfigSource):
    """Hydra lets a source take the place of its own only under the same name."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        if provider != "main":
            self._refuse_hidden_files()

    def is_config(self, config_path: str) -> bool:
        if config_path.startswith(f"{OWN_ALGORITHM}/"):
            return self._own_algorithm(config_path) is not None
        return self._find(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        if config_path.startswith(f"{OWN_ALGORITHM}/") and (own := self._own_algorithm(config_path)):
            return own
        if (path := self._find(config_path)) is None:
            return super().load_config(config_path)
        text = _read(path)
        stream = io.StringIO(text)
        stream.name = str(path)  # For YAML's messages.
        try:
            header, config = hydra_private.read_header(_header(text)), OmegaConf.load(stream)
        except (yaml.YAMLError, OmegaConfBaseException, OSError, ValueError) as error:
            raise UserError(f"{path} is not a valid config file: {error}") from error
        if not isinstance(config, DictConfig):
            raise UserError(f"{path} must hold lines of the form 'KEY: VALUE', not a list.")
        if config_path.startswith("task/") and header["package"] is None:
            raise UserError(f"{path} is a task, so it must start with the line '# @package _global_'.")
        return ConfigResult(self.provider, self.full_path(), config, header)

    def _own_algorithm(self, config_path: str) -> ConfigResult | None:
        """None for a file that keeps a built-in algorithm's name, and so yields to the task as they do."""
        path = config_path.replace(OWN_ALGORITHM, "algorithm", 1)
        if self._find(path) is None:
            return None
        result = self.load_config(path)
        values: Any = OmegaConf.to_container(result.config)
        package = result.header["package"] or "algorithm"
        section = (values.get("algorithm") if package == "_global_" else values) or {}
        defaults = values.pop("defaults", None) or []
        parents = [d for d in defaults if isinstance(d, str) and self._own_algorithm(f"{OWN_ALGORITHM}/{d}")]
        name = section.get("name", "maml" if defaults else "custom")
        if (
            not parents
            and "_target_" not in section
            and (files("maml.configs") / f"algorithm/{name}.yaml").is_file()
        ):
            return None
        if parents:
            values["defaults"] = [*parents, "_self_"]
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), {"package": package})

    def _find(self, config_path: str) -> Path | None:
        stem, suffix = os.path.splitext(config_path)
        base = Path(self.path, stem if suffix.lower() in _SUFFIXES else config_path)
        alike = sorted(base.parent.glob(f"{glob.escape(base.name)}.*"))
        found = [path for path in alike if path.stem == base.name and path.suffix.lower() in _SUFFIXES]
        if len(found) > 1:
            raise UserError(f"{found[0]} and {found[1]} are the same choice. Rename or remove one.")
        return found[0] if found else None

    def _refuse_hidden_files(self) -> None:
        """Hydra takes the built-in file of a name, and does not say that it passed over the user's."""
        for group in files("maml.configs").iterdir():
            for built_in in group.iterdir() if group.is_dir() and self.is_group(group.name) else ():
                own = self._find(f"{group.name}/{built_in.name}")
                if own is not None and _read(own) != built_in.read_text(encoding="utf-8"):
                    raise UserError(
                        f"{own} would never be read, because {group.name}={own.stem} is built in. "
                        "Give the file another name."
                    )


def _read(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error


def _header(text: str) -> str:
    """Hydra overlooks a ``# @package`` line that comes after another comment, or after ``---``."""
    lines = []
    for line in map(str.strip, text.splitlines()):
        if line and not line.startswith(("#", "---")):
            break
        if line.lstrip("# ").startswith("@package"):
            lines.append(line)
    return "\n".join(lines)
