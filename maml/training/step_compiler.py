"""Whether a job's step is compiled, and how."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from tqdm import tqdm

from maml.compiling.compiled import Compiled
from maml.policy.policy import Policy

T = TypeVar("T")

# Recording and comparing cost as much as a few dozen steps save.
STEPS_FOR_A_GRAPH = 200
# Inductor takes about 10,000 times as long to compile an operator as it saves in one call of it.
STEPS_FOR_INDUCTOR = 20_000


@dataclass(frozen=True)
class StepCompiler:
    enabled: bool = False
    inductor: bool = False

    @classmethod
    def choose(cls, setting: bool | str, steps: int, *, built_in: bool) -> "StepCompiler":
        """By `trainer.compile` and the whole run's length, so that a resumed run chooses as the first did."""
        if setting != "auto":
            return cls(bool(setting), inductor=True)
        return cls(built_in and steps >= STEPS_FOR_A_GRAPH, inductor=steps >= STEPS_FOR_INDUCTOR)

    def __call__(self, function: Callable[..., T], name: str, policy: Policy, when: bool) -> Callable[..., T]:
        """`function` compiled under `policy`, or as it is unless `when` and `enabled` both hold."""
        if not (when and self.enabled):
            return function
        say = partial(tqdm.write, file=sys.stdout)
        compiled = Compiled(function, inductor=self.inductor, cuda_graph=True, name=name, say=say)

        def under_policy(*args: Any) -> Any:
            with policy:
                return compiled(*args)

        return under_policy
