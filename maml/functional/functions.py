"""Give the backward pass of a user's autograd Function the weights that its forward pass had.

An adjoint ODE solver or a reversible block calls its module again in `backward`. By then the module has its
own weights back, and the fast weights would get no gradient.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.policy.library_call import is_exact, library_call
from maml.policy.policy import Policy
from maml.policy.recomputation import function_calls
from maml.state.edits import Edit, T, with_edits, with_tensors
from maml.state.held_weights import modules_behind, objects_behind
from maml.state.module_state import ModuleState
from maml.state.turns import Turn


def with_bound_edits(modules: list[nn.Module], edits: list[Edit], once: list[Edit], fn: Callable[[], T]) -> T:
    """Call `fn` with both lists of edits. `edits` also hold in the backward pass of its Functions."""
    first, calls = torch_private.next_node_number(), function_calls()
    result = with_edits(edits + once, fn)
    if edits and calls != function_calls():
        bind_functions(result, first, modules, edits)
    return result


def bind_functions(result: Any, first: int, modules: list[nn.Module], edits: list[Edit]) -> None:
    """Have each Function behind `result`, from node number `first` on, run its backward with `edits`."""
    policy, thread, exact = Policy.current(), threading.get_ident(), is_exact()

    def around(own: list[Edit], reached: list[nn.Module], backward: Callable[[], Any]) -> Any:
        def as_in_forward() -> Any:
            start = torch_private.next_node_number()
            with library_call(exact=exact), policy:
                gradients = with_edits(own, backward)
                if torch.is_grad_enabled():  # The backward pass may have applied Functions of its own.
                    bind_functions(gradients, start, modules, own)
            return gradients

        with Turn(modules, thread):
            return ModuleState(reached).restoring(as_in_forward)

    def is_earlier(node: Any) -> bool:
        return torch_private.node_number(node) < first

    for node in torch_private.nodes_behind(objects_behind([result], Tensor), is_last=is_earlier):
        function = torch_private.function_behind(node)
        if function is None or is_earlier(node) or function.__module__.startswith(("maml.", "torch.")):
            continue
        # An edit's tensor may descend from this node. Held by the node, it would make a reference cycle.
        cut = partial(_detached_from, torch_private.node_number(node))
        own = [with_tensors(edit, cut) for edit in edits]
        reached = modules_behind([*vars(node).values(), function.backward])
        torch_private.wrap_backward(node, partial(around, own, reached))


def _detached_from(number: int, tensor: Tensor) -> Tensor:
    is_later = tensor.grad_fn is not None and torch_private.node_number(tensor.grad_fn) >= number
    return tensor.detach() if is_later else tensor
