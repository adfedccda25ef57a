"""Autocast for calls under `vmap`.

`vmap` rewrites a call before autocast sees it. `linear` becomes a product, which is cast, plus a bias,
which is not; a loss becomes arithmetic in the precision that it was handed; `dot` becomes a product of
matrices, and loses precision that it should keep. So the casts are made here, on the call as written.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from maml.trees import map_tensors, split_tensors

# Function names by their cast, as in ATen 2.14. On 2.11 `rms_norm` is therefore wider than it need be.
# A function that `vmap` does not rewrite needs no entry.
# "unchanged" keeps the precision of its operands. See `inner_product` for `inner` and `tensordot`.
_LOWER = """
    addbmm addmm baddbmm bmm conv_tbc linalg_vecdot linear matmul __matmul__ __rmatmul__ mm
    multi_head_attention_forward prelu scaled_dot_product_attention
"""
_FULL = """
    binary_cross_entropy_with_logits cdist cosine_embedding_loss cross_entropy hinge_embedding_loss
    huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
    nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
"""
_CPU = {
    "lower": _LOWER,
    "full": f"""{_FULL}
        adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d binary_cross_entropy ctc_loss grid_sample
        max_pool3d max_unpool2d max_unpool3d nanquantile prod quantile trace
        cholesky_inverse cholesky_solve inverse pinverse polar stft svd triangular_solve view_as_complex
        fft_fft fft_fft2 fft_fftn fft_hfft fft_ifft fft_ifft2 fft_ifftn fft_ihfft
        fft_irfft fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn
        linalg_cholesky linalg_cholesky_ex linalg_cond linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh
        linalg_householder_product linalg_inv linalg_inv_ex linalg_lstsq linalg_matrix_rank linalg_qr
        linalg_solve linalg_svd linalg_svdvals linalg_tensorinv linalg_tensorsolve
    """,
    "widest": "index_copy",
    "unchanged": "addmv addr dot mv vdot",
}
_CUDA = {
    "lower": f"{_LOWER} addmv addr einsum gru_cell linalg_multi_dot lstm_cell mv rnn_relu_cell rnn_tanh_cell",
    "full": f"""{_FULL}
        cosine_similarity dist group_norm layer_norm logsumexp pdist renorm rms_norm softplus
        log_softmax softmax softmin
    """,
    "widest": "cross dot inner tensordot vdot",
}
_KINDS = {
    device: {name: kind for kind, names in table.items() for name in names.split()}
    for device, table in (("cpu", _CPU), ("cuda", _CUDA))
}
_LISTED = frozenset().union(*_KINDS.values())
_NO_CONTEXT = nullcontext()


def cast_arguments(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, AbstractContextManager[Any]]:
    """The arguments as autocast would cast them outside `vmap`, and the context to call `func` in."""
    if getattr(func, "__name__", "") not in _LISTED or not any(map(torch.is_autocast_enabled, _KINDS)):
        return args, kwargs, _NO_CONTEXT
    tensors, _ = split_tensors((args, kwargs))
    device = tensors[0].device.type if tensors else ""
    kind = _KINDS.get(device, {}).get(func.__name__)
    if kind is None or not torch.is_autocast_enabled(device):
        return args, kwargs, _NO_CONTEXT
    if kind != "unchanged":
        given = {t.dtype for t in tensors if _is_cast(t, device)}
        lower = kind == "lower" or (kind == "widest" and torch.float32 not in given)
        dtype = torch.get_autocast_dtype(device) if lower else torch.float32
        args, kwargs = map_tensors(lambda t: t.to(dtype) if _is_cast(t, device) else t, (args, kwargs))
    return args, kwargs, _NO_CONTEXT if kind == "lower" else torch.autocast(device, enabled=False)


def inner_product(axis: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    """`inner` or `tensordot` with one number as its result is a `dot`, which CPU autocast does not cast."""
    result = func(*args, **kwargs)
    if not (torch.is_autocast_enabled("cpu") and result.is_cpu and result.numel() == 1):
        return result
    with torch.autocast("cpu", enabled=False):
        return func(*args, **kwargs)


def _is_cast(tensor: Tensor, device: str) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64 and tensor.device.type == device
