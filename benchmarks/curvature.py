"""ResNet-18's Hessian beside curvlinops and PyHessian: agreement, time per product, top five eigenvalues.

The network is in eval mode, which PyHessian insists on. Each contender has its own copy.
"""

import warnings
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

import maml
from benchmarks.gradient_workloads import RESNET
from benchmarks.measure import EXACT, ROUGH, Measurement, interleaved, warm
from benchmarks.tables import markdown_table, milliseconds
from benchmarks.workload import OURS, Setting, Step, noise, seeded

NAME = "curvature"
_TOP = 5
_LOSS = nn.CrossEntropyLoss()

Batch = tuple[Tensor, Tensor]
# The eigenvalues, and the number of products that they took.
Search = Callable[[nn.Module, Batch], tuple[Any, int]]


def run(device: torch.device, rounds: int) -> None:
    import curvlinops  # noqa: F401
    import pyhessian  # noqa: F401

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using backward.. with create_graph")  # PyHessian's way.
        print(f"\n{NAME}\n\n{_agreement(Setting(device, torch.float64, small=True))}", flush=True)
        print(f"\n{_products(Setting(device), rounds)}", flush=True)
        print(f"\n{_eigenvalues(Setting(device))}", flush=True)


def _problem(setting: Setting) -> tuple[nn.Module, Batch, dict[str, Tensor]]:
    model, batch = seeded(RESNET.build, setting).eval(), RESNET.batch(setting)
    return model, batch, {name: noise(setting, *p.shape) for name, p in model.named_parameters()}


def _curvlinops(model: nn.Module, batches: list[Batch], kind: str = "HessianLinearOperator") -> Any:
    import curvlinops

    return getattr(curvlinops, kind)(model, _LOSS, list(model.parameters()), batches)


def _pyhessian(model: nn.Module, batch: Batch) -> Any:
    import pyhessian

    return pyhessian.hessian(model, _LOSS, data=batch, cuda=batch[0].is_cuda)


def _flat(tensors: Any) -> Tensor:
    return parameters_to_vector(t.detach().contiguous() for t in tensors).double()


def _error(tensors: Any, reference: Any) -> float:
    return float((_flat(tensors) - _flat(reference)).norm() / _flat(reference).norm())


def _agreement(setting: Setting) -> str:
    model, (x, y), vector = _problem(setting)
    batches, rows = [(x[:5], y[:5]), (x[5:], y[5:])], []
    for ours, theirs in ((maml.Hessian, "HessianLinearOperator"), (maml.GaussNewton, "GGNLinearOperator")):
        product = ours(model, _LOSS, batches) @ vector
        error = _error(product.values(), _curvlinops(model, batches, theirs) @ list(vector.values()))
        if not error < EXACT:
            raise RuntimeError(f"maml.{ours.__name__} differs from curvlinops by {error:.0e}.")
        rows.append([ours.__name__, f"{error:.0e}"])
    return markdown_table(["matrix", "float64 difference from curvlinops"], rows)


def _products(setting: Setting, rounds: int) -> str:
    from pyhessian.utils import hessian_vector_product

    def ours(budget: float | None) -> Step:
        model, batch, vector = _problem(setting)
        hessian = maml.Hessian(model, _LOSS, batch, memory_budget=budget)
        return lambda: list((hessian @ vector).values())

    steps = {OURS: ours(None), f"{OURS}, no graph kept": ours(0)}
    model, batch, vector = _problem(setting)
    kept = _pyhessian(model, batch)
    steps["PyHessian"] = partial(hessian_vector_product, kept.gradsH, kept.params, list(vector.values()))
    model, batch, vector = _problem(setting)
    steps["curvlinops"] = partial(_curvlinops(model, [batch]).__matmul__, list(vector.values()))
    reference, errors = steps["curvlinops"](), {}
    for name, step in steps.items():
        step(), step()
        warm(step, setting.device)
        errors[name] = _error(step(), reference)
        if not errors[name] < ROUGH:
            raise RuntimeError(
                f"The product of {name} differs from that of curvlinops by {errors[name]:.0e}."
            )
    results = {
        name: Measurement(0.0, errors[name], seconds)
        for name, seconds in interleaved(steps, setting.device, rounds).items()
    }
    peer = min(results[name].median for name in ("PyHessian", "curvlinops"))
    rows = [
        [name, milliseconds(result), f"{peer / result.median:.2f}x", f"{result.rough_error:.0e}"]
        for name, result in results.items()
    ]
    columns = ["one product", "ms", "speed against the faster peer", "float32 difference from curvlinops"]
    return markdown_table(columns, rows)


def _lanczos(policy: maml.Policy, model: nn.Module, batch: Batch) -> tuple[Any, int]:
    with policy:
        pairs = maml.Hessian(model, _LOSS, batch).top_eigenpairs(_TOP, tolerance=1e-3)
    return pairs.values, pairs.products


def _power_iteration(tolerance: float, model: nn.Module, batch: Batch) -> tuple[Any, int]:
    hessian, calls = _pyhessian(model, batch), []
    hessian.params[-1].register_hook(lambda _: calls.append(None))
    return hessian.eigenvalues(top_n=_TOP, tol=tolerance)[0], len(calls)


def _arpack(model: nn.Module, batch: Batch) -> tuple[Any, int]:
    from scipy.sparse.linalg import eigsh

    operator, calls = _curvlinops(model, [batch]).to_scipy(), []
    model.register_forward_hook(lambda *_: calls.append(None))
    start = torch.randn(operator.shape[0]).numpy()
    return eigsh(operator, _TOP, v0=start, tol=1e-3, return_eigenvectors=False), len(calls)


def _reference(setting: Setting) -> tuple[Tensor, float]:
    """Rayleigh quotients of well converged vectors, and their worst residual, by the products of a peer."""
    model, batch, _ = _problem(setting)
    vectors = maml.Hessian(model, _LOSS, batch).top_eigenpairs(_TOP, tolerance=1e-5, seed=1).vectors
    operator, values, residuals = _curvlinops(model, [batch]), [], []
    for vector in vectors:
        v, product = _flat(vector.values()), _flat(operator @ list(vector.values()))
        values.append(float(v @ product / (v @ v)))
        residuals.append(float((product - values[-1] * v).norm() / abs(values[-1])))
    return torch.tensor(values, dtype=torch.float64), max(residuals)


def _eigenvalues(setting: Setting) -> str:
    """One run each, from the model and the batch to the values."""
    reference, residual = _reference(setting)
    policy = maml.Policy()
    searches: dict[str, Search] = {
        f"{OURS}, with a new policy": partial(_lanczos, policy),
        "PyHessian, tol=1e-3 (its default)": partial(_power_iteration, 1e-3),
        f"{OURS}, again": partial(_lanczos, policy),
        "PyHessian, tol=1e-4": partial(_power_iteration, 1e-4),
        "curvlinops with SciPy's eigsh": _arpack,
    }
    rows = []
    for name, search in searches.items():
        model, batch, _ = _problem(setting)
        start = perf_counter()
        values, products = search(model, batch)
        seconds = perf_counter() - start
        found = torch.tensor(sorted(map(float, values), key=abs, reverse=True), dtype=torch.float64)
        rows.append([name, f"{seconds:.1f}", str(products), f"{(found / reference - 1).abs().max():.0e}"])
    listed = ", ".join(f"{value:.4f}" for value in reference)
    table = markdown_table(["top five eigenvalues", "seconds", "products", "worst relative error"], rows)
    return f"{table}\n\nReference: {listed}, with relative residuals of at most {residual:.0e}."
