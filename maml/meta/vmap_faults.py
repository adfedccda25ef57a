"""Right rules for the operators whose rule in `vmap` gives a wrong value or gradient."""

from collections.abc import Callable
from typing import Any

RULES: dict[Any, Callable[..., Any]] = {}
