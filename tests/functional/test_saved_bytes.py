import torch

from maml.functional.profiling import saved_bytes


def test_each_new_storage_counts_once():
    x = torch.ones(100, requires_grad=True)
    with saved_bytes([x]) as saved:
        y = x[:50].sin().exp()
        loss = (y * y[:1]).sum() + x.tanh().sum()
    assert (saved.total, saved.largest) == (y.nbytes + x.nbytes, x.nbytes)
    assert torch.autograd.grad(loss, x)[0].all()
