"""Second-order MAML on torchvision's ResNet-18, exactly as torchvision builds it.

    python examples/torchvision_resnet.py

The same from the command line, on real images:

    maml train task=cifar_fs model=custom model._target_=torchvision.models.resnet18 +model.num_classes=5
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models import resnet18

import maml

WAYS, SHOTS, INNER_LR = 3, 4, 0.01


def draw(tasks: int, device: str) -> tuple[tuple[Tensor, Tensor], ...]:
    """A support set and a query set. Each class is a random colour under noise."""
    colours = torch.rand(tasks, WAYS, 3, 1, 1, device=device)
    labels = torch.arange(WAYS, device=device).repeat(SHOTS)
    noise = torch.randn(2, tasks, len(labels), 3, 32, 32, device=device)
    return tuple((colours[:, labels] + 0.05 * part, labels.expand(tasks, -1)) for part in noise)


def main(steps: int = 30, held_out_tasks: int = 8) -> list[float]:
    """Returns the query loss on held-out tasks, before and after meta-training."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = resnet18(num_classes=WAYS).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    held_out = draw(held_out_tasks, device)

    losses = [maml.meta_evaluate(model, F.cross_entropy, *held_out, lr=INNER_LR).loss.item()]
    for _ in range(steps):
        optimizer.zero_grad()
        maml.meta_backward(model, F.cross_entropy, *draw(2, device), lr=INNER_LR, update_buffers=True)
        optimizer.step()
    losses.append(maml.meta_evaluate(model, F.cross_entropy, *held_out, lr=INNER_LR).loss.item())
    print(f"Query loss on held-out tasks: {losses[0]:.3f} at first, {losses[1]:.3f} after {steps} steps")
    return losses


if __name__ == "__main__":
    main()
