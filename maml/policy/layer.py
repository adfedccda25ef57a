"""The `Chooser` that operators get. It finds a convolution's sites once, and then only launches kernels."""

import operator
from typing import Any

import torch
from torch import Tensor

from maml.kernels import vendor
from maml.kernels.kernel import clock
from maml.kernels.routes import VENDOR
from maml.kernels.settings import Settings, read_settings
from maml.kernels.shape import AttentionShape, ConvShape, Direction
from maml.ops.context import Pair, autocast_type
from maml.policy.attention import AttentionCall
from maml.policy.fusing import Fuser
from maml.policy.recomputation import expects_second_order
from maml.policy.router import MOST_SITES, Router
from maml.policy.site import ConvCall, Site
from maml.policy.tf32 import without_tf32
from maml.torch_private import as_one_step, recording_mode


class Layers:
    """A router's `Chooser`. With `exact`, float32 means float32, whatever cuDNN is allowed."""

    def __init__(self, router: Router, fuser: Fuser, exact: bool) -> None:
        self.router, self.fused, self.exact = router, fuser.fused, exact
        self.may_fuse, self.fuse, self.note = router.may_fuse, router.fuse, router.note
        self._layers: dict[tuple[ConvShape, Settings, bool], Layer] = {}

    def layer(self, shape: ConvShape, replayed: bool = False) -> "Layer":
        key = shape, read_settings(shape.device, shape.dtype, self.exact, replayed), replayed
        if (layer := self._layers.get(key)) is None:
            if len(self._layers) >= MOST_SITES:
                self._layers.clear()
            layer = self._layers[key] = Layer(self, *key)
        return layer

    def attention(self, shape: AttentionShape, operands: tuple[Tensor | None, ...]) -> Any:
        return self.router.choose_and_run(shape, "second", AttentionCall(shape, operands))

    def expects_second_order(self) -> bool:
        return expects_second_order()

    def launch_rnn(self, launch: Any) -> Any:
        return without_tf32(launch, operation="rnn") if self.exact else launch()

    def replay(self, shape: ConvShape, direction: Direction, *operands: Any) -> Tensor:
        """`Layer.run` as `maml.compile` records it: with the pair spread out, so that it sees each tensor."""
        return self.layer(shape, True).run(direction, *operands[:3], operands[3:] or None)  # type: ignore[call-arg, arg-type]

    def replay_gradients(self, shape: ConvShape, y: Tensor, x: Tensor, w: Tensor) -> tuple[Any, ...]:
        return self.layer(shape, True).gradients(y, x, w)[:2]


class Layer:
    """The three sites of one convolution, under the flags of its forward pass.

    The router lets a settled site launch some calls unwatched. It sees the others, and any that fails.
    """

    def __init__(self, chooser: Layers, shape: ConvShape, settings: Settings, replayed: bool) -> None:
        self.chooser, self.shape, self._settings, self._replayed = chooser, shape, settings, replayed
        self._launch: Any = without_tf32 if chooser.exact and shape.may_round else operator.call
        self._autocast = autocast_type(shape.device)
        self._sites: dict[Direction, Site] = {}

    def run(
        self, direction: Direction, a: Tensor, b: Tensor, bias: Tensor | None = None, pair: Pair = None
    ) -> Tensor:
        if self._autocast and torch.is_autocast_enabled(self._autocast):
            # The operands were cast on the way in, and a kernel must not cast them again.
            try:
                torch.set_autocast_enabled(self._autocast, False)
                return self.run(direction, a, b, bias, pair)
            finally:
                torch.set_autocast_enabled(self._autocast, True)
        if recording_mode() is not None:
            return as_one_step(self.chooser.replay, self.shape, direction, a, b, bias, *pair or ())
        site = self._sites.get(direction)
        if pair and not (site and site.settled and site.kernel.takes_pairs):
            return self.run(direction, a, b, bias).add_(self.run(direction, *pair))
        if site and site.launches < site.launch_limit and not pair:
            try:
                result = self._launch(site.kernel.run, self.shape, direction, a, b, bias)
            except (RuntimeError, MemoryError):
                pass  # The router meets the error again, and falls back or raises it.
            else:
                site.launches += 1
                return result  # type: ignore[no-any-return]
        call = ConvCall(self.shape, direction, a, b, bias, *pair or ())
        return self._launch(self.chooser.router.convolve, self._site(direction), call)  # type: ignore[no-any-return]

    def gradients(self, y: Tensor, x: Tensor, w: Tensor, bias: bool = False) -> tuple[Any, ...]:
        if y.is_cpu:
            results = None
        elif recording_mode() is not None:
            results = as_one_step(self.chooser.replay_gradients, self.shape, y, x, w)
        else:
            results = self._in_one_call(y, x, w, bias)
        if results is None:
            results = self.run("input_gradient", y, w), self.run("weight_gradient", x, y)
        return results if len(results) == 3 else (*results, vendor.bias_gradient(y) if bias else None)

    def _in_one_call(self, *operands: Any) -> tuple[Any, ...] | None:
        """All gradients from one call of the vendor library, to spare a GPU's host. None if it may not."""
        of_x, of_w = self._sites.get("input_gradient"), self._sites.get("weight_gradient")
        start = None
        if not (of_x and of_w and of_x.launches < of_x.launch_limit and of_w.launches < of_w.launch_limit):
            of_x, of_w = self._site("input_gradient"), self._site("weight_gradient")
            if not self.chooser.router.may_share_a_call(of_x, of_w):
                return None
            start = clock()
        if of_x.kernel is not VENDOR or of_w.kernel is not VENDOR:
            return None
        try:
            results: tuple[Any, ...] = self._launch(vendor.all_gradients, self.shape, *operands)
        except (RuntimeError, MemoryError):
            return None  # The separate calls meet the error again, and fall back or raise it.
        if start is None:
            of_x.launches += 1
            of_w.launches += 1
        else:
            self.chooser.router.count_shared_call(of_x, of_w, seconds=clock() - start)
        return results

    def _site(self, direction: Direction) -> Site:
        shape = self.shape
        settings = read_settings(shape.device, shape.dtype, self.chooser.exact, self._replayed)
        site = self.chooser.router.site(shape, direction, settings)
        # A call that is being compiled will recur, and a CUDA graph keeps the kernels that it finds.
        site.recurs |= self._replayed
        if settings == self._settings:  # A backward pass may run under other flags.
            self._sites[direction] = site
        return site
