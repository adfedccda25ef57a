"""Packages that only some features need."""

import importlib
from typing import Any

from maml.errors import UserError


def require(package: str, extra: str, purpose: str) -> Any:
    """Import `package`, which the distribution's `extra` installs, or say how to get it."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        name = package.replace("_", "-")
        raise UserError(
            f"{purpose} needs {name}, which is not installed. Run: pip install {name}\n"
            f'Or, in a clone of this project: pip install ".[{extra}]"'
        ) from None
