"""Peers in JAX: how one is compiled, and the Conv-4's meta-gradient with two forms of its convolution."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.workload import Step, Unavailable

# Takes channels-last images, filters of height x width x channels in x channels out, and a stride.
Convolution = Callable[[Any, Any, int], Any]


def load_jax() -> Any:
    # JAX would otherwise take three quarters of the card from the other contenders.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)  # No work in the background, like the others.
    jax.config.update("jax_enable_x64", True)  # Arrays keep the dtype that they are made with.
    return jax


def gradient_by_jax(loss: Callable[..., Any], model: nn.Module, *data: Tensor) -> Step:
    """The compiled gradient of `loss(weights, *data)`, on the data's device and without TF32."""
    jax, device = load_jax(), data[0].device
    try:
        place = jax.devices(device.type)[device.index or 0]
    except RuntimeError as error:
        raise Unavailable(f"this JAX has no {device.type} back end") from error
    weights, arrays = (
        [jax.device_put(t.numpy(force=True), place) for t in ts] for ts in (model.parameters(), data)
    )
    with jax.default_matmul_precision("highest"):
        lowered = jax.jit(jax.grad(loss)).lower(weights, *arrays)
    gradient = lowered.compile({"xla_cpu_multi_thread_eigen": torch.get_num_threads() > 1})
    return lambda: jax.block_until_ready(gradient(weights, *arrays))  # type: ignore[no-any-return]


def lax_conv(x: Any, filters: Any, stride: int) -> Any:
    return load_jax().lax.conv_general_dilated(
        x, filters, (stride, stride), ((1, 1), (1, 1)), dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def patches_times_matrix(x: Any, filters: Any, stride: int) -> Any:
    """Under `vmap` this is a batched matrix product, where `lax_conv` becomes a grouped convolution."""
    jnp, (_, height, width, _) = load_jax().numpy, x.shape
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    taps = [padded[:, i : i + height : stride, j : j + width : stride] for i in range(3) for j in range(3)]
    return jnp.concatenate(taps, -1) @ filters.reshape(-1, filters.shape[-1])


def conv4_meta_loss(convolve: Convolution, pool: bool, steps: int, lr: float) -> Callable[..., Any]:
    """The tasks' mean query loss, from PyTorch's list of parameters and channels-last images."""
    jax = load_jax()

    def loss(weights: list[Any], x: Any, labels: Any) -> Any:
        for first in range(0, len(weights) - 2, 4):
            filters, bias, scale, shift = weights[first : first + 4]
            x = convolve(x, filters, 1 if pool else 2) + bias
            x = jax.nn.relu((x - x.mean((0, 1, 2))) * jax.lax.rsqrt(x.var((0, 1, 2)) + 1e-5) * scale + shift)
            if pool:
                x = jax.lax.reduce_window(x, -jax.numpy.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        logits = x.transpose(0, 3, 1, 2).reshape(len(x), -1) @ weights[-2].T + weights[-1]
        chosen = jax.nn.one_hot(labels, logits.shape[1], dtype=logits.dtype)
        return -(jax.nn.log_softmax(logits) * chosen).sum(1).mean()

    def query_loss(weights: list[Any], xs: Any, ys: Any, xq: Any, yq: Any) -> Any:
        for _ in range(steps):
            weights = [w - lr * g for w, g in zip(weights, jax.grad(loss)(weights, xs, ys), strict=True)]
        return loss(weights, xq, yq)

    def meta_loss(weights: list[Any], *data: Any) -> Any:
        weights = [w.transpose(2, 3, 1, 0) if w.ndim == 4 else w for w in weights]
        return jax.vmap(partial(query_loss, weights))(*data).mean()

    return meta_loss
