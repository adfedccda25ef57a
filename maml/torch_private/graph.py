"""Autograd's nodes, and what it records about tensors."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from maml.torch_private.self_tests import answering, closed_over, leaf, private, refusing

_C: Any = torch._C


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return 2 * x

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        return 2 * g


def _knows_requests() -> bool:
    a, b, answers = leaf(), leaf().clone(), list[bool]()
    product: Any = a * b
    nodes = [node for node, _ in product.grad_fn.next_functions]
    product.register_hook(lambda _: answers.extend(map(gradient_requested, nodes)))
    for wanted in (a, b):
        torch.autograd.grad(product.sum(), wanted, retain_graph=True)
    return answers == [True, False, False, True]


@private(_knows_requests, answering(True))
def gradient_requested(node: Any) -> bool:
    """Whether the running backward pass wants a gradient for `node`."""
    try:
        return bool(_C._will_engine_execute_node(node))
    except (RuntimeError, TypeError):
        # Raised for a leaf that `autograd.grad` was asked for, and outside the engine.
        return True


def _knows_full_passes() -> bool:
    x, answers = leaf(), list[bool]()
    total = x.sum()
    total.register_hook(lambda _: answers.append(all_gradients_requested()))
    torch.autograd.grad(total, x)
    total.backward(inputs=[x])
    total.backward()
    return answers == [False, False, True]


@private(_knows_full_passes, answering(False))
def all_gradients_requested() -> bool:
    """Whether the running backward pass names no inputs, and so wants every gradient."""
    return torch.autograd._is_checkpoint_valid()  # type: ignore[no-any-return]


def _knows_retained_graphs() -> bool:
    total, answers = leaf().sum(), list[bool]()
    total.register_hook(lambda _: answers.append(graph_is_retained()))
    total.backward(retain_graph=True)
    total.backward()
    return answers == [True, False]


@private(_knows_retained_graphs, answering(False))
def graph_is_retained() -> bool:
    """Whether the running backward pass has `retain_graph`. Use it only to save time."""
    return bool(_C._autograd._get_current_graph_task_keep_graph())


def _counts_writes() -> bool:
    tensor = leaf().detach()
    before = version(tensor)
    tensor[0].add_(1)
    return before != version(tensor) == version(tensor)


@private(_counts_writes, refusing("notice in-place writes"))
def version(tensor: Tensor) -> int:
    """A count of the in-place writes to `tensor`."""
    return int(tensor._version)


def _knows_views() -> bool:
    tensor = leaf().clone()
    view = untracked_view(tensor, (6,))
    shares = view.data_ptr() == tensor.data_ptr() and view.requires_grad
    return shares and is_view(tensor[0]) and not is_view(view)


@private(_knows_views, answering(True))
def is_view(tensor: Tensor) -> bool:
    """Whether autograd tracks `tensor` as a view of another."""
    return tensor._base is not None


@private(_knows_views, Tensor.view)
def untracked_view(tensor: Tensor, size: tuple[int, ...]) -> Tensor:
    """`tensor.view(size)` for a tensor that nothing else holds.

    An in-place operator on an ordinary view makes autograd copy the whole base in the backward pass.
    """
    return torch.ops.aten._unsafe_view.default(tensor, size)


def _knows_functions() -> bool:
    return function_behind(_Double.apply(leaf()).grad_fn) is _Double


@private(_knows_functions, refusing("look for autograd Functions that have no second derivative"))
def function_of(kind: type) -> Any:
    """The `autograd.Function` class that makes nodes of this class, or None for PyTorch's own nodes."""
    function = getattr(kind, "_forward_cls", None)
    # `torch.func` wraps a Function in one of its own making, once per transform.
    while function is not None and function.setup_context.__module__.startswith("torch._functorch."):
        inner = closed_over(function.setup_context, "autograd_function")
        if inner is None:
            break
        function = inner
    return function


def function_behind(node: Any) -> Any:
    return function_of(type(node))


