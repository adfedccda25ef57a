import io
import os
import time
import unicodedata
import zipfile
from unittest.mock import Mock

import pytest
import torch
from PIL import Image

from maml import UserError
from maml.data import load_image_folder

pytestmark = pytest.mark.usefixtures("cache")


def image(shade, size=(9, 6), format="PNG"):
    Image.new("L", size, shade).save(file := io.BytesIO(), format)
    return file.getvalue()


CLASSES = ("007", "café", "猫")
FILES = {f"{CLASSES[shade % 3]}/{shade}.png": image(shade) for shade in range(30)}


def folder(path, files):
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    return path


def archive(path, files):
    with zipfile.ZipFile(path := path.with_suffix(".zip"), "w", zipfile.ZIP_DEFLATED) as packed:
        for name, data in files.items():
            packed.writestr(name, data)
    return path


def contents(root):
    """The classes, and each split's sorted (shade, label) pairs."""
    samples, splits = load_image_folder(root, size=4, channels=3), []
    for split in (samples.train, samples.validation, samples.test):
        images, labels = split.sample(split.size, torch.Generator())
        assert images.shape[1:] == samples.shape == (3, 4, 4)
        shades = ((images.mean((1, 2, 3)) + 1) * 127.5).round().int()
        splits.append(sorted(zip(shades.tolist(), labels.tolist(), strict=True)))
    return samples.classes, splits


@pytest.fixture
def clean(tmp_path):
    return contents(folder(tmp_path / "clean", FILES))


def test_every_image_is_in_one_split_with_its_class(clean):
    classes, (train, validation, test) = clean
    assert classes == CLASSES
    assert sorted(train + validation + test) == [(shade, shade % 3) for shade in range(30)]
    assert sorted(label for _, label in test) == [0, 1, 2]


@pytest.mark.parametrize("pack", [folder, archive])
def test_wrapping_order_litter_and_accents_change_nothing(tmp_path, clean, pack, caplog):
    files = {unicodedata.normalize("NFD", f"My photos/all/{name}"): FILES[name] for name in reversed(FILES)}
    litter = (".DS_Store", "__MACOSX/007/._0.png", "My photos/all/007/Thumbs.db", "My photos/.cache/1.png")
    assert contents(pack(tmp_path / "messy", files | dict.fromkeys(litter, b"x"))) == clean
    assert not caplog.records


@pytest.mark.parametrize("spell", [lambda name: name.replace("/", "\\"), "./{}".format, "../a/{}".format])
def test_an_archives_way_with_paths_changes_nothing(tmp_path, clean, spell):
    assert contents(archive(tmp_path / "a", {spell(name): data for name, data in FILES.items()})) == clean
    assert {path.name for path in tmp_path.iterdir()} == {"a.zip", "cache", "clean"}


