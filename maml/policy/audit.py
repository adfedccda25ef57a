"""In a backward pass with `create_graph`, find the nodes that have no right second derivative.

Such nodes come from users' Functions and from compiled or scripted code, which the policy cannot replace.
Their first derivative is right, so nothing is refused until that gradient is differentiated in turn.
`explained` rewrites PyTorch's own errors for a missing derivative, with advice that a user can follow.
"""

import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from maml import torch_private
from maml.errors import UserError
from maml.ops.context import Chooser
from maml.ops.formulas.first_order import Refuse
from maml.policy.detached import BackwardWatch
from maml.policy.library_call import SHARDED
from maml.policy.recomputation import reentrant_error
from maml.torch_private import any_of, in_graph, run_backward, saves_tensors
from maml.trees import tree_flatten

# The names of each function's arguments, in order, up to the last that matters here.
BACKWARD_PASSES: dict[Any, tuple[str, ...]] = {
    torch.autograd.grad: ("outputs", "inputs", "grad_outputs", "retain_graph", "create_graph"),
    torch.autograd.backward: ("outputs", "grad_tensors", "retain_graph", "create_graph"),
    Tensor.backward: ("outputs", "gradient", "retain_graph", "create_graph"),
    torch_private.run_engine: ("outputs", "inputs", "seeds", "retain_graph", "create_graph"),
}

# For inputs that a batch of tasks has marked: no autograd node with a lower number has them behind it.
FIRST_READERS = WeakIdKeyDictionary()

_UNSEEN = (
    "ran where the policy could not replace it: in a scripted, traced or compiled module, on a tensor "
    "subclass, or before the `with` block. Run the plain module inside the block."
)
# Stock nodes whose own derivative is wrong or missing: the operator, and the order that this would be.
_STOCK_FAULTS = {
    "WeightNormInterfaceBackward0": ("weight_norm", "second"),
    "HardsigmoidBackward0": ("hardsigmoid", "second"),
    "EmbeddingBagBackward0": ("embedding_bag", "second"),
    **{
        f"ScaledDotProduct{kernel}Backward0": ("scaled_dot_product_attention", "second")
        for kernel in ("FlashAttentionForCpu", "FlashAttention", "EfficientAttention", "CudnnAttention")
    },
    "NativeLayerNormBackwardBackward0": ("layer_norm", "third"),
    "NativeBatchNormBackwardBackward0": ("batch_norm", "third"),
    "CudnnBatchNormBackwardBackward0": ("batch_norm", "third"),
}
_STOCK_CONVOLUTIONS = ("ConvolutionBackward0", "ConvolutionBackward1")
_FLEX_ADVICE = "Use scaled_dot_product_attention, with the mask or bias as its attn_mask."
# PyTorch's own Functions that have no right second derivative, by the start of their module's name.
_FIRST_ORDER = {
    "torch._higher_order_ops.flex_attention": f"flex_attention has no second derivative. {_FLEX_ADVICE}",
    "torch._higher_order_ops.": (
        "PyTorch has no right second derivative of the operator {}, which ran under vmap, in compiled code "
        "or before the `with` block. Write it with Python's `if` and `for`, or with torch.where."
    ),
    "torch.distributed.fsdp.": SHARDED,
    "torch.distributed.tensor.": (
        "PyTorch has no right second derivative through a DTensor's from_local, to_local or redistribute, "
        "which tensor parallelism uses. Give each process the whole model, as DistributedDataParallel does."
    ),
}
_CPP_FUNCTION = re.compile(r"CppNode<(.+)>")
# The Function that `torch.library.register_autograd` makes.
_CUSTOM_OPERATOR = re.compile(r"GeneratedBackwardFor_(.+?)(?:_default)?")


class _Local(threading.local):
    inputs: WeakIdKeyDictionary | None = None


_local = _Local()


@contextmanager
def collecting_inputs() -> Iterator[WeakIdKeyDictionary]:
    """Gives, as keys, the live tensors at which the user's code in this block has taken a gradient."""
    outer = _local.inputs
    try:
        _local.inputs = inputs = WeakIdKeyDictionary()
        yield inputs
    finally:
        _local.inputs = outer


def note_inputs(tensors: Iterable[Tensor]) -> None:
    if _local.inputs is not None:
        _local.inputs.update((tensor, None) for tensor in tensors)