def is_once_differentiable(function: Any) -> bool:
    """Whether `backward` is marked `once_differentiable`. Fallback: no, and the audit finds the cut graph."""
    backward = function.backward
    while backward is not None:
        if getattr(backward, "__code__", None) is _ONCE_DIFFERENTIABLE:
            return True
        backward = getattr(backward, "__wrapped__", None)
    return False


_ONCE_DIFFERENTIABLE = torch.autograd.function.once_differentiable(lambda ctx: None).__code__


def used_batch_statistics(node: Any) -> bool:
    """Whether a node of stock batch norm's second derivative ran in training mode. Fallback: yes."""
    return bool(getattr(node, "_saved_train", True))


def _numbers_nodes() -> bool:
    before = leaf().clone().grad_fn
    mark = next_node_number()
    after = _Double.apply(leaf())  # Held, since in PyTorch 2.11 a Function's node dies with its output.
    return node_number(before) < mark <= node_number(after.grad_fn) < next_node_number()


@private(_numbers_nodes, answering(0))
def next_node_number() -> int:
    """The sequence number of the next autograd node that this thread makes."""
    return int(_C._autograd._get_sequence_nr())


@private(_numbers_nodes, answering(0))
def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def _wraps_backward() -> bool:
    x = leaf()
    y = _Double.apply(x)
    wrap_backward(y.grad_fn, lambda backward: 3 * backward())
    return _numbers_nodes() and bool(torch.autograd.grad(y.sum(), x)[0][0, 0] == 6)


@private(_wraps_backward, refusing("give fast weights to the backward pass of a custom autograd Function"))
def wrap_backward(node: Any, around: Callable[[Callable[[], Any]], Any]) -> None:
    """Have this one node of a Function run its backward pass through `around`."""
    # The node holds the wrapper, and a cycle through it would never be freed.
    itself = weakref.ref(node)

    def wrapped(name: str, earlier: Any, *gradients: Any) -> Any:
        backward = earlier or partial(getattr(type(itself()), name), itself())
        return around(partial(backward, *gradients))

    for name in ("apply", "apply_boxed"):
        setattr(node, name, partial(wrapped, name, vars(node).get(name)))


def saves_tensors(node: Any) -> bool:
    """Whether a Python Function's node saved tensors, without rerunning a checkpoint. Fallback: yes."""
    return bool(getattr(node, "_raw_saved_tensors", True))


def run_backward(node: Any, gradients: tuple[Tensor | None, ...]) -> list[Tensor]:
    """Call the backward of a Python or C++ Function's node, outside the engine. It has no fallback."""
    results = getattr(node, "apply", node)(*gradients)
    return [
        result
        for result in (results if isinstance(results, (tuple, list)) else [results])
        if isinstance(result, Tensor)
    ]


def sparse_indices(sparse: Tensor) -> Tensor:
    """The indices of a COO tensor as they were given, duplicates included. It has no fallback."""
    return sparse._indices()


def nodes_of(tensor: Tensor) -> list[Any]:
    """The tensor's `grad_fn` in each graph that it is part of, as every `torch.func.grad` has its own.

    It has no fallback.
    """
    functorch = _C._functorch
    nodes = [tensor.grad_fn]
    while functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
        nodes.append(tensor.grad_fn)
    return [node for node in nodes if node is not None]


_source = itemgetter(0)


def nodes_behind(
    starts: Iterable[Any], stop_at: Iterable[Any] = (), is_last: Callable[[Any], bool] | None = None
) -> Iterator[Any]:
    """Each node in the graph of these tensors or nodes, once.

    The walk does not enter the nodes `stop_at`. `is_last` is asked after each node whether to stop behind it.
    """
    waiting: list[Any] = [start.grad_fn if isinstance(start, Tensor) else start for start in starts]
    seen = {None, *stop_at}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            if is_last is None or not is_last(node):
                waiting += map(_source, node.next_functions)
