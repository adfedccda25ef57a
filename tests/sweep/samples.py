"""PyTorch's own samples for its operators and modules, judged one by one.

Importing them seeds the generators and freezes the backends' flags, so this runs as a process of its own:

    python -m tests.sweep.samples --most 5 logaddexp nn.GRU

It prints a line of JSON for each check: operator, sample, mode, verdict and detail.
"""

import argparse
import gc
import json
import operator
import random
import re
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.testing._internal import common_methods_invocations, common_modules

from maml.ops.substitution import detached
from maml.trees import tree_flatten, tree_map, tree_unflatten
from tests.sweep.judging import Curve, Sample, Unfit, judge

# The judge seeds each call itself, and must see which of them draw numbers.
_SEEDED = common_methods_invocations.wrapper_set_seed
common_methods_invocations.wrapper_set_seed = operator.call


def _sample(name, call, tree, number, repeated):
    leaves, structure = tree_flatten(tree)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        return call(*tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], structure))

    return Sample(name, function, [leaves[i] for i in places], number, repeated=repeated)


def _broadcast(sample):
    """The sample with a batch axis on one operand, if the operator takes that. Few of PyTorch's have one."""
    floats = [i for i, t in enumerate(sample.tensors) if t.requires_grad and t.layout == torch.strided]
    # Low-level kernels do not check shapes, and would read past an operand's end.
    low_level = re.match(r"_[a-z]|native_|torch\.ops|grid_sampler|.*_backward", sample.name)
    if len(floats) < 2 or low_level:
        return
    tensors, chosen = list(sample.tensors), floats[sample.number % len(floats)]
    tensors[chosen] = torch.stack((tensors[chosen], tensors[chosen] * 1.1)).detach().requires_grad_()
    with suppress(Unfit):
        Curve(wider := replace(sample, tensors=tensors, repeated=False))
        yield wider


def _size(tree):
    return sum(leaf.numel() for leaf in tree_flatten(tree)[0] if isinstance(leaf, Tensor))


def _spread(items, most, size):
    """At most so many, numbered. If they are few they are repeated, with other operands held still."""
    items = sorted((item for item in items if size(item)), key=size)
    # A large sample costs much and shows no more than a small one.
    items = [item for item in items if size(item) <= 5000] or items[:1]
    chosen = random.Random(0).sample(items, min(most, len(items)))
    rounds = min(3, most // max(1, len(chosen)))
    return [(number, number >= len(chosen), item) for number, item in enumerate(chosen * rounds)]


def _tree(given):
    return given.input, given.args, given.kwargs


def _given_size(given):
    return _size(given.input) and _size(_tree(given))


def _operator_samples(info, variant, dtype, share, name, most):
    # Where an operator needs a symmetric matrix, say, this makes one.
    wrapper = operator.call if info.gradcheck_wrapper is _SEEDED else info.gradcheck_wrapper

    def call(finish, first, args, kwargs):
        return finish(wrapper(variant, first, *args, **kwargs))

    given = info.sample_inputs("cpu", dtype, requires_grad=True)
    given = [each for each in given if variant is info.op or not each.broadcasts_input]
    for number, repeated, each in _spread(given, max(1, most // share), _given_size):
        sample = _sample(name, partial(call, each.output_process_fn_grad), _tree(each), number, repeated)
        yield sample
        if share == 1:
            yield from _broadcast(sample)


def _constant_samples(info, name, most):
    """An operator without a derivative can still give a batched task the wrong value."""

    def call(first, args, kwargs):
        first, args, kwargs = tree_map(detached, (first, args, kwargs))
        results = tree_flatten(info.op(first, *args, **kwargs))[0]
        return [t.double() for t in results if isinstance(t, Tensor)]

    given = info.sample_inputs("cpu", torch.float64, requires_grad=True)
    for number, repeated, each in _spread(given, max(1, most // 2), _given_size):
        yield replace(_sample(name, call, _tree(each), number, repeated), differentiable=False)


def _module_samples(info, training, name, most):
    def call(module, weights, buffers, args, kwargs):
        return torch.func.functional_call(module, (weights, buffers), tuple(args), kwargs)

    given = info.module_inputs_func(
        info, device="cpu", dtype=torch.float64, requires_grad=True, training=training
    )
    for number, repeated, each in _spread(
        given, most, lambda each: each.forward_input and _size(each.forward_input.args)
    ):
        module = info.module_cls(*each.constructor_input.args, **each.constructor_input.kwargs)
        module.double().train(training)
        state = (dict(module.named_parameters()), dict(module.named_buffers()))
        tree = (*state, each.forward_input.args, each.forward_input.kwargs)
        yield _sample(name, partial(call, module), tree, number, repeated)


def sources():
    """By name, what makes the samples."""
    for info in common_methods_invocations.op_db:
        name, dtypes = info.full_name, info.supported_dtypes("cpu")
        if info.supports_autograd and torch.float64 in dtypes:
            yield name, partial(_operator_samples, info, info.op, torch.float64, 1)
            if info.inplace_variant and info.supports_inplace_autograd:
                yield f"{name}_", partial(_operator_samples, info, info.inplace_variant, torch.float64, 4)
        elif torch.float64 in dtypes:
            yield name, partial(_constant_samples, info)
        if info.supports_autograd and torch.complex128 in dtypes:
            yield f"complex.{name}", partial(_operator_samples, info, info.op, torch.complex128, 6)
    for info in common_modules.module_db:
        if not info.is_lazy:
            yield info.name, partial(_module_samples, info, True)
            if info.train_and_eval_differ:
                yield f"eval.{info.name}", partial(_module_samples, info, False)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", help="by default, all")
    parser.add_argument("--most", type=int, default=1000, help="samples of each operator")
    parser.add_argument("--part", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "COUNT"))
    parser.add_argument("--route", default="auto")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    gc.freeze()  # Or every full collection would walk PyTorch and its tables of samples.
    gc.set_threshold(20_000)
    chosen = [(name, make) for name, make in sources() if name in options.names or not options.names]
    for name, make in chosen[options.part[0] :: options.part[1]]:
        torch.default_generator.manual_seed(0)
        for sample in list(make(name, options.most)):
            for check in judge(sample, options.route):
                print(json.dumps([name, sample.number, *check]), flush=True)


if __name__ == "__main__":
    main()
