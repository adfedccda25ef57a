"""Second-order MAML on a stock Transformer encoder, with its dropout and its fused attention.

Stock PyTorch has no second derivative of its fused attention kernels. Here the model stays as it is.

    python examples/transformer.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import maml

WAYS, SHOTS, WORDS, LENGTH, INNER_LR = 3, 2, 12, 8, 0.3


class Classifier(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, width)
        layer = nn.TransformerEncoderLayer(width, nhead=4, dim_feedforward=64, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2)
        self.head = nn.Linear(width, WAYS)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.embedding(tokens)).mean(dim=1))


def draw(tasks: int, device: str) -> tuple[tuple[Tensor, Tensor], ...]:
    """A support set and a query set. Each class has a favourite word, which fills half of its sentences."""
    labels = torch.arange(WAYS, device=device).repeat(SHOTS)
    favourites = torch.rand(tasks, WORDS, device=device).argsort()[:, labels, None]
    noise = torch.randint(WORDS, (2, tasks, len(labels), LENGTH), device=device)
    sentences = torch.where(torch.rand(noise.shape, device=device) < 0.5, favourites, noise)
    return tuple((part, labels.expand(tasks, -1)) for part in sentences)


def main(steps: int = 200) -> list[float]:
    """Returns the query loss on held-out tasks, before and after meta-training."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Classifier().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    held_out = draw(64, device)

    def held_out_loss() -> float:
        return maml.meta_evaluate(model.eval(), F.cross_entropy, *held_out, lr=INNER_LR).loss.item()

    before = held_out_loss()
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        maml.meta_backward(model, F.cross_entropy, *draw(8, device), lr=INNER_LR)
        optimizer.step()
    after = held_out_loss()
    print(f"Query loss on held-out tasks: {before:.3f} at first, {after:.3f} after {steps} steps")
    return [before, after]


if __name__ == "__main__":
    main()
