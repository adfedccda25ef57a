"""The processes that train one run together, and the few ways in which they talk.

Every method of ``Processes`` but ``share`` and ``own`` is a collective: all must call it, in the same order.
"""

import importlib
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import reduce
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from maml.errors import UserError
from maml.functional.profiling import phase
from maml.trees import map_tensors

T = TypeVar("T")

_POLL_SECONDS = 0.01


def process_count() -> int:
    """How many torchrun started. Some clusters set WORLD_SIZE for every job, so it counts only with RANK."""
    if "RANK" not in os.environ:
        return 1
    count = os.environ.get("WORLD_SIZE", "1")
    if not count.isdecimal() or int(count) < 1:
        raise UserError(f"The environment's WORLD_SIZE must be a number of processes, not {count!r}.")
    return int(count)


def is_first_process() -> bool:
    return process_count() == 1 or os.environ["RANK"] == "0"


def local_place() -> tuple[int, int]:
    """This process's rank among those of its machine, and their number."""
    if "LOCAL_RANK" not in os.environ:
        return 0, 1
    rank, count = os.environ["LOCAL_RANK"], os.environ.get("LOCAL_WORLD_SIZE", "1")
    if not (rank.isdecimal() and count.isdecimal()):
        raise UserError(f"LOCAL_RANK and LOCAL_WORLD_SIZE must be whole numbers, not {rank!r} and {count!r}.")
    return int(rank), max(int(count), int(rank) + 1)


@dataclass(frozen=True)
class Share:
    """One process's part of a batch.

    A process that is left without a part repeats the first one's, with weight 0. It would only wait
    otherwise, and this way its model takes the same calls as all others and it has the same things to send.
    """

    rows: slice
    #: The part's fraction of the batch.
    weight: float


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    count: int = 1
    timeout_seconds: float = 0.0
    #: The "host" group is Gloo's, which never waits for a GPU. The "device" group is for the job's tensors.
    groups: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def first(self) -> bool:
        return self.rank == 0

    def share(self, total: int, *, least: int = 1) -> Share:
        """Consecutive rows of ``total``. Parts differ by one at most, and none is cut below ``least``."""
        parts = max(1, min(self.count, total // least))
        busy = self.rank < parts
        index, (size, extra) = self.rank if busy else 0, divmod(total, parts)
        start, stop = (place * size + min(place, extra) for place in (index, index + 1))
        return Share(slice(start, stop), (stop - start) / total if busy and total else 0.0)

    def own(self, total: int) -> range:
        """This process's share of ``total`` separate pieces of work. It may be empty."""
        share = self.share(total)
        return range(total)[share.rows] if share.weight else range(0)

    def from_first(self, fn: Callable[[], T]) -> T:
        """Run ``fn`` on the first process alone. All get its picklable value, or its ``UserError``."""
        if self.count == 1:
            return fn()
        if not self.first:
            value, failure = self._broadcast(None)
            if failure is not None:
                raise UserError(failure)
            return value  # type: ignore[no-any-return]
        try:
            result = fn()
        except Exception as error:
            fault = f"Process 0 failed with {type(error).__name__}: {error}"
            self._broadcast((None, str(error) if isinstance(error, UserError) else fault))
            raise
        self._broadcast((result, None))
        return result

    def largest(self, value: int) -> int:
        if self.count == 1:
            return value
        tensor = torch.tensor([value], dtype=torch.int64, device="cpu")
        with self._talking():
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.groups["host"])
        return int(tensor)

    def gather(self, value: T) -> list[T]:
        """Every process's picklable value, by rank. Its tensors must be on the CPU."""
        if self.count == 1:
            return [value]
        values = [value] * self.count
        with self._talking():
            dist.all_gather_object(values, value, self.groups["host"])
        return values

    def add_up(self, weighted: Sequence[Tensor], weight: float, plain: Sequence[Tensor]) -> list[Tensor]:
        """The sums over the processes of ``weight`` times each of ``weighted``, then of each of ``plain``.

        All travel in one all-reduce, in the widest of their dtypes and at least in float32, and come back so.
        """
        tensors = [*weighted, *plain]
        reals = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors]
        dtype = reduce(torch.promote_types, {real.dtype for real in reals}, torch.float32)
        sizes = [real.numel() for real in reals]
        flat = torch.cat([real.reshape(-1) for real in reals]).to(dtype)
        scaled = flat[: sum(sizes[: len(weighted)])]
        if weight:
            scaled.mul_(weight)
        else:  # Zero times NaN would still be NaN.
            scaled.zero_()
        with phase("all-reduce"), self._talking():
            dist.all_reduce(flat, dist.ReduceOp.SUM, self.groups["device"])
        sums = (part.view(real.shape) for part, real in zip(flat.split(sizes), reals, strict=True))
        return [
            torch.complex(*total.unbind(-1)) if tensor.is_complex() else total
            for tensor, total in zip(tensors, sums, strict=True)
        ]

    def copy_first(self, network: nn.Module) -> None:
        """Give ``network`` the first process's state: it may have drawn from a source that we cannot seed."""
        if self.count == 1:
            return
        # A buffer need not be in the state dict.
        state = network.state_dict()
        held = state, dict(network.named_buffers())
        first, buffers = self.from_first(lambda: map_tensors(lambda tensor: tensor.detach().cpu(), held))
        if not self.first:
            state.update(first)  # In place, since a state dict carries its modules' versions as an attribute.
            network.load_state_dict(state)
            for name, buffer in network.named_buffers():
                if name not in state and not torch.equal(buffer.cpu(), buffers[name]):
                    buffer.detach().copy_(buffers[name])

    def _broadcast(self, value: Any) -> Any:
        box = [value]
        with self._talking():
            dist.broadcast_object_list(box, 0, self.groups["host"])
        return box[0]

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # Gloo has no narrower kind for a closed connection or a timeout.
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise UserError(
                f"Process {self.rank} of {self.count} lost contact with the others: one has died, or was "
                f"silent for {self.timeout_seconds:g} s (trainer.process_timeout). Its own output may say "
                f"why. The checkpoints written so far are intact.\nPyTorch says: {_first_line(error)}"
            ) from error