def test_utf8_names_that_an_archive_does_not_declare(tmp_path, clean):
    class Undeclared(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode(), self.flag_bits & ~0x800  # The flag that declares UTF-8.

    path = archive(tmp_path / "mac", {Undeclared(name): data for name, data in FILES.items()})
    with zipfile.ZipFile(path) as packed:
        assert set(packed.namelist()) != set(FILES)
    assert contents(path) == clean


@pytest.mark.parametrize(
    ("names", "classes", "warning"),
    [
        (["a.PNG", "b.Jpeg", "c.tif"], (), ""),
        (["x/a.png", "x/b.png", "x/c.png"], (), ""),
        (["x/1/a.png", "x/2/a.png", "y/a.png"], ("x", "y"), ""),
        (["train/x/a.png", "train/y/a.png", "Test/x/a.png"], ("x", "y"), "pooled"),
        (["x/a.png", "y/a.png", "loose.png"], (), "loose.png"),
        (["a.png", "b.png", "c.png", "notes.txt"], (), "Left out 1 of the 4"),
    ],
)
def test_layouts(tmp_path, names, classes, warning, caplog):
    files = {name: image(shade, (5 + shade, 20), "BMP") for shade, name in enumerate(names)}
    found, splits = contents(folder(tmp_path / "a", files))
    assert (found, sorted(shade for ((shade, _),) in splits)) == (classes, [0, 1, 2])
    assert warning in caplog.text
    assert bool(warning) == bool(caplog.text)


@pytest.mark.parametrize("pack", [folder, archive])
def test_unreadable_images_are_counted_and_named(tmp_path, cache, pack):
    bad = {f"猫/bad{index:02}.jpg": b"x" * index for index in range(12)}
    with pytest.raises(
        UserError, match=r"(?s)12 of the 42 .*猫/bad00.jpg: the file is empty.*2 more.*Remove"
    ):
        contents(pack(tmp_path / "a", FILES | bad))
    assert {path.suffix for path in (cache / "decoded").iterdir()} <= {".lock"}


@pytest.mark.parametrize("pack", [folder, archive])
def test_a_file_past_the_limit_is_refused(tmp_path, pack, monkeypatch):
    monkeypatch.setattr("maml.data.io.files.MAX_BYTES", 1000)
    with pytest.raises(UserError, match=r"big.png: it has 1,001 bytes, over the limit of 1,000"):
        contents(pack(tmp_path / "a", FILES | {"007/big.png": bytes(1001)}))


def test_an_archive_past_the_limit_is_refused(tmp_path, monkeypatch, clean):
    monkeypatch.setattr("maml.data.io.files.MAX_UNPACKED_BYTES", 100)
    assert contents(archive(tmp_path / "large", FILES)) == clean
    with pytest.raises(UserError, match="unpacks to 1,000,000 bytes"):
        contents(archive(tmp_path / "hollow", {"a.png": bytes(1_000_000)}))


def test_a_source_that_will_not_do_is_named(tmp_path):
    for root, cause in [
        (None, "Set data.root"),
        (tmp_path / "gone", "does not exist"),
        (folder(tmp_path / "text", {"a.txt": b""}), r"(?s)no images.*a.txt"),
        (tmp_path / "text" / "a.txt", "zip archive"),
        (folder(tmp_path / "two", {"a.png": image(0), "b.png": image(0)}), "2 of the 3"),
        (archive(tmp_path / "twice", {"a.png": b"", "./a.png": b""}), "two files named a.png"),
    ]:
        with pytest.raises(UserError, match=cause):
            contents(root)
    for size, channels in [(0, 1), (10**6, 1), (8, 2), (8.0, 1)]:
        with pytest.raises(UserError, match=r"^(size|channels)"):
            load_image_folder(tmp_path, size=size, channels=channels)


def test_the_cache_is_used_until_a_file_changes(tmp_path, clean, monkeypatch):
    monkeypatch.setattr(Image, "open", decode := Mock(wraps=Image.open))
    root = tmp_path / "clean"
    assert contents(root) == clean
    decode.assert_not_called()
    (root / "007/0.png").write_bytes(image(200))
    os.utime(root / "007/0.png", (0, 0))
    assert any((200, 0) in split for split in contents(root)[1])
    decode.assert_called()
    (root / "007/0.png").unlink()
    assert sum(map(len, contents(root)[1])) == 29


@pytest.mark.skipif(os.name == "nt", reason="Windows reports no change time.")
def test_an_image_of_the_same_size_and_date_is_decoded_again(tmp_path):
    for shade in (10, 200):
        Image.new("L", (4, 4), shade).save(tmp_path / "new.bmp")
        (root := tmp_path / "images").mkdir(exist_ok=True)
        for name in ("a.bmp", "b.bmp", "c.bmp"):
            (root / name).write_bytes((tmp_path / "new.bmp").read_bytes())
            os.utime(root / name, (1e9, 1e9))
        assert contents(root)[1] == [[(shade, 0)]] * 3
        time.sleep(0.02)  # A file system's clock ticks coarsely.
