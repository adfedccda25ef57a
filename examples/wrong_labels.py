"""Find wrong labels in Fashion-MNIST by differentiating a whole training run by each example's weight.

    python examples/wrong_labels.py

The gradient also predicts what training without some examples would do, which is then tried.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import maml
from maml.data import load_fashion_mnist

# At a rate that is too high for the inputs, training is chaotic and its exact gradient predicts nothing.
BATCH, RATE, MOMENTUM = 100, 0.02, 0.9
WRONG_SHARE, REMOVED_SHARE = 0.2, 0.05


def weighted_loss(logits: Tensor, targets: tuple[Tensor, Tensor]) -> Tensor:
    labels, weights = targets
    return (F.cross_entropy(logits, labels, reduction="none") * weights).mean()


def area_under_curve(scores: Tensor, is_wrong: Tensor) -> float:
    """The chance that a wrong label scores above a right one."""
    above = torch.searchsorted(scores[~is_wrong].sort().values, scores[is_wrong])
    return above.double().mean().item() / int((~is_wrong).sum())


def study(
    training: tuple[Tensor, Tensor], held_out: tuple[Tensor, Tensor], steps: int, retrainings: int
) -> tuple[float, float]:
    """The AUC of finding wrong labels, and the correlation of predicted with real changes in the loss."""
    images, true_labels = training
    count = len(images)
    labels = torch.where(torch.rand(count) < WRONG_SHARE, torch.randint(10, (count,)), true_labels)
    order = torch.cat([torch.randperm(count) for _ in range(steps * BATCH // count + 1)]).split(BATCH)
    rates = [RATE * (1 - step / steps) for step in range(steps)]
    # A smooth activation, so that the end of training is a smooth function of the weights.
    model = nn.Sequential(nn.Flatten(), nn.Linear(images[0].numel(), 64), nn.GELU(), nn.Linear(64, 10))

    weights = torch.ones(count, requires_grad=True)
    batches = maml.PerStep(lambda step: (images[order[step]], (labels[order[step]], weights[order[step]])))
    maml.meta_backward(
        *(model, weighted_loss, [batches], [held_out]),
        query_loss_fn=F.cross_entropy,
        steps=steps,
        lr=maml.PerStep(rates),
        optimizer=maml.InnerOptimizer(momentum=MOMENTUM),
        progress=True,
    )
    harm = weights.grad  # Of each example: how much the held-out loss rises with its weight.

    def retrain(weights: Tensor) -> float:
        """The same training in plain PyTorch."""
        network = copy.deepcopy(model)
        optimizer = torch.optim.SGD(network.parameters(), momentum=MOMENTUM)
        for rows, optimizer.param_groups[0]["lr"] in zip(order, rates, strict=False):
            optimizer.zero_grad()
            weighted_loss(network(images[rows]), (labels[rows], weights[rows])).backward()
            optimizer.step()
        return F.cross_entropy(network(held_out[0]), held_out[1]).item()

    removed, with_all = (torch.rand(retrainings, count) < REMOVED_SHARE).float(), retrain(torch.ones(count))
    real = torch.tensor([retrain(1 - subset) - with_all for subset in removed])
    correlation = torch.corrcoef(torch.stack([-removed @ harm, real]))[0, 1].item()
    return area_under_curve(harm, labels != true_labels), correlation


def main(seed: int = 0) -> None:
    data, generator = load_fashion_mnist(), torch.manual_seed(seed)
    training, held_out = data.train.sample(20_000, generator), data.validation.sample(2_000, generator)
    mean = training[0].mean(0)
    training, held_out = (((images - mean) / 2, labels) for images, labels in (training, held_out))
    auc, correlation = study(training, held_out, steps=2_000, retrainings=30)
    print(f"Wrong labels found with an AUC of {auc:.3f}. Predicted and real changes: r = {correlation:.3f}")


if __name__ == "__main__":
    main()