ALONE = Processes()


@contextmanager
def joined(device: torch.device, timeout_seconds: float) -> Iterator[Processes]:
    """The processes that torchrun started, or those of the caller's own default group, which stays as it is.

    No wait for another process lasts longer than ``timeout_seconds``.
    """
    ours = not (dist.is_available() and dist.is_initialized())
    count = process_count() if ours else dist.get_world_size()
    if count == 1:
        yield ALONE
        return
    if not dist.is_available():
        raise UserError("This build of PyTorch has no torch.distributed. Start one process only.")
    timeout = timedelta(seconds=timeout_seconds)
    with ExitStack() as leave:
        if device.type == "cuda":  # NCCL works on the current device.
            leave.enter_context(torch.cuda.device(device))
        try:
            if ours:
                # PyTorch wraps the hook to name the rank, and never unwraps it.
                leave.callback(setattr, sys, "excepthook", sys.excepthook)
                # An optimiser imports this module, which keeps the default group of that moment for good.
                # Gloo's threads would then outlive Python, and now and then abort the process as it exits.
                importlib.import_module("torch.distributed.nn")
                store, rank = _meet(count, timeout)
                dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timeout)
            host_group = dist.group.WORLD if ours else dist.new_group(backend="gloo", timeout=timeout)
            leave.callback(dist.destroy_process_group, host_group)
            device_group = leave.enter_context(_nccl(timeout)) if device.type == "cuda" else host_group
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"The {count} processes could not join within {timeout_seconds:g} s "
                "(trainer.process_timeout). Start them with torchrun, and check that all are running and "
                f"can reach one another.\nThe cause: {_first_line(error)}"
            ) from error
        groups = {"host": host_group, "device": device_group}
        leave.callback(groups.clear)  # A group's threads end only once nothing refers to it.
        yield Processes(dist.get_rank(), count, timeout_seconds, groups)


def _meet(count: int, timeout: timedelta) -> tuple[Any, int]:
    """A corner of torchrun's store that nobody has used, and this process's rank.

    The store outlives a group and a restart, and a new group would connect to the addresses that an old one
    left in it. So the first process makes up a name, and tells it to each other under a key of its choice.
    """
    store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
    name = uuid.uuid4().hex
    if rank:
        store.set(f"maml/asks/{rank}", name)
        name = store.get(f"maml/answers/{name}").decode()
        store.add(f"maml/told/{name}", 1)
    else:
        deadline = time.monotonic() + timeout.total_seconds()
        while store.add(f"maml/told/{name}", 0) < count - 1:
            if time.monotonic() > deadline:
                raise RuntimeError("not all of them arrived")
            for key in store.multi_get([f"maml/asks/{other}" for other in range(1, count)]):
                store.set(f"maml/answers/{key.decode()}", name)
            time.sleep(_POLL_SECONDS)
    return dist.PrefixStore(f"maml/{name}", store), rank


@contextmanager
def _nccl(timeout: timedelta) -> Iterator[Any]:
    if not dist.is_nccl_available():
        raise RuntimeError("this build of PyTorch has no NCCL, which several GPUs need")
    group: Any = dist.new_group(backend="nccl", timeout=timeout)
    try:
        yield group
    except BaseException:
        group.abort()  # An orderly shutdown would wait for the others, which may be dead or mid-step.
        raise
    finally:
        dist.destroy_process_group(group)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
