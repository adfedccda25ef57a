"""Rank Fashion-MNIST training images by their influence on a logistic regression's test losses.

    python examples/influence.py

Leaving out one of n training images changes a test image's loss by about ∇L(test)ᵀ H⁻¹ ∇L(image) / n, where H
is the Hessian of the training loss at its minimum. The model is then retrained without some, to check that.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import maml
from maml.data import load_fashion_mnist

Batch = tuple[Tensor, Tensor]

# It makes the minimum unique, and adds this much to each eigenvalue of the Hessian.
WEIGHT_DECAY = 0.01


def losses(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def fit(model: nn.Module, training: Batch, left_out: int | None = None) -> nn.Module:
    """A copy at the minimum, in plain PyTorch. One image changes so little that float64 is needed."""
    model, kept = copy.deepcopy(model), torch.ones(len(training[1]))
    if left_out is not None:
        kept[left_out] = 0
    optimizer = torch.optim.LBFGS(
        model.parameters(),
        max_iter=1000,
        tolerance_grad=1e-7,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        decay = WEIGHT_DECAY / 2 * sum(p.square().sum() for p in model.parameters())
        loss = (kept * losses(model, training)).mean() + decay
        loss.backward()
        return loss

    optimizer.step(objective)
    return model


def gradients(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """Each image's own, stacked along a first axis."""

    def loss(weights: dict[str, Tensor], image: Tensor, label: Tensor) -> Tensor:
        return F.cross_entropy(torch.func.functional_call(model, weights, image[None]), label[None])

    weights = {name: p.detach() for name, p in model.named_parameters()}
    return torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, *batch)


def influences(model: nn.Module, training: Batch, test: Batch) -> Tensor:
    """How much each test loss would rise without each training image: (training images, test images)."""
    # One system for each test image, as those are fewer.
    hessian = maml.Hessian(model, F.cross_entropy, training)
    solved = hessian.solve(gradients(model, test), damping=WEIGHT_DECAY, tolerance=1e-4).solution
    rows = []
    for part in zip(*(tensor.split(500) for tensor in training), strict=True):
        own = gradients(model, part)
        rows.append(sum(own[name].flatten(1) @ solved[name].flatten(1).T for name in own))
    return torch.cat(rows) / len(training[1])


def study(training: Batch, test: Batch, retrainings: int) -> tuple[Tensor, Tensor, Tensor]:
    """The influences, some training images drawn at random, and the real rises without each of those."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(training[0][0].numel(), 10)).double()
    model = fit(model, training)
    left_out = torch.randperm(len(training[1]))[:retrainings]
    retrained = torch.stack([losses(fit(model, training, row), test) for row in left_out.tolist()])
    return influences(model, training, test), left_out, (retrained - losses(model, test)).detach()


def correlations(predicted: Tensor, real: Tensor) -> Tensor:
    """Pearson's, over the images that were left out, for each test image."""
    return F.cosine_similarity(predicted - predicted.mean(0), real - real.mean(0), dim=0, eps=0)


def main(seed: int = 0) -> None:
    data, generator = load_fashion_mnist(), torch.manual_seed(seed)
    training, test = data.train.sample(5_000, generator), data.test.sample(32, generator)
    mean = training[0].mean(0)
    training, test = (((images - mean).double() / 2, labels) for images, labels in (training, test))
    influence, left_out, real = study(training, test, retrainings=100)

    ranked = influence.mean(1).sort(descending=True)
    for heading, places in (("help the most", range(5)), ("harm the most", range(-1, -6, -1))):
        print(f"Training images that {heading}, and the change in the mean test loss without each:")
        for place in places:
            row = int(ranked.indices[place])
            print(f"  {row:5}  {data.classes[training[1][row]]:12} {ranked.values[place]:+.1e}")
    found = correlations(influence[left_out], real)
    print(f"Predicted and real changes: r = {found.mean():.3f} on average, and {found.min():.3f} at worst")


if __name__ == "__main__":
    main()
