"""Meta-train LoRA on few-shot text: route a customer's message to the branch in the city that it names.

The encoder is a pretrained Hugging Face model, as it is. It was made to match topics, so at first it goes as
much by the product and the fault. Inner steps move its LoRA weights and a head that starts at zero. The outer
loop learns where LoRA starts, and the test has cities that it never saw.

    pip install ".[pretrained,lora]"
    python examples/lora_text.py
"""

import random

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import maml
from maml.data import tasks_from_dataset

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WAYS, SHOTS, QUERIES = 5, 1, 3
INNER = {"steps": 2, "lr": 0.1}
CITY_NAMES = (
    "Amsterdam Athens Berlin Boston Brussels Cairo Chicago Dallas Delhi Denver Dublin Geneva Glasgow Hamburg "
    "Helsinki Houston Istanbul Lagos Lima Lisbon London Lyon Madrid Manila Milan Montreal Mumbai Munich "
    "Nairobi Oslo Paris Perth Prague Rome Seattle Seoul Sydney Tokyo Toronto Vienna"
)
THINGS = ("laptop", "sofa", "bicycle", "kettle", "guitar", "printer", "tent", "watch", "mattress", "camera")
FAULTS = ("arrived broken", "was never delivered", "is the wrong colour", "smells of smoke", "cost too much")
FORMS = (
    "The {thing} that I bought in {city} {fault}.",
    "Hello from {city}, my new {thing} {fault}!",
    "Refund please: our {thing} {fault}, {city} store.",
)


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


def messages(each: int = 30) -> tuple[list[str], list[str]]:
    """Generated (synthetic) messages, and the city of each."""
    pick, cities = random.Random(0).choice, CITY_NAMES.split() * each
    return [pick(FORMS).format(city=c, thing=pick(THINGS), fault=pick(FAULTS)) for c in cities], cities


def main(steps: int = 30, test_tasks: int = 100, name: str = MODEL) -> list[float]:
    """Returns the query loss on the same unseen tasks, before and after meta-training."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    texts, cities = messages()
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    tokens = tokenizer(texts, padding=True, return_tensors="pt")
    tasks = tasks_from_dataset((tokens, cities), ways=WAYS, shots=SHOTS, queries=QUERIES)
    generator = torch.Generator().manual_seed(0)
    unseen = tasks.test.sample(test_tasks, generator).to(device)
    model = Classifier(name).to(device).eval()
    optimizer = torch.optim.Adam(model.encoder.parameters(), lr=2e-3)

    def test(when: str) -> float:
        result = maml.meta_evaluate(model, F.cross_entropy, unseen.support, unseen.query, **INNER)
        accuracy = (result.outputs.argmax(-1) == unseen.query[1]).float().mean()
        print(f"Unseen cities, {when}: accuracy {accuracy:.1%}, loss {result.loss:.3f}")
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
