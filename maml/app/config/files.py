"""The files of a ``--config-dir``. Hydra reads them, and this settles how they rank beside built-in ones."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Any

from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from maml.app.config import hydra_private
from maml.errors import UserError

# A group of train.yaml without files. It reads a user's algorithm again, less its built-in defaults.
OWN_ALGORITHM = "own_algorithm"
_HEADER = re.compile(r"(?:(?:#.*|---.*|[ \t]*)\n)*?[ \t]*#\s*@package[ \t]+(\S+)")


class FileConfigSource(hydra_private.FileConfigSource):
    """Hydra lets a source take the place of its own only under the same name."""

    def is_config(self, config_path: str) -> bool:
        if config_path.startswith(f"{OWN_ALGORITHM}/"):
            return self._own_algorithm(config_path) is not None
        return super().is_config(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        if config_path.startswith(f"{OWN_ALGORITHM}/") and (own := self._own_algorithm(config_path)):
            return own
        result = super().load_config(config_path)
        if not isinstance(result.config, DictConfig):
            raise UserError(f"{config_path} must hold lines of the form 'KEY: VALUE', not a list.")
        # Hydra overlooks the header after a byte-order mark or another comment.
        text = Path(self.path, config_path.removesuffix(".yaml") + ".yaml").read_text(encoding="utf-8-sig")
        if header := _HEADER.match(text):
            result.header["package"] = header[1]
        if config_path.startswith("task/") and result.header["package"] is None:
            raise UserError(f"{config_path} is a task, so it must start with '# @package _global_'.")
        return result

    def _own_algorithm(self, config_path: str) -> ConfigResult | None:
        """None for a file that keeps a built-in algorithm's name, and so yields to the task as they do."""
        path = config_path.replace(OWN_ALGORITHM, "algorithm", 1)
        if not self.is_config(path):
            return None
        result = self.load_config(path)
        values: Any = OmegaConf.to_container(result.config)
        package = result.header["package"] or "algorithm"
        section = (values.get("algorithm") if package == "_global_" else values) or {}
        defaults = values.pop("defaults", None) or []
        parents = [d for d in defaults if isinstance(d, str) and self._own_algorithm(f"{OWN_ALGORITHM}/{d}")]
        name = section.get("name", "maml" if defaults else "custom")
        if parents:
            values["defaults"] = [*parents, "_self_"]
        elif "_target_" not in section and (files("maml.configs") / f"algorithm/{name}.yaml").is_file():
            return None
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), {"package": package})


def refuse_hidden_files(folder: Path) -> None:
    """Hydra takes the built-in file of a name, and does not say that it passed over the user's."""
    for own in folder.glob("*/*.yaml"):
        built_in = files("maml.configs") / own.parent.name / own.name
        if built_in.is_file() and own.read_bytes().splitlines() != built_in.read_bytes().splitlines():
            raise UserError(
                f"{own} would never be read, because {own.parent.name}={own.stem} is built in. "
                "Give the file another name."
            )
