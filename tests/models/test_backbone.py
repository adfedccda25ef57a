"""Backbones give their libraries' features, run no code from their files, and learn where they are told."""

import json
import sys
from unittest.mock import Mock

import pytest
import torch
from PIL import Image

from maml import UserError
from maml.models.backbone import Backbone, Features
from maml.models.pretrained import Pretrained
from tests.support.backbones import MEAN, STD, save_timm, save_transformers, transformers

huggingface_hub = pytest.importorskip("huggingface_hub")
IMAGES = torch.rand(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
NORMALISED = (IMAGES - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
KINDS = {
    "timm resnet": (save_timm, lambda m, x: m.forward_features(x).mean((2, 3))),
    "timm vit": (
        lambda folder: save_timm(folder, "test_vit", depth=2, img_size=16, patch_size=8),
        lambda m, x: m.forward_features(x)[:, 0],
    ),
    "dinov2": (save_transformers, lambda m, x: m(x).pooler_output),
    # Its file has no pooler, which the base class would add with random weights.
    "vit classifier": (
        lambda folder: save_transformers(folder, "ViTForImageClassification"),
        lambda m, x: m.vit(x).last_hidden_state[:, 0],
    ),
    "ijepa": (
        lambda folder: save_transformers(folder, "IJepaModel"),
        lambda m, x: m(x).last_hidden_state.mean(1),
    ),
    "poolformer classifier": (
        lambda folder: save_transformers(
            folder, "PoolFormerForImageClassification", hidden_sizes=[8] * 4, depths=[1] * 4
        ),
        lambda m, x: m.norm(m.poolformer(x).last_hidden_state).mean((2, 3)),
    ),
    "timm vit without a pool": (
        lambda folder: save_timm(
            folder, "test_vit", depth=1, img_size=16, patch_size=8, class_token=False, global_pool=""
        ),
        lambda m, x: m.forward_features(x).mean(1),
    ),
    "resnet classifier": (
        lambda folder: save_transformers(
            folder, "ResNetForImageClassification", embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1]
        ),
        lambda m, x: m.resnet(x).pooler_output.flatten(1),
    ),
    "clip": (
        lambda folder: save_transformers(
            folder, "CLIPModel", text_config=TINY, vision_config=TINY | {"image_size": 16, "patch_size": 8}
        ),
        lambda m, x: m.vision_model(x).pooler_output,
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_features_are_the_librarys_own(tmp_path, kind, capfd):
    save, features = KINDS[kind]
    model, source = save(tmp_path), Backbone.find(str(tmp_path))
    capfd.readouterr()
    state, verbosity = torch.get_rng_state(), transformers.logging.get_verbosity()
    network = source.load()
    assert source.preprocessing.size == 16
    torch.testing.assert_close(network(IMAGES), features(model, NORMALISED))
    torch.testing.assert_close(network(IMAGES[:, :1]), network(IMAGES[:, :1].repeat(1, 3, 1, 1)))
    assert (
        source.load(32)(torch.rand(2, 3, 32, 32, generator=torch.Generator())).shape
        == network(IMAGES[:2]).shape
    )
    assert torch.equal(state, torch.get_rng_state())
    assert (transformers.logging.get_verbosity(), *capfd.readouterr()) == (verbosity, "", "")


def test_without_its_preprocessing_a_warning_says_what_is_assumed(tmp_path, caplog):
    save_transformers(tmp_path, processor=False)
    assert Backbone.find(str(tmp_path)).load()(IMAGES).shape == (3, 16)
    assert caplog.text.count("16 pixels and ImageNet's") == 1


@pytest.mark.parametrize("family", ["MobileViT", "EfficientNet", "ConvNext"])
def test_the_network_gets_what_its_own_processor_would_give_it(tmp_path, family):
    save_transformers(tmp_path, processor=False)
    processor = getattr(transformers, f"{family}ImageProcessor")()
    processor.save_pretrained(tmp_path)
    expected = processor(Image.new("RGB", (50, 40), (230, 120, 20)), return_tensors="pt")["pixel_values"]
    own = Backbone.find(str(tmp_path)).preprocessing
    photo = torch.tensor([230, 120, 20]).div(255)[None, :, None, None].expand(1, 3, own.size, own.size)
    given = Features(torch.nn.Flatten(), own)(photo).view_as(expected)
    torch.testing.assert_close(given[..., 99, 99], expected[..., 99, 99])
    assert own.size == expected.shape[-1]


@pytest.mark.parametrize("both", [False, True])
def test_a_joint_processors_settings_are_read_and_pinned(tmp_path, both):
    save_transformers(tmp_path, processor=both)
    before, stored = Backbone.find(str(tmp_path)), Backbone.find(str(tmp_path), version=1).pin()
    processor = transformers.ViTImageProcessor(size={"height": 24, "width": 24}, image_mean=[0.1] * 3)
    (tmp_path / "processor_config.json").write_text(f'{{"image_processor": {processor.to_json_string()}}}')
    source = Backbone.find(str(tmp_path))
    assert (source.preprocessing.size, source.preprocessing.mean) == (24, pytest.approx((0.1,) * 3))
    with pytest.raises(UserError, match="not those that it started from"):
        source.check_is(before.pin())
    source.check_is(stored)


def test_a_processor_that_does_not_resize_gets_the_networks_size(tmp_path):
    save_transformers(tmp_path)
    transformers.ViTImageProcessor(do_resize=False).save_pretrained(tmp_path)
    assert Backbone.find(str(tmp_path)).preprocessing.size == 16


@pytest.mark.parametrize(
    ("kind", "advice"), [("GatedRepoError", "hf auth login"), ("HfHubHTTPError", "Give a folder")]
)
def test_the_hubs_reason_is_passed_on(monkeypatch, kind, advice):
    error = getattr(huggingface_hub.errors, kind)(
        "401 Client Error.\n\nThe reason.", response=Mock(headers={})
    )
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=error))
    with pytest.raises(UserError, match=f"The reason.\n.*{advice}"):
        Backbone.find("some/name")


def test_attention_biases_that_eval_mode_would_cache_learn(tmp_path):
    sizes = {"hidden_sizes": [16] * 3, "num_attention_heads": [1] * 3, "depths": [1] * 3, "key_dim": [4] * 3}
    save_transformers(tmp_path, "LevitModel", image_size=16, **sizes)
    network = Pretrained(Backbone.find(str(tmp_path)), 16, 5, learn="all").backbone
    for _ in range(2):
        network(IMAGES).sum().backward()
    assert [name for name, parameter in network.named_parameters() if parameter.grad is None] == []


def test_a_masked_autoencoder_sees_every_patch(tmp_path):
    save_transformers(tmp_path, "ViTMAEModel")
    network = Backbone.find(str(tmp_path)).load()
    with torch.random.fork_rng(devices=[]):
        torch.testing.assert_close(network(IMAGES), network(IMAGES))


def edit_config(folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


@pytest.mark.parametrize("known", [False, True])
def test_code_that_comes_with_a_model_never_runs(tmp_path, known):
    save_transformers(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    edit_config(tmp_path, **own, model_type="dinov2" if known else "own", attn_implementation="own/kernel")
    if known:
        assert type(Backbone.find(str(tmp_path)).load().network) is transformers.Dinov2Model
    else:
        with pytest.raises(UserError, match="never run"):
            Backbone.find(str(tmp_path)).load()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("save", [save_timm, save_transformers])
def test_pickled_weights_are_not_read(tmp_path, save, monkeypatch):
    torch.save(save(tmp_path).state_dict(), tmp_path / "pytorch_model.bin")
    monkeypatch.setattr(torch, "load", None)
    assert Backbone.find(str(tmp_path)).load()(IMAGES).isfinite().all()
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UserError, match="Other weight files are pickles"):
        Backbone.find(str(tmp_path))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "Cannot load the backbone"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "Cannot load the backbone"),
        (
            lambda f: edit_config(f, num_hidden_layers=4, out_features=None, out_indices=None),
            "lacks 18 of its",
        ),
        (lambda f: save_transformers(f, "BertModel", vocab_size=5, **TINY), "takes no images"),
        (lambda f: edit_config(f, transformers_weights="adapter_model.bin"), "through adapter_model.bin"),
        (lambda f: (f / "adapter_config.json").write_text("{}"), "through adapter_config.json"),
        (
            lambda f: (f / "model.safetensors.index.json").write_text('{"weight_map": {"a": "a.bin"}}'),
            "through a.bin",
        ),
    ],
)
def test_a_faulty_folder_is_explained(tmp_path, spoil, message):
    save_transformers(tmp_path)
    spoil(tmp_path)
    with pytest.raises(UserError, match=message):
        Backbone.find(str(tmp_path)).load()


