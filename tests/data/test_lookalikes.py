"""Tables, names and images that could be read wrongly without a word."""

import io
import unicodedata
import zipfile

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from maml import UserError
from maml.app.prediction import files
from maml.data import ImageFormat
from maml.data.own.label_tables import PathFinder
from maml.data.own.labelled_images import list_labelled

GREY = ImageFormat(8, 1)


def read_support(source, image_format):
    images, labels = files.read_support(source, image_format)
    return images[:], labels


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


PNG = saved(Image.new("L", (8, 8), 9))
PETS = dict.fromkeys(
    [f"{name}/{name}{index}.png" for name in ("cat", "dog", "big fish") for index in (0, 1)], PNG
)


@pytest.fixture(params=["folder", "zip"])
def write(request, tmp_path):
    def write(files):
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            for name, data in files.items():
                archive.writestr(name, data)
            if request.param == "folder":
                archive.extractall(tmp_path / "a")
        return tmp_path / ("a.zip" if request.param == "zip" else "a")

    return write


def classes(source):
    return {split: sorted(found) for split, found in list_labelled(source, partial=False).splits.items()}


@pytest.mark.parametrize(
    ("row", "images", "found"),
    [
        ("cat/7.png", ["cat/1.png", "rejected/7.png"], []),
        ("cat/7.png", ["dog/1.png", "rejected/7.png"], []),
        ("cat/7.png", ["cat/1.png", "7.png"], []),
        ("train/cat/7.png", ["train/cat/1.png", "rejected/cat/7.png"], []),
        ("cat/7", ["cat/1.png", "dog/7.png", "eel/7.png"], []),
        ("/old/place/cat/7.png", ["new/cat/7.png", "new/dog/7.png"], ["new/cat/7.png"]),
        ("C:\\old\\7.png", ["new/7.png", "new/1.png"], ["new/7.png"]),
        ("CAT/7.PNG", ["cat/7.png", "dog/7.png"], ["cat/7.png"]),
        ("7.png", ["dog/7.png", "cat/7.png"], ["dog/7.png", "cat/7.png"]),
        ("X.png", ["a/x.png", "a/X.png"], ["a/X.png"]),
        ("a/X.png", ["a/x.png", "a/X.png", "b/a/X.png"], ["a/X.png"]),
    ],
)
def test_a_row_never_takes_the_image_of_another_folder(row, images, found):
    assert PathFinder(images).find(row) == found


@pytest.mark.parametrize("heading", ["filename,split\n", "Image,Usage\n", "file,set\n", ""])
def test_a_column_of_splits_is_not_one_of_labels(write, heading):
    rows = "".join(f"{name},{'Test' if 'dog' in name else 'train'}\n" for name in PETS)
    assert classes(write(PETS | {"a.csv": heading + rows})) == {"train": ["big fish", "cat"], "test": ["dog"]}


def test_splits_without_labels_or_folders_are_refused(write):
    with pytest.raises(UserError, match=r"a.csv gives no labels"):
        classes(write({"0.png": PNG, "1.png": PNG, "a.csv": "filename,split\n0.png,train\n1.png,test\n"}))


@pytest.mark.parametrize(
    "label", ["big\xa0fish", "big\u202ffish", "big fish\u200b", "\u200ebig fi\xadsh\xa0"]
)
def test_labels_that_look_alike_are_one_class(write, label):
    rows = "".join(f"{name},{label if 'fish0' in name else name.split('/')[0]}\n" for name in PETS)
    assert classes(write(PETS | {"a.csv": f"filename,label\n{rows}"})) == {"": ["big fish", "cat", "dog"]}


def test_a_hidden_class_is_named_and_what_programs_hide_is_not(write, caplog):
    hidden = [
        ".22 calibre/1.png",
        "cat/._1.png",
        "cat/.ipynb_checkpoints/1.png",
        "__MACOSX/1.png",
        ".DS_Store",
    ]
    source = write(PETS | dict.fromkeys(hidden, PNG))
    for read in (classes, lambda source: read_support(source, GREY)):
        caplog.clear()
        read(source)
        assert caplog.text.count("1.png") == 1
        assert ".22 calibre/1.png" in caplog.text


def test_a_label_without_an_image_stops_a_prediction(write):
    with pytest.raises(UserError, match=r"have no image:\n  eel"):
        read_support(write(PETS | {"eel/": b""}), GREY)


def test_an_empty_label_is_found_in_a_zipped_folder(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, data in (PETS | {"eel/": b"", "cat/more/": b""}).items():
            archive.writestr(f"support/{name}", data)
    with pytest.raises(UserError, match=r"1 of the labels .* have no image:\n  support/eel"):
        read_support(tmp_path / "a.zip", GREY)


def test_both_spellings_of_an_accent_are_one_label_in_a_prediction(write):
    names = ["café/1.png", unicodedata.normalize("NFD", "café/2.png"), "tea/1.png"]
    assert sorted(read_support(write(dict.fromkeys(names, PNG)), GREY)[1]) == ["café", "café", "tea"]


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("bits", [8, 10, 12])
def test_a_16_bit_file_of_fewer_bits_is_not_black(kind, bits):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    data = saved(Image.fromarray((ramp * (2**bits - 1)).round().astype(np.uint16)), kind)
    with pytest.warns(UserWarning, match="lowest 8, 10 or 12 bits"):
        np.testing.assert_allclose(GREY.read(data)[0], ramp, atol=0.005)


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_phones_photo_is_read_upright_and_pillow_is_left_as_it_was(orientation):
    upright = Image.fromarray(np.kron([[0, 80], [160, 240]], np.ones((32, 32))).astype(np.uint8)).convert(
        "RGB"
    )
    stored, exif, file = upright.rotate(90 * (orientation == 6)), Image.Exif(), io.BytesIO()
    exif[274] = orientation
    heif = pillow_heif.from_bytes("RGB", stored.size, stored.tobytes())
    heif.save(file, quality=95, exif=exif.tobytes())
    np.testing.assert_allclose(GREY.read(file.getvalue()), GREY.read(saved(upright)), atol=0.03)
    assert "HEIF" not in Image.OPEN
    with pytest.raises(UserError, match="damaged"):
        GREY.read(file.getvalue()[:200])
