"""The five forum reports that this library began with, in plain PyTorch as their users wrote them.

A case sets up its model and data, and returns the user's computation, to be called once under any policy.
Its random numbers are the same for every dtype and device, so float64 on a CPU can serve as the reference.
Activations are smooth, because one ReLU that flips would part two right answers.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Results = dict[str, Tensor]
Computation = Callable[[], Results]


@dataclass(frozen=True)
class Case:
    name: str
    prepare: Callable[[int, torch.dtype, torch.device], Computation]
    #: The side of the image, or the length of the sequence. Reports 1 and 2 state theirs.
    full_size: int
    #: The size that a CPU gets through quickly.
    quick_size: int

    def set_up(self, size: int, dtype: torch.dtype, device: torch.device) -> Computation:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return self.prepare(size, dtype, device)


def maml_by_hand(size: int, dtype: torch.dtype, device: torch.device) -> Computation:
    conv = nn.Conv2d(3, 1, 3, padding=1).to(device, dtype)
    support, query = torch.rand(2, 1, 3, size, size).to(device, dtype)
    support_mask, query_mask = (torch.rand(2, 1, 1, size, size) < 0.2).to(device, dtype)

    def run() -> Results:
        weights = list(conv.parameters())
        with warnings.catch_warnings():
            # `zero_grad` below breaks the reference cycle that PyTorch warns of.
            warnings.filterwarnings("ignore", r"Using backward\(\) with create_graph")
            F.binary_cross_entropy_with_logits(conv(support), support_mask).backward(create_graph=True)
        inner = [_grad(w) for w in weights]
        fast_weight, fast_bias = (w - 1e-4 * g for w, g in zip(weights, inner, strict=True))
        conv.zero_grad()
        logits = F.conv2d(query, fast_weight, fast_bias, padding=1)
        F.binary_cross_entropy_with_logits(logits, query_mask).backward(retain_graph=True)
        # At this rate the second-order term hides below rounding in the sum, so it is also taken alone.
        curvature = torch.autograd.grad(inner, weights, [_grad(w) for w in weights])
        return {**_gradients(conv), "second-order term": nn.utils.parameters_to_vector(curvature)}

    return run


def large_hessian_product(size: int, dtype: torch.dtype, device: torch.device) -> Computation:
    layers = (nn.Conv2d(1, 1, 3, padding=d, dilation=d, bias=False) for d in (1, 2))
    model = nn.Sequential(*layers).to(device, dtype)
    vector = torch.randn(2, 1, 1, 3, 3).to(device, dtype)
    image = torch.randn(1, 1, size, size).to(device, dtype)
    mask = (image > 0).to(dtype)

    def run() -> Results:
        weights = list(model.parameters())
        loss = F.binary_cross_entropy_with_logits(model(image), mask)
        gradient = torch.stack(torch.autograd.grad(loss, weights, create_graph=True))
        first, second = torch.autograd.grad((gradient * vector).sum(), weights, create_graph=True)
        return {"gradient": gradient, "product, first layer": first, "product, second layer": second}

    return run


def transposed_gradient_norm(size: int, dtype: torch.dtype, device: torch.device) -> Computation:
    model = nn.Sequential(nn.ConvTranspose2d(16, 8, 4, stride=2, padding=1), nn.Tanh()).to(device, dtype)
    x = torch.randn(4, 16, size, size).to(device, dtype).requires_grad_()

    def run() -> Results:
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        penalty = (gradient.flatten(1).norm(dim=1) - 1).pow(2).mean()
        penalty.backward()
        return {"penalty": penalty, "gradient of the input": _grad(x), **_gradients(model)}

    return run


def hook_and_two_backwards(size: int, dtype: torch.dtype, device: torch.device) -> Computation:
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, stride=2, padding=1), nn.Tanh()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.Tanh()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    ).to(device, dtype)
    x = torch.rand(4, 3, size, size).to(device, dtype).requires_grad_()
    labels = torch.arange(4, device=device)

    def run() -> Results:
        kept: list[Tensor] = []
        logits = model(x)
        logits.register_hook(kept.append)
        loss = F.cross_entropy(logits, labels)
        loss.backward(retain_graph=True)
        first = _grad(x).clone()
        (loss + (kept[0] * logits).sum()).backward()
        return {
            "what the hook kept": torch.stack(kept),
            "first gradient of the input": first,
            "gradient of the input": _grad(x),
            **_gradients(model),
        }

    return run


def lstm_attributions(size: int, dtype: torch.dtype, device: torch.device) -> Computation:
    points = 16
    model = _SequenceScorer().to(device, dtype).eval()
    x = torch.randn(2, 8, size).to(device, dtype)

    def attributions(*, create_graph: bool) -> Tensor:
        """Integrated gradients from a baseline of zeros, all points of the path in one batch."""
        fractions = (torch.arange(points, dtype=dtype, device=device) + 0.5) / points
        path = (fractions.view(-1, 1, 1, 1) * x).requires_grad_()
        (slopes,) = torch.autograd.grad(model(path.flatten(0, 1)).sum(), path, create_graph=create_graph)
        return x * slopes.mean(dim=0)

    def run() -> Results:
        results = {"scores": model(x), "attributions": attributions(create_graph=False)}
        penalty = attributions(create_graph=True).pow(2).sum()
        (results["second-order term"],) = torch.autograd.grad(
            penalty, model.get_parameter("lstm.weight_hh_l0")
        )
        return results

    return run


class _SequenceScorer(nn.Module):
    """A recurrent model whose batch norm and dropout give other attributions in train mode."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv1d(8, 16, 3, padding=1), nn.BatchNorm1d(16))
        self.lstm = nn.LSTM(16, 32, num_layers=2, dropout=0.5, batch_first=True)
        self.head = nn.Linear(32, 1)

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.lstm(self.features(x).mT)
        return self.head(states.mean(dim=1))


def _grad(tensor: Tensor) -> Tensor:
    if tensor.grad is None:
        raise RuntimeError("The backward pass left a gradient empty.")
    return tensor.grad


def _gradients(model: nn.Module) -> Results:
    return {f"gradient of {name}": _grad(parameter) for name, parameter in model.named_parameters()}


# docs/gpu.md gives the error that each user got.
CASES = (
    Case("MAML by hand", maml_by_hand, 256, 256),
    Case("Hessian-vector product on a large image", large_hessian_product, 3591, 256),
    Case("Gradient norm through a transposed convolution", transposed_gradient_norm, 64, 32),
    Case("A hook and two backward passes", hook_and_two_backwards, 224, 224),
    Case("Integrated gradients of an LSTM in eval mode", lstm_attributions, 50, 50),
)
