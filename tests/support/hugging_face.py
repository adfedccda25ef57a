"""Tiny random Hugging Face models, built from configs, and padded tasks for them."""

import pytest
import torch

import maml

transformers = pytest.importorskip("transformers")

WORDS, LABELS = 23, 3
_SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
_TEXT = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_IMAGES = {"image_size": 8, "patch_size": 4, "num_labels": LABELS}
# The model's class, its config, and the layers that LoRA is added to.
FAMILIES = {
    "bert": ("BertForSequenceClassification", _SIZES | _TEXT | {"num_labels": LABELS}, ["query", "value"]),
    "roberta": ("RobertaForMaskedLM", _SIZES | _TEXT, ["query", "value"]),
    "distilbert": (
        "DistilBertForSequenceClassification",
        _TEXT | {"dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 12, "num_labels": LABELS},
        ["q_lin", "v_lin"],
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        _TEXT | {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16},
        ["c_attn"],
    ),
    "llama": ("LlamaForCausalLM", _SIZES | _TEXT | {"num_key_value_heads": 1}, ["q_proj", "v_proj"]),
    "t5": (
        "T5ForConditionalGeneration",
        _TEXT
        | {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
        ["q", "v"],
    ),
    "vit": ("ViTForImageClassification", _SIZES | _IMAGES, "all-linear"),
    "dinov2": ("Dinov2ForImageClassification", _SIZES | _IMAGES, "all-linear"),
}

# More causal models, which only some tests take.
_DECODERS = {
    "gpt_neox": ("GPTNeoXForCausalLM", _SIZES | _TEXT | {"hidden_size": 16}, ["query_key_value"]),
    "qwen2": ("Qwen2ForCausalLM", _SIZES | _TEXT | {"num_key_value_heads": 1}, ["q_proj", "v_proj"]),
}
CAUSAL = ["gpt2", "llama", *_DECODERS]

own_loss = maml.Objective(lambda model, batch: ((output := model(**batch)).loss, output))


def tiny(family, attention="sdpa", lora=False, **changes):
    name, settings, layers = (FAMILIES | _DECODERS)[family]
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings | changes, attn_implementation=attention))
    if lora:
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(r=2, target_modules=layers, fan_in_fan_out=family == "gpt2")
        model = peft.get_peft_model(model, config)
    with torch.no_grad():  # The usual start is so small that a wrong mask would hardly show.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model.double().eval()


def batch_for(family, examples=2, length=5, padding="right"):
    """One task's batch with its labels, as a tokenizer or an image processor would give it."""
    labels = torch.randint(LABELS, (examples,))
    if family in ("vit", "dinov2"):
        pixels = torch.randn(examples, 3, 8, 8, dtype=torch.float64)
        return transformers.BatchFeature({"pixel_values": pixels, "labels": labels})
    lengths = torch.randint(min(2, length), length + 1, (examples, 1))
    lengths[0] = max(length - 1, 1)
    mask = torch.arange(length) < (lengths if padding else torch.full_like(lengths, length))
    mask = mask.flip(1) if padding == "left" else mask
    words = torch.randint(3, WORDS, (examples, length)) * mask
    if family not in ("bert", "distilbert"):
        labels = words.masked_fill(~mask, -100)
    return transformers.BatchEncoding({"input_ids": words, "attention_mask": mask.long(), "labels": labels})


def stacked(batches):
    return type(batches[0])({key: torch.stack([batch[key] for batch in batches]) for key in batches[0]})


def texts():
    """Items as `tokenizer(text, return_tensors="pt")` makes them, with a class."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        batches = [batch_for("bert", examples=1) for _ in range(48)]
    for batch in batches:
        del batch["labels"]
    return [(batch, index % 12) for index, batch in enumerate(batches)]


def classifier():
    return tiny("bert").float()


def decoder():
    config = transformers.GPT2Config(**FAMILIES["gpt2"][1], num_labels=LABELS)
    return transformers.GPT2ForSequenceClassification(config)


def on_logits(output, targets):
    return torch.nn.functional.cross_entropy(output.logits, targets)


class Sentences:
    """A sampler whose inputs are a `BatchEncoding`."""

    def sample(self, tasks, generator):
        def draw():
            words = torch.randint(3, WORDS, (tasks, LABELS, 4), generator=generator)
            words[:, 0, -1] = 0
            inputs = transformers.BatchEncoding({"input_ids": words, "attention_mask": words.sign()})
            return inputs, torch.arange(LABELS).expand(tasks, -1)

        return maml.data.Episodes(draw(), draw())
