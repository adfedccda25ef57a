"""Every private PyTorch call that the package makes. Read `self_tests.py` first.

A call that a result depends on proves itself by its behaviour before its first use. Each says what happens
on a PyTorch where it fails: the library is slower or refuses, and is never wrong.
"""

# ruff: noqa: F401
from maml.torch_private.checkpoints import (
    checkpoint_call,
    checkpoint_frames,
    checkpoints_visible,
    in_function_forward,
    maybe_checkpointing,
    reentrant_checkpoints,
    replaying_operators,
    starting_checkpoint,
)
from maml.torch_private.control_flow import CONTROL_FLOW, run_in_python
from maml.torch_private.convolution import (
    conv_backend,
    conv_keeps_channels_last,
    cudnn_flags,
    set_precision,
    tf32_allowed,
)
from maml.torch_private.graph import (
    copies,
    function_behind,
    gradient_requested,
    is_once_differentiable,
    is_view,
    next_node_number,
    node_number,
    nodes_behind,
    nodes_of,
    run_backward,
    saves_tensors,
    sparse_indices,
    untracked_view,
    used_batch_statistics,
    version,
    wrap_backward,
)
from maml.torch_private.modes import (
    Mode,
    dispatch_modes,
    foreign_dispatch_modes,
    fx_tracing,
    has_foreign_function_mode,
    innermost_function_mode,
    skipped_by_dynamo,
    stack_unwinder,
    unintercepted,
)
from maml.torch_private.modules import (
    forget_parametrized,
    functionally_called,
    higher_weights,
    is_sharded,
    replacing_attributes,
    rnn_being_flattened,
    rnn_lists,
    tensor_tables,
    uncompiled_attributes,
)
from maml.torch_private.self_tests import failed_self_tests, forget_self_tests, refusing
from maml.torch_private.tracing import (
    Listener,
    as_one_step,
    below_autograd,
    can_listen,
    facts_of,
    generator_identity,
    global_hooks,
    guard_value,
    has_cpp_compiler,
    hooks_of,
    is_control_flow,
    is_listening,
    is_operator,
    is_spent,
    listener,
    run_inductor,
    untraced,
)
from maml.torch_private.transforms import (
    FUNCTION_CALL,
    INPUT_MARKERS,
    any_of,
    differentiating,
    forward_mode_active,
    forward_mode_on,
    functionalizing,
    have_plain_memory,
    in_graph,
    old_vmap_level,
    outside_transform,
    pytree,
    require_function_calls,
    transform_kinds,
    transformed,
    transforms_active,
    unwrap_batched,
    unwrap_old_batched,
    unwrapped,
    vmap_level,
    wrap_batched,
    wrap_old_batched,
)
