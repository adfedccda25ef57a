"""A program as a CUDA graph. Its steps on the host run before each replay, and upload what the GPU reads."""

import threading
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from maml import torch_private
from maml.compiling.launches import with_fewer_launches
from maml.compiling.program import Layout, Program, Run, Step, Value
from maml.compiling.waits import refusing_waits
from maml.cuda_graphs import capture, warm_up

# Like pointwise operators, these take a tensor on the GPU wherever they take one on the host.
_UPLOADING = {"_to_copy", "copy_", "fill_", "rsub", "index", "index_put", "index_put_", "_index_put_impl_"}
# Given a number on the host, these multiply by its reciprocal or take a root, which rounds differently.
_ROUNDING = {"div", "div_", "pow", "pow_"}


class Moved(Exception):
    """A tensor is no longer where a CUDA graph expects it. Nothing has run."""


def obstacle(program: Program) -> str | None:
    """Why the program can have no CUDA graph, as far as its steps show."""
    on_gpu = [step for step in program.steps if _gpus(step)]
    if len({device for step in on_gpu for device in _gpus(step)}) > 1:
        return "it uses several GPUs, which a CUDA graph cannot"
    for step in on_gpu:
        if len(step.devices) > 1 and not _can_upload(step):
            return f"it moves tensors between devices in {step.name}, which a CUDA graph cannot"
        if step.result is None and not step.writes:
            return f"it waits for the device to check a result in {step.name}, which a CUDA graph cannot"
    return None


def gpu_of(program: Program) -> torch.device | None:
    return next((gpu for step in program.steps for gpu in _gpus(step)), None)


def _gpus(step: Step) -> set[torch.device]:
    return {device for device in step.devices if device.type == "cuda"}


def _layouts(values: Sequence[Value]) -> list[Layout]:
    return [value.layout for value in values if value.layout]


def _can_upload(step: Step) -> bool:
    """Whether a step on the GPU does the same if what it reads from the host is uploaded first."""
    results, name = _layouts([*step.makes, *step.writes]), step.name.removeprefix("aten::")
    if not torch_private.is_operator(step.operator) or any(r.device.type != "cuda" for r in results):
        return False
    if name in _ROUNDING and torch.are_deterministic_algorithms_enabled():
        return False
    dtypes = {layout.dtype for layout in _layouts(step.reads)}
    if "index_put" in name and torch.bool in dtypes:  # With its value on the GPU, `x[mask] = 0` would wait.
        return False
    # Beside half precision, a number from the host stays in float32, and one on the GPU is narrowed.
    half = dtypes & {torch.float16, torch.bfloat16}
    pointwise = torch.Tag.pointwise in step.operator.tags  # type: ignore[attr-defined]
    return not half if pointwise or name == "rsub" else name in _UPLOADING


