"""A compiled function beside its plain twin, the function itself."""

import warnings

import torch

import maml
from maml.trees import map_tensors


def remarks(policy, start):
    return {
        n.remark: n.calls
        for n in policy.report().notes
        if n.subject.startswith("compile") and n.remark.startswith(start)
    }


def replays(policy, backend=""):
    return sum(remarks(policy, f"replayed {backend}").values())


def recordings(policy):
    return sum(remarks(policy, "recorded").values())


def state_of(module):
    grads = {f"{name}.grad": p.grad for name, p in module.named_parameters()}
    return dict(module.named_parameters()) | dict(module.named_buffers()) | grads


def history(scenario, wrap, calls):
    """`scenario(wrap)` gives a module, and a function that makes call number `index` of the wrapped step."""
    with torch.random.fork_rng(devices=[]), maml.Policy(deterministic=True) as policy:
        torch.manual_seed(0)
        module, call = scenario(wrap)
        seen = []
        for index in range(calls):
            result = call(index)
            result = vars(result) if hasattr(result, "__dataclass_fields__") else result
            # The result is not copied, so that a later call would be caught writing over it.
            state = map_tensors(lambda t: t.detach().clone(), state_of(module))
            seen.append((map_tensors(torch.Tensor.detach, result), state, torch.get_rng_state()))
    return seen, policy


def assert_like_eager(scenario, *, calls=6, backend="graph", warns=None, tolerance=1e-12):
    """Results, weights, buffers, gradients and the random stream, after every call. Returns the policy."""
    expected, _ = history(scenario, lambda function: function, calls)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", maml.PolicyWarning)
        found, policy = history(scenario, lambda function: maml.compile(function, backend=backend), calls)
    texts = [str(warning.message) for warning in caught if warning.category is maml.PolicyWarning]
    assert [warns in text for text in texts] == [True] if warns else not texts, texts
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return policy
