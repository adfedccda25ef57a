import torch

from maml.trees import map_tensors, signature, split_tensors


def test_tensors_are_replaced_and_the_rest_is_kept():
    tree = {"a": (torch.tensor(1), None), "b": ["text", torch.tensor(2)]}
    tensors, rebuild = split_tensors(tree)
    assert (
        rebuild([-t for t in tensors]) == map_tensors(torch.neg, tree) == {"a": (-1, None), "b": ["text", -2]}
    )


def test_a_signature_ignores_only_the_tensors_values():
    x = torch.ones(2)
    assert signature((x, 1)) == signature((-x, 1))
    different = [(x, 1), (x, 2), (x, 1.0), (x, True), [x, 1], (x[:1], 1), (x.long(), 1), (x.to("meta"), 1)]
    assert len(set(map(signature, different))) == len(different)
