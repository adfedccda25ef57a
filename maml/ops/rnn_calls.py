from collections.abc import Callable
from typing import Any

SUBSTITUTES: dict[Any, Callable[..., Any]] = {}
