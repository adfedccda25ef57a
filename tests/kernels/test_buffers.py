"""Memory is used again only when nothing can see it, and what is kept stays bounded."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import maml
from maml.kernels import buffers

pytest.importorskip("numba")
SIZE = (4, 32, 32, 32)
BYTES = 4 * 32**3 * 4


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.setattr(buffers, "_local", buffers._Local())
    buffers.set_lending(True)


def empty(size=SIZE, layout=torch.channels_last):
    return buffers.empty(size, torch.float32, layout)


@pytest.mark.parametrize("size", [SIZE, (1, 1, 512, 512), (512, 512, 1, 1), (1, 2, 3, 4)], ids=str)
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_a_tensor_is_like_a_fresh_one(size, layout):
    for _ in range(2):
        tensor = empty(size, layout)
        assert (tensor.stride(), tensor._base) == (torch.empty(size, memory_format=layout).stride(), None)


@pytest.mark.parametrize(
    "keep", [lambda t: t, lambda t: t[1], torch.Tensor.numpy, torch.Tensor.untyped_storage, torch.to_dlpack]
)
def test_memory_comes_back_only_when_its_last_holder_has_gone(keep):
    tensor = empty()
    address, holder = tensor.data_ptr(), keep(tensor)
    del tensor
    other = empty()
    assert other.data_ptr() != address
    del holder
    assert (empty().data_ptr(), buffers.held_bytes()) == (address, 2 * BYTES)


def test_a_tensor_that_moves_to_shared_memory_keeps_its_values():
    shared = empty().fill_(1).share_memory_()
    empty().fill_(2)
    assert shared.eq(1).all()


def test_a_stream_of_new_shapes_does_not_pile_up():
    for images in range(4, 40):
        empty((images, *SIZE[1:]))
        assert 0 < buffers.held_bytes() <= 2 * images * BYTES // 4


def test_no_more_than_the_limit_is_kept(monkeypatch):
    monkeypatch.setattr(buffers, "MOST_BYTES", 3 * BYTES)
    tensors = [empty() for _ in range(5)]
    assert (len({t.data_ptr() for t in tensors}), buffers.held_bytes()) == (5, 3 * BYTES)
    buffers.release_blocks()
    assert buffers.held_bytes() == 0


def test_each_thread_has_its_own():
    with ThreadPoolExecutor(1) as thread:
        theirs = thread.submit(buffers.scratch, 8, torch.float32).result()
        thread.submit(empty).result()
    assert buffers.scratch(8, torch.float32).data_ptr() != theirs.data_ptr()
    assert buffers.held_bytes() == 0


def test_only_the_librarys_own_calls_borrow():
    buffers.set_lending(False)
    model, x = torch.nn.Conv2d(1, 32, 1), torch.ones(4, 1, 32, 32)
    with maml.Policy("native"):
        assert model(x).untyped_storage().resizable()
        assert buffers.held_bytes() == 0
        maml.hvp(model, torch.nn.functional.mse_loss, (x, torch.zeros(SIZE)), dict(model.named_parameters()))
        assert buffers.held_bytes() >= BYTES
        assert model(x).untyped_storage().resizable()
