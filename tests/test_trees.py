from collections import defaultdict, deque, namedtuple

import pytest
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


@pytest.mark.parametrize(
    "make", [namedtuple("Pair", "a b"), lambda a, b: deque([a, b]), lambda a, b: defaultdict(list, a=a, b=b)]
)
def test_the_containers_that_pytorch_knows_are_opened(make):
    tree, doubled = (make(torch.tensor(n), [torch.tensor(2 * n)]) for n in (1, 2))
    tensors, rebuild = split_tensors(tree)
    for made in (rebuild([2 * t for t in tensors]), map_tensors(torch.add, tree, tree)):
        assert (type(made), made) == (type(tree), doubled)
    assert len({signature(tree), signature(doubled)}) == 1


def test_trees_are_paired_by_key_and_must_match():
    one, two = torch.tensor(1), torch.tensor(2)
    assert map_tensors(torch.sub, {"a": one, "b": two}, {"b": one, "a": two}) == {"a": -1, "b": 1}
    for ours, theirs in (({"a": one}, {"b": one}), ([one], [one, two]), ([one], (one,))):
        with pytest.raises(ValueError, match=r"differ|longer"):
            map_tensors(torch.sub, ours, theirs)
