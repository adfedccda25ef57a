"""The networks' buffers before an update: to check it, to average it over processes, and to take it back."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from maml.state.module_state import is_dense, write_back
from maml.torch_private import copies


# Plain data, so that a compiled step can return it, which it could not do with a `ModuleState`.
@dataclass(init=False, eq=False, repr=False)
class SavedBuffers:
    _networks: tuple[nn.Module, ...]
    _modules: list[nn.Module]
    #: By module and name: the buffer, and a copy of it.
    _saved: dict[tuple[nn.Module, str], tuple[Tensor, Tensor]]

    def __init__(self, *networks: nn.Module) -> None:
        self._networks = networks
        self._modules = list(dict.fromkeys(module for network in networks for module in network.modules()))
        held = dict(self._current())
        values = copies({place: buffer.detach() for place, buffer in held.items()})
        self._saved = {place: (buffer, values[place]) for place, buffer in held.items()}

    def restore(self) -> None:
        for (module, name), _ in list(self._current()):
            if (module, name) not in self._saved:
                setattr(module, name, None)
        for (module, name), (buffer, value) in self._saved.items():
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            write_back(buffer, value)

    def restore_if(self, failed: Tensor) -> bool:
        """Have the device restore them if ``failed`` is true. Returns False if only ``restore`` can do it."""
        current = dict(self._current())
        if current.keys() != self._saved.keys() or not all(
            current[place] is buffer and _takes(buffer, value, failed.device)
            for place, (buffer, value) in self._saved.items()
        ):
            return False
        for buffer, value in self._saved.values():
            buffer.detach().copy_(torch.where(failed, value, buffer.detach()))
        return True

    def spoilt(self) -> Tensor | None:
        """Whether a buffer's finite entry has become NaN or infinite. A mask may start with infinities."""
        pairs = [(now, self._before(place, now)) for place, now in self._current() if now.is_floating_point()]
        if not pairs:
            return None
        after, before = (
            torch.cat([t.detach().reshape(-1) for t in side]) for side in zip(*pairs, strict=True)
        )
        return (before.isfinite() & ~after.isfinite()).any()

    def stored(self) -> list[tuple[Tensor, Tensor]]:
        """Each buffer in the `state_dict`, with its saved value. Processes do not average the others."""
        kept = {
            id(value) for network in self._networks for value in network.state_dict(keep_vars=True).values()
        }
        unique = {id(now): (place, now) for place, now in self._current() if id(now) in kept}
        return [(now.detach(), self._before(place, now)) for place, now in unique.values()]

    def _before(self, place: tuple[nn.Module, str], now: Tensor) -> Tensor:
        _, value = self._saved.get(place, (None, None))
        return value if value is not None and value.shape == now.shape else torch.zeros_like(now)

    def _current(self) -> Iterator[tuple[tuple[nn.Module, str], Tensor]]:
        for module in self._modules:
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                if is_dense(buffer):
                    yield (module, name), buffer


def _takes(buffer: Tensor, value: Tensor, device: torch.device) -> bool:
    """Whether ``value`` can be copied into ``buffer``, on ``device``."""
    repeats = any(size > 1 and not stride for size, stride in zip(buffer.shape, buffer.stride(), strict=True))
    return buffer.shape == value.shape and buffer.device == device and not (repeats or buffer.is_quantized)