class CudaGraph:
    """A program whose steps on the GPU are captured, as the function that `build` makes of them.

    Inputs that are `settled`, such as parameters, are read at their own addresses. Others are copied in.
    """

    def __init__(
        self,
        program: Program,
        inputs: list[Tensor],
        settled: list[bool],
        build: Callable[[Program, list[Tensor]], Run],
    ) -> None:
        self._on_device, on_host = _split(program)
        places = {value: p for p, value in enumerate([*self._on_device.outputs, *on_host.outputs])}
        self._order = [places[value] for value in program.outputs]
        self._on_host = on_host.as_function() if on_host.steps or on_host.outputs else lambda *inputs: ()
        self._gpu, self._lock = gpu_of(program), threading.Lock()
        self._uploads = [layout.empty() for layout in _layouts(self._on_device.inputs[len(inputs) :])]
        cuda = [place for place, tensor in enumerate(inputs) if tensor.is_cuda]
        self._settled = [place for place in cuda if settled[place]]
        self._addresses = [inputs[place].data_ptr() for place in self._settled]
        self._copied = {place: _stand_in(inputs[place]) for place in cuda if not settled[place]}
        self._written = [place for place in program.written if place in self._copied]
        self._static = [self._copied.get(place, tensor.detach()) for place, tensor in enumerate(inputs)]
        self._static += self._uploads
        # One launch copies all the inputs of a dtype, if they are dense.
        self._groups: dict[tuple[torch.dtype, bool], tuple[list[int], list[Tensor]]] = {}
        for place, static in self._copied.items():
            members, targets = self._groups.setdefault((static.dtype, 0 in static.stride()), ([], []))
            members.append(place)
            targets.append(_without_repeats(static))
        with torch.cuda.device(self._gpu):
            self._run = partial(build(self._on_device, self._static), *self._static)

    def capture(self, inputs: list[Tensor], *, may_wait: bool) -> None:
        """This runs the program, with its writes and random draws. If it `may_wait`, that is looked for."""
        self._on_host(*inputs, *self._uploads)
        with torch.cuda.device(self._gpu):
            watched = with_fewer_launches(self._on_device) if may_wait else None
            stream = warm_up(partial(refusing_waits(watched), *self._static) if watched else self._run)
            outputs, self._replay = capture(self._run, stream)
        self._outputs = dict(enumerate(outputs))
        for output in self._outputs.values():
            output.zero_()  # Otherwise a replay that does nothing would pass its comparison.

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if list(map(Tensor.data_ptr, map(inputs.__getitem__, self._settled))) != self._addresses:
            raise Moved
        with self._lock:
            from_host = self._on_host(*inputs, *self._uploads)
            for (_, expanded), (places, targets) in self._groups.items():
                sources = map(inputs.__getitem__, places)
                torch_private.copy_into(
                    targets, list(map(_without_repeats, sources) if expanded else sources)
                )
            self._replay()
            for place in self._written:
                inputs[place].copy_(self._copied[place])
            # The outputs are copied, as the next replay overwrites the graph's buffers.
            outputs = [*torch_private.copies(self._outputs).values(), *from_host]
        return list(map(outputs.__getitem__, self._order))


def _split(program: Program) -> tuple[Program, Program]:
    """The steps on the GPU, and those on the host. Both take the inputs, then a buffer for each upload."""
    inputs = set(program.inputs)
    on_device: list[Step] = []
    on_host: list[Step] = []
    buffers: list[Value] = []
    current: dict[Value, Value] = {}

    def uploaded(value: Value) -> Value:
        if value.layout is None or value.layout.device.type == "cuda":
            return value
        if value not in current:
            layout = value.layout._replace(offset=0, device=_gpus(step).pop(), lazy=False)
            current[value] = buffer = Value(-1 - len(buffers), layout)
            buffers.append(buffer)
            on_host.append(Step(_upload, (buffer, value), {}, None, (buffer,)))
        return current[value]

    for step in program.steps:
        if not _gpus(step):
            on_host.append(step)
            if step.writes:
                current.clear()
            continue
        on_device.append(step.reading({value: uploaded(value) for value in step.reads}))
        # A result that is a view of an input must be one of the caller's tensor, and not of the graph's copy.
        if step.makes and all(value.root in inputs for value in step.makes):
            on_host.append(step)
    computed = {value for step in on_device for value in step.makes if value.root not in inputs}
    given = [*program.inputs, *buffers]
    return (
        Program(given, on_device, [value for value in program.outputs if value in computed]).cleaned(),
        Program(given, on_host, [value for value in program.outputs if value not in computed]).cleaned(),
    )


def _upload(buffer: Tensor, tensor: Tensor) -> None:
    """Copy through new pinned memory, so the host need not wait, and may write to `tensor` at once."""
    tensor = _without_repeats(tensor)
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    _without_repeats(buffer).copy_(pinned, non_blocking=True)


def _stand_in(tensor: Tensor) -> Tensor:
    copy = tensor.new_empty_strided(tensor.shape, tensor.stride())
    _without_repeats(copy).copy_(_without_repeats(tensor))
    return copy


def _without_repeats(tensor: Tensor) -> Tensor:
    """A view of `tensor` without its expanded axes, as nothing can be copied into those."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
