"""Users' own objects that follow a run, such as another tracker."""

import sys
import traceback
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from maml.errors import UserError
from maml.trees import tree_map

EVENTS = ("on_start", "on_log", "on_pictures", "on_end")


class Callbacks:
    def __init__(self, by_key: Mapping[str, Any] | None = None) -> None:
        self._by_key = dict(by_key or {})
        self._failed: set[tuple[str, str]] = set()
        for key, callback in self._by_key.items():
            names = [name for name in dir(callback) if name.startswith("on_")]
            if not set(names) & set(EVENTS):
                raise UserError(f"{key} has none of a callback's methods: {', '.join(EVENTS)}.")
            for name in (name for name in names if name not in EVENTS and callable(getattr(callback, name))):
                print(
                    f"Warning: {name} of {key} is never called. Callbacks get {', '.join(EVENTS)}.",
                    file=sys.stderr,
                )

    def tell(self, event: str, *arguments: Any) -> None:
        """Once a run has started, it is worth more than a tracker's point, so a failure does not end it."""
        for key, callback in self._by_key.items():
            if not hasattr(callback, event):
                continue
            try:
                # Copies, as trackers add keys to the dicts that they are given.
                getattr(callback, event)(*tree_map(lambda leaf: leaf, arguments))
            except Exception:
                if event == "on_start":
                    raise
                if (key, event) not in self._failed:
                    self._failed.add((key, event))
                    remark = f"Warning: {event} of {key} failed, and the run goes on. This is said only once."
                    tqdm.write(f"{traceback.format_exc()}{remark}", file=sys.stderr)
