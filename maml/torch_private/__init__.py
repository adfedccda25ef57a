"""Every private PyTorch call that the package makes. Read `self_tests.py` first.

A call that a result depends on passes a self-test before its first use. Each has a fallback for a PyTorch
where it fails, or else raises there: the library is then slower or refuses, and is never wrong.
"""

# ruff: noqa: F401
from maml.torch_private.attention import (
    CPU_ATTENTION,
    CUDNN_ATTENTION,
    EFFICIENT_ATTENTION,
    FLASH_ATTENTION,
    FusedAttention,
    prefers_cudnn_attention,
)
from maml.torch_private.checkpoints import (
    checkpoint_call,
    checkpoint_frames,
    checkpoints_visible,
    in_function_forward,
    maybe_checkpointing,
    recompute_function,
    reentrant_checkpoints,
    replaying_operators,
    set_recompute_function,
    starting_checkpoint,
)
from maml.torch_private.control_flow import CONTROL_FLOW, run_in_python
from maml.torch_private.convolution import (
    conv_backend,
    conv_keeps_channels_last,
    cuda_flags,
    precision,
    set_precision,
)
from maml.torch_private.engine import backward_from, gradients_of, run_engine
from maml.torch_private.foreach import add_many, copies, copy_into, foreach_operators
from maml.torch_private.graph import (
    all_gradients_requested,
    function_behind,
    function_of,
    gradient_requested,
    graph_is_retained,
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
    named_modules,
    replacing_attributes,
    rnn_being_flattened,
    rnn_lists,
    skipping_attributes,
    tensor_tables,
    uncompiled_attributes,
)
from maml.torch_private.self_tests import failed_self_tests, forget_self_tests, refusing
from maml.torch_private.tracing import (
    RecordingMode,
    as_one_step,
    below_autograd,
    can_record,
    facts_of,
    generator_identity,
    global_hooks,
    guard_value,
    has_cpp_compiler,
    has_triton,
    hooks_of,
    is_control_flow,
    is_operator,
    is_recording,
    is_spent,
    metadata_check,
    recording_mode,
    run_inductor,
    starts_control_flow,
    trace_operators,
    untraced,
)
from maml.torch_private.transforms import (
    FUNCTION_CALL,
    INPUT_MARKERS,
    any_of,
    forward_mode_active,
    forward_mode_on,
    have_plain_memory,
    in_graph,
    inside_transform,
    is_eager,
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
    vmap_list,
    wrap_batched,
    wrap_old_batched,
)
