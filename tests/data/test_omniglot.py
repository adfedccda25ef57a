import hashlib
import io
import os
import random
import re
import shutil
import zipfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

from maml import UserError
from maml.data import load_omniglot
from maml.data.io.files import open_files
from maml.data.sets import omniglot
from maml.data.sets.omniglot import PARTS, URL

BACKGROUND, EVALUATION = "images_background", "images_evaluation"
FIRST = f"{BACKGROUND}/Old_(script)/character00/00.png"


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def drawing(character, index):
    """A 1-bit page with a bar whose place and length tell the character and the drawing."""
    page = Image.new("1", (105, 105), 1)
    page.paste(0, (10, 10 + 11 * character, 40 + 20 * index, 19 + 11 * character))
    return png(page)


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


def write(folder, parts, packed=(BACKGROUND, EVALUATION)):
    for part, files in parts.items():
        for name, content in ({f"{part}.zip": zipped(files)} if part in packed else files).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    return folder


def load(root):
    return load_omniglot(root, ways=2, shots=1, queries=2)


def contents(tasks):
    splits = (tasks.train, tasks.validation, tasks.test)
    return [split.examples[torch.stack(split.members)].numpy() for split in splits]


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


@pytest.fixture
def parts(monkeypatch, cache):
    """The files of an Omniglot of 8 characters and 3 drawings, which the loader is told to expect."""
    parts = {
        part: {f"{part}/{alphabet}/character{c:02}/{i:02}.png": drawing(c, i) for c in span for i in range(3)}
        for part, alphabet, span in [(BACKGROUND, "Old_(script)", range(5)), (EVALUATION, "Né", range(5, 8))]
    }
    published = {
        name: (len(files) // 3, hashlib.md5(zipped(files)).hexdigest()) for name, files in parts.items()
    }
    monkeypatch.setattr(omniglot, "PARTS", published)
    monkeypatch.setitem(omniglot.HELD_OUT, "characters", (2, 2))
    monkeypatch.setattr(omniglot, "DRAWINGS", 3)
    monkeypatch.delenv("MAML_DATA", raising=False)
    return parts


@pytest.fixture
def clean(parts, tmp_path):
    return contents(load(write(tmp_path / "clean", parts)))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "my data, é [1]"


@pytest.fixture
def mirror(parts, server, monkeypatch):
    server.files = {f"/{name}.zip": zipped(files) for name, files in parts.items()}
    monkeypatch.setattr(omniglot, "URL", server.url)
    return server


either_form = pytest.mark.parametrize("packed", [(BACKGROUND, EVALUATION), ()], ids=["zipped", "unpacked"])


def test_addresses_and_sums_are_torchvisions():
    from torchvision.datasets import Omniglot

    assert Omniglot.download_url_prefix == URL
    assert {name: md5 for name, (_, md5) in PARTS.items()} == Omniglot.zips_md5


def test_drawings_are_inverted_and_smoothly_resized(clean):
    images = np.concatenate(clean)[:, :, 0] / 255
    assert images.shape == (8, 3, 28, 28)
    ink = np.array([30, 50, 70]) * 9 / 105**2
    np.testing.assert_allclose(images.mean((2, 3)), np.tile(ink, (8, 1)), rtol=0.12)
    assert len(np.unique(images)) > 10


@pytest.mark.parametrize("folder", ["", "omniglot-py", "omniglot", "omniglot/omniglot-py", "omniglot/python"])
@pytest.mark.parametrize("packed", [(BACKGROUND, EVALUATION), (EVALUATION,), ()])
def test_every_layout_reads_alike_and_is_left_untouched(parts, clean, root, folder, packed):
    write(root / folder, parts, packed)
    before = snapshot(root)
    np.testing.assert_equal(contents(load(str(root))), clean)
    assert snapshot(root) == before


@either_form
def test_order_litter_and_an_extra_folder_change_nothing(parts, clean, root, packed):
    for part, files in parts.items():
        names = random.Random(0).sample(list(files), len(files))
        folder = names[0].rpartition("/")[0]
        litter = [f"{folder}/{name}" for name in (".DS_Store", "._00.png", "Thumbs.db", "notes.txt")]
        litter += [f"__MACOSX/{names[0]}", f"{folder}/.ipynb_checkpoints/00.png", "preview.png"]
        parts[part] = {f"{part}/{name}".replace("01.png", "01.PNG"): files[name] for name in names}
        parts[part] |= {f"{part}/{name}": b"litter" for name in litter[:-1]} | {f"{part}/{litter[-1]}": b""}
    np.testing.assert_equal(contents(load(write(root, parts, packed))), clean)


@pytest.mark.parametrize(
    "rename",
    [lambda name: name.replace("/", "\\"), lambda name: f"./{name}", lambda name: name.split("/", 1)[1]],
)
def test_archives_from_other_tools(parts, clean, root, rename):
    parts = {
        part: {rename(name): content for name, content in files.items()} for part, files in parts.items()
    }
    np.testing.assert_equal(contents(load(write(root, parts))), clean)


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "I;16", "transparent"])
def test_a_drawing_saved_again_reads_alike(parts, clean, root, mode):
    image = Image.open(io.BytesIO(parts[BACKGROUND][FIRST])).convert("L")
    if mode == "transparent":
        image = Image.merge("LA", [Image.new("L", image.size), image.point(lambda value: 255 - value)])
    elif mode == "I;16":
        image = Image.fromarray(np.asarray(image).astype(np.uint16) * 257)
    else:
        image = image.convert(mode)
    parts[BACKGROUND][FIRST] = png(image)
    np.testing.assert_equal(contents(load(write(root, parts))), clean)


