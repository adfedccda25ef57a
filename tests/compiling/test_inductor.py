"""The code that Inductor makes for a CUDA graph, built here for a CPU."""

import pytest
import torch

from maml import torch_private
from maml.compiling import inductor
from maml.compiling.program import Program
from maml.compiling.recorder import Recorder


def halves(x, scale):
    """Its results share a block, and one starts within it."""
    first, second = torch.stack([x * scale, x.cos()]).mT
    return first, None, second


def function(unread, x, total):
    first, _, second = torch_private.as_one_step(halves, x.sin() + 1, 3.0)
    total.add_(torch_private.as_one_step(torch.exp, first * second).sum())
    return [first.tanh() - second, x * 1]


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_calls_the_librarys_steps_and_returns_tensors_of_its_own(fused, monkeypatch):
    if not fused:
        monkeypatch.setattr(torch_private, "run_inductor", lambda g, *_: lambda x, t: [g(x, t)[0], x])
    elif not torch_private.has_cpp_compiler():
        pytest.skip("needs a C++ compiler")

    def arguments(seed):
        generator = torch.Generator().manual_seed(seed)
        return [torch.randn(size, dtype=torch.float64, generator=generator) for size in ((1,), (3, 5), ())]

    inputs = arguments(0)
    with Recorder(lambda tensor: None) as recorder:
        given, outputs = list(map(recorder.value_of, inputs)), function(*inputs)
    run = inductor.for_a_capture(
        Program(given, recorder.steps, list(map(recorder.value_of, outputs))), inputs
    )
    del recorder
    ours, theirs = arguments(1), arguments(1)
    results = run(*ours)
    torch.testing.assert_close((results, ours), (function(*theirs), theirs), rtol=1e-12, atol=1e-12)
    assert results[1].data_ptr() != ours[1].data_ptr()
