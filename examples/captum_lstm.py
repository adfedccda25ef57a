"""Captum's integrated gradients on an LSTM in eval mode.

On a GPU, stock PyTorch stops with "cudnn RNN backward can only be called in training mode", and switching
to training mode turns dropout on, which changes the attributions. Under a policy the model stays as it is.

    pip install captum
    python examples/captum_lstm.py
"""

import torch
import torch.nn.functional as F
from captum.attr import IntegratedGradients
from torch import Tensor, nn

import maml

STEPS, FEATURES, TELLING_STEP = 6, 3, 3


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(FEATURES, 16, num_layers=2, dropout=0.3, batch_first=True)
        self.head = nn.Linear(16, 2)

    def forward(self, sequences: Tensor) -> Tensor:
        return self.head(self.lstm(sequences)[0][:, -1])


def draw(count: int, device: str) -> tuple[Tensor, Tensor]:
    """Noise, labelled by the sign of one feature at one step."""
    sequences = torch.randn(count, STEPS, FEATURES, device=device)
    return sequences, (sequences[:, TELLING_STEP, 0] > 0).long()


def trained_classifier(device: str) -> Classifier:
    model = Classifier().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(80):
        sequences, labels = draw(64, device)
        optimizer.zero_grad()
        F.cross_entropy(model(sequences), labels).backward()
        optimizer.step()
    return model


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = trained_classifier(device).eval()
    sequences, labels = draw(16, device)

    with maml.Policy() as policy:
        attributions = IntegratedGradients(model).attribute(sequences, target=labels)

    weight = attributions.abs().sum((0, 2))
    for step, share in enumerate((weight / weight.sum()).tolist()):
        print(f"step {step}: {share:4.0%} {'#' * round(40 * share)}")
    print(f"The label depends on step {TELLING_STEP}, and Captum points at step {int(weight.argmax())}.\n")
    print(policy.report())


if __name__ == "__main__":
    main()