def test_a_whole_archive_wins_over_an_interrupted_unpacking(parts, clean, root):
    write(root, parts)
    write(root, {BACKGROUND: {FIRST: b""}}, packed=())
    np.testing.assert_equal(contents(load(root)), clean)


def test_ways_to_name_the_root(parts, clean, root, monkeypatch):
    write(root, parts)
    monkeypatch.setenv("HOME", str(root.parent))
    monkeypatch.setenv("MAML_DATA", str(root))
    for name in (None, f"~/{root.name}", root / f"{BACKGROUND}.zip"):
        np.testing.assert_equal(contents(load(name)), clean)


def test_a_root_that_is_a_file_is_refused(parts, root):
    root.touch()
    with pytest.raises(UserError, match="is a file"):
        load(root)


@either_form
def test_the_cache_is_used_until_a_source_changes(parts, clean, root, packed, monkeypatch):
    load(write(root, parts, packed))
    monkeypatch.setattr(omniglot, "_decode", decode := Mock(wraps=omniglot._decode))
    np.testing.assert_equal(contents(load(root)), clean)
    decode.assert_not_called()

    parts[BACKGROUND][FIRST] = png(Image.new("1", (105, 105), 0))
    write(root, {BACKGROUND: parts[BACKGROUND]}, packed)
    assert load(root).train.examples[0].min() == 255
    assert decode.call_count == 1


@either_form
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda files: files.pop(FIRST), "character00 has 2 drawings, not 3"),
        (lambda files: files.update({FIRST + " (1).png": files[FIRST]}), "character00 has 4 drawings"),
        (lambda files: [files.popitem() for _ in range(3)], "has 4 characters .*, not 5"),
        (lambda files: files.update({FIRST: b""}), "00.png cannot be used as a PNG"),
        (lambda files: files.update({FIRST: files[FIRST][:50]}), "00.png cannot be used"),
        (lambda files: files.update({FIRST: png(Image.new("1", (28, 28)))}), "28x28 pixels, not 105x105"),
    ],
)
def test_a_bad_copy_is_named_and_left_alone(parts, mirror, root, cache, packed, damage, cause):
    damage(parts[BACKGROUND])
    before = snapshot(write(root, parts, packed))
    with pytest.raises(UserError, match=f"(?s){BACKGROUND}.* is incomplete or damaged.*{cause}"):
        load(root)
    assert snapshot(root) == before
    assert not mirror.requests
    assert not list(cache.rglob("*.npy"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda whole: whole[: len(whole) // 2], "cannot be read as a zip"),
        (lambda whole: b"<!DOCTYPE html>", "cannot be read as a zip"),
        (lambda whole: whole.replace(b"IDAT", b"IDAX", 1), "Bad CRC"),
    ],
)
def test_a_damaged_archive_is_named(parts, root, damage, cause):
    path = write(root, parts) / f"{EVALUATION}.zip"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=f"(?s){EVALUATION}.zip is incomplete or damaged.*{cause}"):
        load(root)


