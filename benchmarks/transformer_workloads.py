"""Second derivatives through attention alone, and through Hugging Face's GPT-2."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

import maml
from benchmarks.workload import PLAIN, Setting, Step, Workload, gradients_of, noise, seeded
from maml.diagnosis.checking.float64 import Widening

Batch = dict[str, Tensor]
_STEPS, _LR = 2, 1e-3


def _written_out(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention in plain operators, which takes half the time of stock's math kernel in bfloat16."""
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    return (q * q.shape[-1] ** -0.5 @ k.mT).masked_fill(future, -torch.inf).softmax(-1) @ v


def _attention_hvp(attend: Callable[..., Tensor], setting: Setting) -> Step:
    torch.manual_seed(0)
    # The float64 check must be long enough to run in blocks.
    size, dtype = ((1, 2, 600, 64), setting.dtype) if setting.small else ((2, 12, 4096, 64), torch.bfloat16)
    inputs, vector = ([noise(setting, *size).to(dtype) for _ in "qkv"] for _ in range(2))
    inputs = [tensor.requires_grad_() for tensor in inputs]

    def step() -> list[Tensor]:
        gradients = torch.autograd.grad(attend(*inputs).square().sum(), inputs, create_graph=True)
        return list(torch.autograd.grad(gradients, inputs, vector))

    return step


@dataclass(frozen=True)
class Language:
    """A GPT-2 with random weights, and the size of its batches."""

    layers: int
    heads: int
    width: int
    words: int
    texts: int
    tokens: int
    autocast: bool = False

    def network(self, attention: str) -> nn.Module:
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"n_layer": self.layers, "n_head": self.heads, "n_embd": self.width, "vocab_size": self.words}
        tokens = {"n_positions": self.tokens, "bos_token_id": 0, "eos_token_id": 0}
        config = GPT2Config(**sizes, **tokens, use_cache=False, attn_implementation=attention)
        return GPT2LMHeadModel(config).eval()  # type: ignore[no-any-return]

    def batch(self, setting: Setting) -> Batch:
        words = torch.randint(self.words, (self.texts, self.tokens)).to(setting.device)
        return {"input_ids": words, "labels": words}

    def precision(self, setting: Setting) -> AbstractContextManager[Any]:
        if setting.dtype is torch.float64:
            return Widening()  # The model casts its logits to float32.
        return torch.autocast(setting.device.type, torch.bfloat16) if self.autocast else nullcontext()


GPT2 = Language(layers=12, heads=12, width=768, words=50257, texts=4, tokens=1024, autocast=True)
GPT2_SMALL = Language(layers=4, heads=4, width=256, words=8191, texts=1, tokens=1024)
_CHECKED = Language(layers=2, heads=2, width=16, words=101, texts=1, tokens=600)
_OWN_LOSS = maml.Objective(lambda model, batch: model(**batch).loss)


def ours(model: nn.Module, support: Batch, query: Batch) -> None:
    maml.meta_backward(model, _OWN_LOSS, [support], [query], steps=_STEPS, lr=_LR)


def plain(model: nn.Module, support: Batch, query: Batch) -> None:
    weights = dict(model.named_parameters())
    for _ in range(_STEPS):
        loss = functional_call(model, weights, (), support).loss
        gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
        weights = {
            name: w.add(g, alpha=-_LR) for (name, w), g in zip(weights.items(), gradients, strict=True)
        }
    functional_call(model, weights, (), query).loss.backward()


def _meta_gradient(method: Callable[..., None], attention: str, problem: Language, setting: Setting) -> Step:
    problem = _CHECKED if setting.small else problem
    model = seeded(partial(problem.network, attention), setting)
    support, query = problem.batch(setting), problem.batch(setting)

    def backward() -> None:
        with problem.precision(setting):
            method(model, support, query)

    return gradients_of(model, backward)


def _gpt2_workload(name: str, problem: Language) -> Workload:
    # Stock PyTorch's fused attention has no second derivative, so the plain loop needs the eager one.
    peer = partial(_meta_gradient, plain, "eager", problem)
    build = partial(_meta_gradient, ours, "sdpa", problem)
    return Workload(name, build, {PLAIN: peer}, compiled=True, needs_gpu=problem.autocast)


WORKLOADS = [
    Workload(
        "attention-bf16",
        partial(_attention_hvp, partial(F.scaled_dot_product_attention, is_causal=True)),
        {PLAIN: partial(_attention_hvp, _written_out)},
        needs_gpu=True,
    ),
    _gpt2_workload("gpt2", GPT2),
    _gpt2_workload("gpt2-small", GPT2_SMALL),
]
