"""Memory is used again only when nothing can see it, and what is kept stays bounded."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from maml.kernels.vectorised import buffers

pytest.importorskip("numpy")
SIZE = (4, 32, 32, 32)
BYTES = 4 * 32**3 * 4


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.setattr(buffers, "_local", buffers._Local())


def empty(size=SIZE, layout=torch.channels_last):
    return buffers.empty(size, torch.float32, layout)


@pytest.mark.parametrize("size", [SIZE, (1, 1, 512, 512), (512, 512, 1, 1), (1, 2, 3, 4)], ids=str)
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_a_tensor_is_like_a_fresh_one(size, layout):
    for _ in range(2):
        tensor = empty(size, layout)
        assert (tensor.stride(), tensor._base) == (torch.empty(size, memory_format=layout).stride(), None)


@pytest.mark.parametrize("keep", [lambda t: t, lambda t: t[1], torch.Tensor.untyped_storage, torch.to_dlpack])
def test_memory_comes_back_only_when_its_last_holder_has_gone(keep):
    tensor = empty()
    address, holder = tensor.data_ptr(), keep(tensor)
    del tensor
    other = empty()
    assert other.data_ptr() != address
    del holder
    assert (empty().data_ptr(), buffers.held_bytes()) == (address, 2 * BYTES)


@pytest.mark.parametrize(
    "use",
    [
        torch.Tensor.share_memory_,
        torch.Tensor.numpy,
        lambda t: t.untyped_storage().resize_(0),
        lambda t: t.resize_(2**20),
    ],
)
def test_what_a_user_did_to_a_storage_does_not_reach_the_next_tensor(use):
    use(empty())
    storage = empty().untyped_storage()
    assert (storage.nbytes(), storage.is_shared(), storage.resizable()) == (BYTES, False, True)


def test_nothing_is_used_again_or_piles_up_if_holders_cannot_be_counted(monkeypatch):
    monkeypatch.setattr(buffers, "holders_of", lambda box: None)
    assert len({tensor.data_ptr() for tensor in [empty() for _ in range(4)]}) == 4
    assert buffers.held_bytes() <= BYTES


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