@pytest.mark.parametrize(
    ("target", "cause"), [("gone.png", "cannot be read"), ("..", "folder that contains")]
)
def test_a_bad_link_is_named(parts, root, target, cause):
    link = write(root, parts, packed=()) / FIRST
    link.unlink()
    link.symlink_to(target)
    with pytest.raises(UserError, match=f"00.png .*{cause}"):
        load(root)


def test_a_character_in_both_parts_is_refused(parts, root):
    write(root, parts, packed=())
    shutil.rmtree(root / EVALUATION / "Né" / "character05")
    shutil.copytree((root / FIRST).parent, root / EVALUATION / "Old_(script)" / "character00")
    with pytest.raises(UserError, match=r"both hold Old_\(script\)/character00"):
        load(root)


def test_downloads_once_to_the_cache_folder_by_default(clean, mirror, cache):
    for _ in range(2):
        np.testing.assert_equal(contents(load(None)), clean)
    assert mirror.requests == [f"/{BACKGROUND}.zip", f"/{EVALUATION}.zip"]
    assert sorted(os.listdir(cache / "omniglot-py")) == [f"{BACKGROUND}.zip", f"{EVALUATION}.zip"]


def test_only_the_missing_part_is_downloaded(parts, clean, mirror, root):
    write(root, {BACKGROUND: parts[BACKGROUND]}, packed=())
    np.testing.assert_equal(contents(load(root)), clean)
    assert mirror.requests == [f"/{EVALUATION}.zip"]
    assert (root / "omniglot-py" / f"{EVALUATION}.zip").is_file()


def test_a_read_only_root_downloads_to_the_cache_and_says_so(clean, mirror, root, monkeypatch, caplog):
    root.mkdir()
    # Permission bits would not stop a test that runs as the superuser.
    monkeypatch.setattr(os, "access", lambda path, mode: path != root)
    for _ in range(2):
        np.testing.assert_equal(contents(load(root)), clean)
    assert len(mirror.requests) == 2
    assert not list(root.iterdir())
    assert "read-only" in caplog.text


@pytest.mark.parametrize("fault", ["cut", "corrupt"])
def test_a_failed_download_does_not_spoil_the_next(clean, mirror, root, fault):
    mirror.fault = fault
    with pytest.raises(UserError, match="Could not download"):
        load(root)
    mirror.fault = None
    np.testing.assert_equal(contents(load(root)), clean)


def test_no_network_and_no_copy_gives_the_ways_on(cache, root):
    with pytest.raises(UserError) as caught:
        load(root)
    for advice in (str(root), f"{BACKGROUND}.zip", "MAML_DATA", "task=glyphs"):
        assert advice in str(caught.value)
    assert not any(path.is_file() for path in root.rglob("*"))


@pytest.mark.parametrize(
    ("ways", "shots", "cause"), [(101, 1, "validation split of Omniglot has only 100"), (5, 20, "only 20")]
)
def test_too_large_an_episode_is_refused_before_any_download(cache, root, ways, shots, cause):
    with pytest.raises(UserError, match=cause):
        load_omniglot(root, ways=ways, shots=shots, queries=1)


def test_a_split_by_alphabet_needs_the_published_names(parts, root):
    with pytest.raises(UserError, match="has 0 under those names"):
        load_omniglot(write(root, parts), ways=2, shots=1, queries=1, split="lake")
    with pytest.raises(UserError, match="characters, alphabets, lake"):
        load_omniglot(root, ways=2, shots=1, queries=1, split="vinyals")


