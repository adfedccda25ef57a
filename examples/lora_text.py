"""Meta-train LoRA on few-shot text: which module of the standard library is this docstring from?

The encoder is a pretrained Hugging Face model, as it is. Inner steps move its LoRA weights and a head that
starts at zero. The outer loop learns where LoRA starts, and the test has modules that it never saw.

    pip install ".[pretrained,lora]"
    python examples/lora_text.py
"""

import ast
import sysconfig
from pathlib import Path

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import maml
from maml.data import tasks_from_dataset

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WAYS, SHOTS, QUERIES, TOKENS = 5, 1, 3, 24
INNER = {"steps": 2, "lr": 0.1}


class Classifier(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        encoder = AutoModel.from_pretrained(name, use_safetensors=True, trust_remote_code=False)
        # In the last two layers only, so that no gradient passes through the others.
        last = list(range(encoder.config.num_hidden_layers))[-2:]
        lora = LoraConfig(r=8, target_modules=["query", "value"], layers_to_transform=last)
        self.encoder = get_peft_model(encoder, lora)
        self.head = nn.Linear(encoder.config.hidden_size, WAYS, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, **tokens: Tensor) -> Tensor:
        words = self.encoder(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
        return self.head(20 * F.normalize(words.sum(dim=1), dim=-1))


def docstrings(folder: str) -> tuple[list[str], list[str]]:
    """The first paragraph of each function's and class's docstring, and its module. Nothing is imported."""
    found: dict[str, str] = {}
    for path in sorted(Path(folder).glob("[a-z]*.py")):
        nodes = (
            n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.FunctionDef | ast.ClassDef)
        )
        texts = {(ast.get_docstring(node) or "").split("\n\n")[0] for node in nodes} - found.keys()
        if len(texts := {text for text in texts if len(text.split()) >= 5}) >= 10:
            found |= dict.fromkeys(sorted(texts), path.stem)
    return list(found), list(found.values())


def main(
    steps: int = 120, test_tasks: int = 100, name: str = MODEL, folder: str = sysconfig.get_path("stdlib")
) -> list[float]:
    """Returns the query loss on the same unseen tasks, before and after meta-training."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    texts, modules = docstrings(folder)
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    tokens = tokenizer(texts, padding=True, truncation=True, max_length=TOKENS, return_tensors="pt")
    tasks = tasks_from_dataset((tokens, modules), ways=WAYS, shots=SHOTS, queries=QUERIES)
    generator = torch.Generator().manual_seed(0)
    unseen = tasks.test.sample(test_tasks, generator).to(device)
    model = Classifier(name).to(device).eval()
    optimizer = torch.optim.Adam(model.encoder.parameters(), lr=3e-3)

    def test(when: str) -> float:
        result = maml.meta_evaluate(model, F.cross_entropy, unseen.support, unseen.query, **INNER)
        accuracy = (result.outputs.argmax(-1) == unseen.query[1]).float().mean()
        print(f"Unseen modules, {when}: accuracy {accuracy:.1%}, loss {result.loss:.3f}")
        return result.loss.item()

    before = test("at first")
    for _ in range(steps):
        drawn = tasks.train.sample(4, generator).to(device)
        model.zero_grad()
        maml.meta_backward(model, F.cross_entropy, drawn.support, drawn.query, **INNER)
        optimizer.step()
    return [before, test(f"after {steps} steps")]


if __name__ == "__main__":
    main()
