"""Meta-train a small causal language model to learn from its context by gradient steps.

Each generated (synthetic) document repeats a few invented words of its own. The model attends only within a
chunk, so it can remember earlier chunks only in its weights: it takes a step on each, and is scored on the
next. For comparison, a twin is trained in the ordinary way, from the same weights and on the same documents.

    python examples/test_time_training.py
"""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import maml

LETTERS, WORDS, WORD_LENGTH = 26, 6, 3
CHUNKS, CHUNK_LENGTH, WIDTH = 6, 32, 48
INNER_LR = 0.3
RATES = (0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 1.0)
Chunks = list[tuple[Tensor, Tensor]]


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(LETTERS + 1, WIDTH)
        self.positions = nn.Parameter(torch.randn(CHUNK_LENGTH, WIDTH))
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.0, "gelu", batch_first=True)
        self.head = nn.Linear(WIDTH, LETTERS + 1)

    def forward(self, text: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CHUNK_LENGTH, device=text.device)
        return self.head(self.block(self.tokens(text) + self.positions, mask, is_causal=True))


def next_letter_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def documents(count: int) -> Chunks:
    """Each chunk's inputs and targets, with shape (documents, 1, letters). A document is a task."""
    words = F.pad(torch.randint(LETTERS, (count, WORDS, WORD_LENGTH)), (0, 1), value=LETTERS)  # A space.
    order = torch.randint(WORDS, (count, CHUNKS * CHUNK_LENGTH // (WORD_LENGTH + 1) + 1))
    text = words[torch.arange(count)[:, None], order].reshape(count, 1, -1)
    inputs, targets = (text[..., shift:].split(CHUNK_LENGTH, dim=-1)[:CHUNKS] for shift in (0, 1))
    return list(zip(inputs, targets, strict=True))


def score(model: nn.Module, chunks: Chunks, lr: float) -> Tensor:
    """The loss of each chunk from the second on, after a step on every chunk before it."""
    support, query = maml.PerStep(chunks[:-1]), maml.PerStep(chunks[1:])
    result = maml.meta_evaluate(model, next_letter_loss, support, query, steps=CHUNKS - 1, lr=lr)
    return result.step_losses[1:].mean(dim=1)


def main(steps: int = 600, test_documents: int = 256) -> dict[str, Tensor]:
    """Returns the held-out loss by chunk, for each way to train and test."""
    torch.manual_seed(0)
    validation, test = documents(test_documents // 4), documents(test_documents)
    plain = LanguageModel()
    meta = deepcopy(plain)
    optimizer = torch.optim.Adam([*plain.parameters(), *meta.parameters()], lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        chunks = documents(8)
        optimizer.zero_grad()
        support, query = maml.PerStep(chunks[:-1]), maml.PerStep(chunks[1:])
        maml.meta_backward(meta, next_letter_loss, support, query, steps=CHUNKS - 1, lr=INNER_LR)
        inputs, targets = (torch.cat(part).squeeze(1) for part in zip(*chunks, strict=True))
        next_letter_loss(plain(inputs), targets).backward()
        for model in (plain, meta):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()

    losses = {}
    print(f"{'Held-out loss in nats, by chunk':<34}" + "".join(f"{n:>7}" for n in range(2, CHUNKS + 1)))
    for name, model in (("ordinary", plain), ("meta-trained", meta)):
        best = min(RATES, key=lambda lr: score(model, validation, lr).mean().nan_to_num(torch.inf))
        for lr, how in ((0.0, "no steps"), (best, f"steps at rate {best}")):
            row = losses[f"{name}, {how}"] = score(model, test, lr)
            print(f"{name + ', ' + how:<34}" + "".join(f"{loss:7.3f}" for loss in row))
    return losses


if __name__ == "__main__":
    main()