def test_the_split_depends_on_names_alone(parts, root):
    tasks = load(write(root, parts))
    splits = [tasks.train.names, tasks.validation.names, tasks.test.names]
    names = {"/".join(name.split("/")[1:3]) for files in parts.values() for name in files}
    order = sorted(names, key=lambda name: hashlib.sha256(name.encode()).hexdigest())
    assert splits == [order[:4], order[4:6], order[6:]]


def test_within_an_alphabet_only_training_tasks_are_turned(parts, root, monkeypatch):
    monkeypatch.setitem(omniglot.HELD_OUT, "lake", (2, 3))
    monkeypatch.setattr(omniglot, "VALIDATION_ALPHABETS", ["Other"])
    files = parts[BACKGROUND]
    parts[BACKGROUND] = {re.sub(r"Old_\(script\)(?=/character0[34])", "Other", n): files[n] for n in files}
    tasks = load_omniglot(write(root, parts), ways=2, shots=1, queries=2, split="lake", within_alphabet=True)
    assert tasks.label == "omniglot (Lake split, within one alphabet)"
    for sampler in (tasks.train, tasks.validation, tasks.test):
        images = sampler.sample(20, torch.Generator().manual_seed(0)).query[0].flatten(0, 1)
        upright = ((255 * images).round()[:, None] == sampler.examples).flatten(2).all(2).any(1)
        assert upright.all() == (sampler is not tasks.train)


@pytest.mark.real_data
class TestRealData:
    @pytest.fixture
    def tasks(self, real_data_root):
        return load_omniglot(real_data_root, ways=20, shots=1, queries=1)

    def test_sizes_and_ink(self, tasks):
        assert tasks.label == "omniglot"
        assert [split.shape for split in contents(tasks)] == [(n, 20, 1, 28, 28) for n in (1100, 100, 423)]
        assert tasks.train.examples.numpy().mean() / 255 == pytest.approx(0.084, abs=0.002)

    def test_the_split_never_changes(self, tasks):
        # Another split would put the training characters of a saved run into its test set.
        members = torch.stack([*tasks.train.members, *tasks.validation.members, *tasks.test.members])
        assert hashlib.sha256(str(members[:, 0].tolist()).encode()).hexdigest()[:16] == "b2f1837c5d846bc4"

    @pytest.mark.parametrize(
        ("split", "label", "characters", "alphabets", "shared"),
        [
            ("alphabets", "alphabet split", [1028, 172, 423], [33, 5, 13], {"Gurmukhi"}),
            ("lake", "Lake split", [792, 172, 659], [25, 5, 20], set()),
        ],
    )
    def test_splits_by_alphabet(self, real_data_root, split, label, characters, alphabets, shared):
        tasks = load_omniglot(real_data_root, ways=20, shots=1, queries=1, split=split)
        found = [sampler.names for sampler in (tasks.train, tasks.validation, tasks.test)]
        train, validation, test = ({name.split("/")[0] for name in part} for part in found)
        assert tasks.label == f"omniglot ({label})"
        assert list(map(len, found)) == characters
        assert [len(train), len(validation), len(test)] == alphabets
        assert (train & test, validation & (train | test)) == (shared, set())
        assert found[2][0] == ("Gurmukhi/character42" if shared else "Angelic/character01")

    def test_a_published_file_is_read_as_the_sampler_gives_it(self, tasks, real_data_root):
        with open_files(next(Path(real_data_root).rglob(f"{BACKGROUND}.zip"))) as files:
            first = files[min(files)]()
        assert torch.equal(tasks.image_format.read(first), tasks.train.examples[0].float() / 255)

    def test_sampled_splits_share_no_image_in_any_rotation(self, tasks):
        def seen(sampler):
            images = sampler.sample(200, torch.Generator().manual_seed(0)).query[0].flatten(0, 1)
            return {image.tobytes() for turns in range(4) for image in images.rot90(turns, (2, 3)).numpy()}

        train, validation, test = seen(tasks.train), seen(tasks.validation), seen(tasks.test)
        assert len(train | validation | test) == len(train) + len(validation) + len(test)
