"""A user's update rule. It is written for one task, and runs for all the tasks of a batch at once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from maml.batching.folding import TaskAxis
from maml.errors import UserError
from maml.functional.weights import Tensors, widened
from maml.meta.algorithm.update_rules import UpdateRule
from maml.state.edits import with_edits
from maml.torch_private import tensor_tables
from maml.trees import map_tensors, split_tensors, tree_flatten
from maml.validation import nearest_name


def check_rule(rule: Any) -> None:
    if isinstance(rule, type):
        raise UserError(f"optimizer is the class {rule.__name__}. Pass an instance of a rule.")
    if rule is not None and not all(callable(getattr(rule, name, None)) for name in ("init", "update")):
        raise UserError(
            f'optimizer must be such as maml.InnerOptimizer("adam"), not a {type(rule).__name__}. '
            "A rule of your own has the methods init(params) and update(grads, state, params)."
        )


@dataclass(frozen=True)
class UserRule:
    """Wraps a user's `rule`, so that it gets a gradient for every weight and a state that it may write to."""

    rule: UpdateRule
    task_axes: int
    prefix: str

    def init(self, params: Tensors) -> Any:
        return self._run(lambda own: _checked_state(self.rule.init(own)), self._as_in_model(params))

    def update(self, grads: Tensors, state: Any, params: Tensors) -> tuple[Tensors, Any]:
        grads = {name: grads[name] if name in grads else torch.zeros_like(p) for name, p in params.items()}
        # A step that is run again must find its state as it was.
        state = map_tensors(Tensor.clone, state)
        directions, state = self._run(
            self._update, self._as_in_model(grads), state, self._as_in_model(params)
        )
        directions = {self.prefix + name: direction for name, direction in directions.items()}
        # A weight that stays must become a new tensor too. Otherwise the next step's gradient by it would
        # go on through this step's update of the others.
        return directions | {
            name: torch.zeros_like(p) for name, p in params.items() if name not in directions
        }, state

    def _run(self, fn: Callable[..., Any], *arguments: Any) -> Any:
        """Call `fn` for each task, with the rule's own parameters in at least float32 like the gradients."""
        modules = self.rule.modules() if isinstance(self.rule, nn.Module) else ()
        edits = [
            (table, key, wide)
            for table, _ in map(tensor_tables, modules)
            for key, own in table.items()
            if own is not None and (wide := widened(own)) is not own
        ]
        return with_edits(edits, lambda: _for_each_task(fn, arguments) if self.task_axes else fn(*arguments))

    def _update(self, grads: Tensors, state: Any, params: Tensors) -> tuple[Tensors, Any]:
        result, method = self.rule.update(grads, state, dict(params)), f"{type(self.rule).__name__}.update"
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise UserError(f"{method} must return a pair: a dict of directions by name, and the next state.")
        for name, direction in result[0].items():
            if name not in params:
                raise UserError(
                    f"{method} returns a direction for {name!r}, which does not adapt. "
                    f"Did you mean {nearest_name(name, params)!r}?"
                )
            if not isinstance(direction, Tensor) or direction.shape != params[name].shape:
                found = tuple(direction.shape) if isinstance(direction, Tensor) else type(direction).__name__
                wanted = tuple(params[name].shape)
                raise UserError(f"{method} must give {name} a direction of shape {wanted}, not {found}.")
        return {name: d.to(params[name].dtype) for name, d in result[0].items()}, _checked_state(result[1])

    def _as_in_model(self, tensors: Tensors) -> Tensors:
        return {name.removeprefix(self.prefix): tensor for name, tensor in tensors.items()}


def _for_each_task(fn: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Map `fn` over the tasks. Arguments and results that are not tensors are shared by all of them."""
    tensors, rebuild_arguments = split_tensors(arguments)
    tasks, rebuild_result = len(tensors[0]), rebuild_arguments

    def one_task(tensors: list[Tensor]) -> list[Tensor]:
        nonlocal rebuild_result
        with TaskAxis(tasks) as axis:
            result = fn(*rebuild_arguments(tensors))
        tensors, rebuild_result = split_tensors(axis.finish(result))
        return tensors

    results = torch.func.vmap(one_task, randomness="different")(tensors)
    return rebuild_result(results)


def _checked_state(state: Any) -> Any:
    """Refuse opaque objects in a state. Tasks would share their tensors, which would lose gradients."""
    for leaf in tree_flatten(state)[0]:
        if not isinstance(leaf, Tensor | Number | str | None):
            raise UserError(
                f"An update rule's state holds a {type(leaf).__name__}. "
                "Keep it to tensors and numbers, in dicts, lists, tuples and named tuples."
            )
    return state