def test_a_name_that_cannot_be_fetched_is_explained(refused_url, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", refused_url)
    for name in ("no/such-model", "./no/such/folder"):
        with pytest.raises(UserError, match=f"{name} is not a folder, and cannot be fetched"):
            Backbone.find(name)


@pytest.mark.parametrize(("save", "package"), [(save_timm, "timm"), (save_transformers, "transformers")])
def test_a_missing_extra_is_named_with_its_command(tmp_path, monkeypatch, save, package):
    save(tmp_path)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match=f"pip install {package}\n"):
        Pretrained(Backbone.find(str(tmp_path)), 16, 5, learn="lora")


@pytest.mark.parametrize(
    ("save", "learn", "parts"),
    [
        (save_timm, "nothing", ()),
        (save_timm, "last", ("layer3.", "layer4.")),
        (save_timm, "lora", ("lora_",)),
        (save_timm, "all", ("",)),
        (save_transformers, "last", ("layer.1.", "layer.2.", "network.layernorm")),
        (save_transformers, "lora", ("lora_",)),
    ],
)
def test_what_learns_is_what_is_stored(tmp_path, save, learn, parts):
    save(tmp_path)
    source = Backbone.find(str(tmp_path))
    model = Pretrained(source, 16, 5, learn=learn, blocks=2).train()
    torch.testing.assert_close(model.backbone(IMAGES), source.load()(IMAGES))
    chosen = {
        name for name, _ in model.backbone.named_parameters("backbone") if any(p in name for p in parts)
    }
    learning = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert learning == chosen | {"neck.centre", "neck.log_length", "head.weight", "head.bias"}
    assert model.changes().keys() == learning
    assert model.is_as_published == (learn == "nothing") == (not chosen)


def test_loaded_weights_that_differ_are_stored_though_they_are_frozen(tmp_path):
    save_timm(tmp_path)
    model, name = (
        Pretrained(Backbone.find(str(tmp_path)), 16, 5, learn="nothing"),
        "backbone.network.bn1.bias",
    )
    model.load_state_dict(model.state_dict() | {name: model.state_dict()[name] + 1})
    assert [key for key in model.changes() if key.startswith("backbone")] == [name]
    assert not model.is_as_published


def test_more_blocks_than_there_are_mean_all_of_them_and_too_few_pixels_are_refused(tmp_path):
    save_transformers(tmp_path)
    two, three, four = (
        Pretrained(Backbone.find(str(tmp_path)), 16, 5, learn="last", blocks=n).changes().keys()
        for n in (2, 3, 4)
    )
    assert two < three == four
    with pytest.raises(UserError, match="cannot take images of 4 pixels"):
        Pretrained(Backbone.find(str(tmp_path)), 4, 5, learn="last")