def note_backward_pass(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Note the inputs of one of `BACKWARD_PASSES`, unless it is the library's. Returns its arguments."""
    given = dict(zip(BACKWARD_PASSES[func], args, strict=False)) | kwargs
    if _local.inputs is not None and func is not torch_private.run_engine:
        note_inputs(_tensors(given.get("inputs")))
    return given


def audited(chooser: Chooser, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run one of `BACKWARD_PASSES`. If it builds a graph, hook the suspect nodes for the call's duration."""
    given = note_backward_pass(func, args, kwargs)
    if not given.get("create_graph"):
        return func(*args, **kwargs)
    outputs, handles = _tensors(given.get("outputs")), []
    try:
        for node in _nodes(outputs, _tensors(given.get("inputs"))):
            if _may_be_faulty(node.__class__):
                handles += _watch(chooser, node, outputs)
        return func(*args, **kwargs)
    finally:
        for handle in handles:
            handle.remove()


@lru_cache(maxsize=1024)
def _may_be_faulty(kind: Any) -> bool:
    """False for the nodes of this package, and for PyTorch's own that have right derivatives."""
    if (function := torch_private.function_of(kind)) is not None:
        return not function.__module__.startswith("maml.")
    return kind.__name__ in (*_STOCK_FAULTS, *_STOCK_CONVOLUTIONS, "CppFunction")


def _tensors(value: Any) -> list[Tensor]:
    values = value if isinstance(value, (tuple, list)) else [value]
    return [tensor for tensor in values if isinstance(tensor, Tensor)]


def _nodes(outputs: list[Tensor], inputs: list[Tensor]) -> Iterator[Any]:
    """The nodes from `outputs` back to `inputs`, so that an inner step does not walk all earlier steps."""
    if inputs and all(tensor in FIRST_READERS for tensor in inputs):
        first = min(FIRST_READERS[tensor] for tensor in inputs)
        return torch_private.nodes_behind(outputs, (), lambda node: torch_private.node_number(node) < first)
    ends = {tensor.grad_fn for tensor in inputs}
    # If an input is a leaf, it may lie behind the other inputs, so the walk cannot stop at them.
    return torch_private.nodes_behind(outputs, () if None in ends else ends)


def _watch(chooser: Chooser, node: Any, outputs: list[Tensor]) -> list[Any]:
    """Hook `node` if its next derivative may be wrong or missing, and return the hooks' handles."""
    function = torch_private.function_behind(node)
    if function is None:
        kind = type(node).__name__
        if kind in _STOCK_CONVOLUTIONS:
            advice = "Run the forward pass of the plain, uncompiled model inside the policy's block."
            chooser.note(
                "convolution", "ran outside the policy, on stock PyTorch's derivatives", advice=advice
            )
        if kind == "CppFunction" and (found := _CPP_FUNCTION.search(node.name())):
            return _watch_for_cut(node, f"C++ autograd Function {found[1]}", outputs)
        if kind not in _STOCK_FAULTS or not torch_private.used_batch_statistics(node):
            return []
        name, order = _STOCK_FAULTS[kind]
        refusal = f"PyTorch has no right {order} derivative of {name}, which {_UNSEEN}"
        # The derivative towards the incoming gradient is still right, so that is no anchor.
        return [node.register_hook(lambda results, incoming: _marked(results, refusal, outputs))]

    home, name = function.__module__, function.__name__
    if home == "torch.utils.checkpoint" and name == "CheckpointFunction":
        return [node.register_prehook(partial(_refuse_reentrant, torch_private.recompute_function(node)))]
    if name == "CompiledFunction":
        text = (
            "Code under torch.compile has no second derivative. Call the uncompiled module or function "
            'here, or compile it with backend="eager".'
        )
    elif known := next((text for start, text in _FIRST_ORDER.items() if home.startswith(start)), None):
        text = known.format(home.rpartition(".")[2])
    elif torch_private.is_once_differentiable(function):
        text = (
            f"The autograd Function {name} is marked once_differentiable, so it has no second derivative. "
            "Use other operators in its place, detach its input, or use first_order=True. "
        )
        if home.startswith("torch."):
            text += f"It is part of {home}."
        else:
            text += "If it is yours, write its backward in differentiable operators and drop the mark."
    elif found := _CUSTOM_OPERATOR.fullmatch(name):
        return _watch_for_cut(node, f"custom operator {found[1]}", outputs)
    else:
        return _watch_for_cut(node, f"autograd Function {name}", outputs)
    return [node.register_hook(lambda results, incoming: _marked(results, text, [*outputs, *incoming]))]


def _refuse_reentrant(block: Any, incoming: Any) -> None:
    raise reentrant_error(block, {})


def _watch_for_cut(node: Any, subject: str, outputs: list[Tensor]) -> list[Any]:
    """Hook a custom node, to find out whether its backward computes outside autograd's graph."""
    refusal = (
        f"{subject}: its backward leaves autograd's graph, so a second derivative would lack its terms. Use "
        "ordinary operators in its place, or a first-order method. If it is yours, write the backward in "
        "differentiable operators on the saved inputs and outputs, without other values from the forward, "
        "detach(), no_grad(), NumPy or raw pointers."
    )
    if torch_private.function_behind(node) is None or torch_private.transforms_active():
        return [node.register_hook(partial(_mark_if_cut, node, refusal, outputs))]
    watch = BackwardWatch(node)

    def judge(results: Any, incoming: Any) -> Any:
        if watch.finish(results):
            return _marked(results, refusal, [*outputs, *incoming])
        return _mark_if_cut(node, refusal, outputs, results, incoming)

    return [node.register_prehook(watch.start), node.register_hook(judge)]


def _mark_if_cut(node: Any, refusal: str, outputs: list[Tensor], results: Any, incoming: Any) -> Any:
    """Mark the results if one has left the graph. A gradient depends on the incoming one unless it is 0."""
    cut = [place for place, r in enumerate(results) if r is not None and not in_graph(r) and any_of(r)]
    if not cut:
        return None
    if all(g is None or in_graph(g) for g in incoming):
        return _marked(results, refusal, [*outputs, *incoming])
    # The last operator of a loss gets a constant gradient, and may rightly give one.
    if _holds_nothing(node):
        return None
    kept = tuple(None if r is None else r.clone() for r in results)  # The backward may reuse their memory.
    # Run the backward again on incoming gradients that are in the graph, and see whether its results are.
    varying = _marked(incoming, None, outputs)
    if not all(g is None or in_graph(g) for g in varying):
        return None
    try:
        again = run_backward(node, varying)
    except (RuntimeError, TypeError):  # As from numpy() on a tensor that requires grad.
        again = []
    if sum(map(in_graph, again)) >= len(cut):
        return kept
    return _marked(kept, refusal, [*outputs, *incoming])


def _holds_nothing(node: Any) -> bool:
    """Whether a Python Function's backward can know nothing of its input's values, and so is constant."""
    if torch_private.function_behind(node) is None:
        return False
    held, _ = tree_flatten(vars(node))
    plain = (int, float, str, torch.Size, torch.dtype, torch.device, type(None))
    return not saves_tensors(node) and all(isinstance(value, plain) for value in held)


def _marked(results: Any, refusal: str | None, anchors: Any) -> tuple[Tensor | None, ...]:
    """Make differentiating the results raise `refusal`. Without `anchors`, autograd might skip their node."""
    anchors = [tensor for tensor in anchors if tensor is not None and tensor.requires_grad]
    return tuple(None if r is None else Refuse.apply(r, *anchors, refusal) for r in results)


_IN_REVERSE = (
    "Write that step in other operators, detach its input or freeze the layers up to it, or use a "
    "first-order method such as first_order=True."
)
_IN_FORWARD = "Use reverse mode, as maml.hvp and torch.func.grad do, or write that step in other operators."
# Each pattern finds the operator's name.
_ADVICE = {
    r"derivative for '?([\w:.]+)'? is not implemented": _IN_REVERSE,
    r"backward through (\S+) but no autograd formula was registered": _IN_REVERSE,
    r"double backwards on (\S+) not supported": _IN_REVERSE,
    r"Trying to use forward AD with (\S+) that does not support it": _IN_FORWARD,
}


class MissingDerivative(UserError, NotImplementedError):
    """PyTorch lacks a derivative. Code that catches PyTorch's own error still catches this one."""


def explained(error: BaseException) -> MissingDerivative | None:
    """A missing derivative's error, without PyTorch's advice to its developers. None for other errors."""
    if isinstance(error, RuntimeError) and not isinstance(error, MissingDerivative):
        if "FlexAttention does not support backward" in str(error):
            text = (
                f"flex_attention has no derivative on this device, and no second one on any. {_FLEX_ADVICE}"
            )
            return MissingDerivative(text).with_traceback(error.__traceback__)
        for pattern, advice in _ADVICE.items():
            if found := re.search(pattern, str(error)):
                text = f"PyTorch lacks a derivative of {found[1]} that is needed here ({found[0]}). {advice}"
                return MissingDerivative(text).with_traceback(error.__traceback__)
    return None


def raise_explained(error: BaseException) -> None:
    if (better := explained(error)) is not None:
        raise better from None
