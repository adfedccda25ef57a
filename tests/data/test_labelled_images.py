import io
import os
import pickle
import unicodedata
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from maml import UserError
from maml.data import load_cifar_fs, load_folder, load_mini_imagenet
from maml.data.sets.few_shot_sets import CIFAR_FS, MINI_IMAGENET

pytestmark = pytest.mark.usefixtures("cache")

SPLITS = {"train": ["007", "7", "train"], "val": ["NA", "café au lait"], "test": ["猫", "test"]}
NAMES = [name for names in SPLITS.values() for name in names]
# The red of an image tells its class, and the green which of the three it is.
IMAGES = [(split, name, NAMES.index(name), i) for split in SPLITS for name in SPLITS[split] for i in range(3)]
EXPECTED = [[[(NAMES.index(name), i) for i in range(3)] for name in sorted(SPLITS[key])] for key in SPLITS]


def pixels(number, index):
    return np.full((4, 4, 3), (number, index, 0), np.uint8)


def png(number, index):
    file = io.BytesIO()
    Image.fromarray(pixels(number, index)).save(file, "PNG")
    return file.getvalue()


def write(root, files):
    files = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    root.parent.mkdir(parents=True, exist_ok=True)
    if root.suffix == ".zip":
        with zipfile.ZipFile(root, "w") as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return root
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def images(pattern):
    return {pattern.format(split=s, name=name, file=f"{n}-{i}.png"): png(n, i) for s, name, n, i in IMAGES}


def table(split, heading="filename,label", row="{file},{name}"):
    rows = [row.format(file=f"{n}-{i}.png", id=f"{n}-{i}", name=name, split=s) for s, name, n, i in IMAGES]
    chosen = [row for row, image in zip(rows, IMAGES, strict=True) if split in (image[0], None)]
    return "\n".join([heading, *reversed(chosen), ""])


def tables(save=str, **form):
    return images("images/{file}") | {f"{split}.csv": save(table(split, **form)) for split in SPLITS}


def lists(save=str, line="{}"):
    texts = {split: "".join(line.format(name) + "\n" for name in names) for split, names in SPLITS.items()}
    return images("data/{name}/{file}") | {f"splits/mine/{key}.txt": save(texts[key]) for key in SPLITS}


def arrays(split):
    return np.stack([pixels(n, i) for s, _, n, i in IMAGES if s == split])


def cache_pickles(start="set"):
    def contents(split):
        rows = {name: [3 * place + i for i in range(3)] for place, name in enumerate(SPLITS[split])}
        return pickle.dumps({"image_data": arrays(split), "class_dict": rows})

    return {f"{start}-cache-{split.replace('val', 'validation')}.pkl": contents(split) for split in SPLITS}


def metaoptnet_pickles():
    def contents(split):
        labels = [n for s, _, n, _ in IMAGES if s == split]
        numbers = {name: NAMES.index(name) for name in SPLITS[split]}
        return pickle.dumps({"data": arrays(split), "labels": labels, "catname2label": numbers}, protocol=2)

    ends = {"train_phase_train": "train", "train_phase_val": "train", "val": "val", "test": "test"}
    return {f"set_category_split_{end}.pickle": contents(split) for end, split in ends.items()}


def plain(classes, each=2, folder="{}"):
    return {f"{folder.format(n)}/c{n}/{i}.png": png(n, i) for n in range(classes) for i in range(each)}


def load(root, **options):
    return load_folder(root, **{"ways": 2, "shots": 1, "queries": 1, "size": 4, **options})


def contents(tasks):
    return [
        [[tuple(split.examples[row, :2, 0, 0].tolist()) for row in rows.tolist()] for rows in split.members]
        for split in (tasks.train, tasks.validation, tasks.test)
    ]


def drawn_classes(tasks):
    splits = (tasks.train, tasks.validation, tasks.test)
    draws = (split.sample(300, torch.Generator().manual_seed(0)).query[0] for split in splits)
    return [set((255 * inputs[:, :, 0, 0, 0]).round().int().flatten().tolist()) for inputs in draws]


LAYOUTS = {
    "split folders": images("{split}/{name}/{file}"),
    "split folders with a level more": images("Meta_{split}/images/{name}/more/{file}"),
    "decomposed names": {unicodedata.normalize("NFD", name): data for name, data in lists().items()},
    "lists": lists(),
    "lists over split folders": {n: data for n, data in lists().items() if n.endswith(".txt")}
    | images("{split}/{name}/{file}"),
    "tables": tables(),
    "tables after sorting": {n: data for n, data in tables().items() if n.endswith(".csv")}
    | images("{split}/{name}/{file}"),
    "one table": images("{file}") | {"labels.csv": table(None, "Split,File,Class", "{split},{file},{name}")},
    "lists of paths": images("{name}/{file}") | {f"{s}.txt": table(s, "", "{name}/{file}") for s in SPLITS},
    "cache pickles": cache_pickles(),
    "MetaOptNet pickles": metaoptnet_pickles(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "inside"), [("é [1]", ""), ("a", "deeper/"), ("a.zip", ""), ("a.zip", "b/")]
)
def test_every_layout_gives_the_same_classes(tmp_path, layout, name, inside):
    litter = {".DS_Store": "x", "__MACOSX/._a.png": "x", "train/Thumbs.db": "x"}
    root = write(tmp_path / name, {inside + key: data for key, data in (LAYOUTS[layout] | litter).items()})
    assert contents(load(root)) == contents(load(root)) == EXPECTED


def test_a_folder_that_holds_the_archive_will_do(tmp_path):
    assert contents(load(write(tmp_path / "held" / "a.zip", lists()).parent)) == EXPECTED


SAVED = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "title": lambda text: f"My labels, version 2\n\n{text}",
    "empty rows": lambda text: text.replace("\n", "\n\n,,\n"),
    "empty columns": lambda text: text.replace("\n", ",,\n"),
    "semicolons": lambda text: "sep=;\n" + text.replace(",", ";").replace("\n", ";\n"),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", " , ").replace("\n", " \n "),
    "quotes": lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines()),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("layout", [tables, lists])
def test_text_however_saved_reads_alike(tmp_path, layout, way):
    assert contents(load(write(tmp_path / "a.zip", layout(SAVED[way])))) == EXPECTED


@pytest.mark.parametrize(
    "files",
    [
        tables(heading="LABEL,Notes,File Name", row="{name},x,{file}"),
        tables(row=r"C:\Users\me\images\{file},{name}"),
        tables(lambda text: text.replace(".png", ".PNG")),
        tables(heading="id,breed", row="{id},{name}"),
        tables(heading="Bild;Art", row="{file};{name}"),
        tables(heading=""),
        tables(heading="", row='{file} "{name}"'),
        lists(line=".\\data\\{}\\"),
        lists(lambda text: "Class\n" + text.upper()),
    ],
)
def test_other_columns_and_paths_read_alike(tmp_path, files):
    assert contents(load(write(tmp_path / "a.zip", files))) == EXPECTED


def changed(files, name, old, new):
    assert old in files[name]
    return files | {name: files[name].replace(old, new)}


def repickled(**fields):
    return cache_pickles() | {"set-cache-test.pkl": pickle.dumps(fields)}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (lists() | {"data/7/bad.jpg": "x"}, r"1 of the 22 images.*data/7/bad.jpg.*Remove"),
        (lists() | {"data/one/a.png": png(9, 9), "splits/mine/val.txt": "NA\none"}, "one: 1.*min_examples"),
        (changed(lists(), "splits/mine/val.txt", "NA", "007"), "1 of its 6 classes.*007: train and val"),
        (images("train/{name}/{file}") | images("test/{name}/{file}"), "7 of its 7 classes.*resplit"),
        (changed(lists(), "splits/mine/train.txt", "train", "tram"), "train.txt, line 3: tram"),
        (changed(lists(), "splits/mine/train.txt", "007", "0007"), "train.txt, line 1: 0007"),
        (lists() | images("copy/{name}/{file}"), "may be copy/.* or data/"),
        (lists() | {"splits/b/train.txt": "7", "splits/b/test.txt": "NA"}, "2 sets of split files"),
        (changed(tables(), "val.csv", "3-0.png", "3-9.png"), "1 of the 21 rows.*val.csv, row 7: 3-9.png"),
        (changed(tables(), "val.csv", "3-0.png", "0-0.png"), "second label or split"),
        (changed(tables(), "val.csv", "3-0.png,NA", "3-0.png,"), "row 7, column 'label' is empty"),
        (changed(tables(), "val.csv", "3-0.png,NA", "3-0.png,N,A"), "more cells than the heading:.*row 7"),
        (changed(tables(), "val.csv", "3-1.png,NA", '3-1.png,"NA'), "row 6 leaves a quotation mark open"),
        (tables(heading="a,b,c", row="{file},{name},x"), "no heading says which is the label"),
        (tables(heading="filename", row="{file}"), "gives no labels"),
        (changed(tables(), "val.csv", "NA", "N\0A"), "NUL bytes"),
        (lists(lambda text: text.encode("utf-16-le")), "NUL bytes.*in UTF-8"),
        (tables() | {"more/3-0.png": png(0, 0)}, "fit several images"),
        (tables() | {"val.csv": b"PK\x03\x04"}, "val.csv cannot be used: it is a workbook"),
        (
            tables() | {"val.csv": "filename,label\n3-0.png,、".encode("shift_jis")},
            "val.csv.*unknown encoding",
        ),
        (images("{file}"), "Nothing divides its 21 images into classes"),
        ({"notes.txt": "x"}, "holds no images.*notes.txt"),
        (plain(3, folder="a"), "2-way tasks need 4 classes.*has 3"),
        (repickled(data=os.getcwd), "set-cache-test.pkl.*only arrays and plain values"),
        (repickled(x=1), "the keys x, and needs image_data"),
        (repickled(data=arrays("test") / 255, labels=[5] * 6), "float64"),
        (repickled(data=arrays("test"), labels=[5]), "6 images and 1 labels"),
        (repickled(image_data=arrays("test"), class_dict={"a": [6]}), "class a lists row 6"),
    ],
)
def test_a_fault_is_named(tmp_path, files, cause):
    with pytest.raises(UserError, match=f"(?s){cause}"):
        load(write(tmp_path / "a.zip", files))


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        (lists() | {"data/extra/a.png": png(9, 9)}, "data/extra/a.png"),
        (tables() | {"images/extra.png": png(9, 9)}, "images/extra.png"),
        (images("a/{split}/{name}/{file}") | {"preview.png": png(9, 9)}, "preview.png"),
        (images("{split}/{name}/{file}") | {"notes.csv": "path,label\n0-0.png,x"}, "notes.csv"),
        (changed(tables(), "val.csv", "3-0.png,NA", "3-0.png,NA\n3-0.png,NA"), "repeat an earlier row"),
        (lists(SAVED["title"]), "My labels, version 2"),
    ],
)
def test_what_is_left_out_is_named(tmp_path, caplog, files, warning):
    assert contents(load(write(tmp_path / "a.zip", files))) == EXPECTED
    assert warning in caplog.text


def test_an_image_in_two_splits_warns_on_every_load(tmp_path, caplog):
    load(write(tmp_path / "clean.zip", lists()))
    assert "more than one split" not in caplog.text
    root = write(tmp_path / "a.zip", lists() | {"data/猫/copy.png": png(0, 1)})
    load(root)
    load(root)
    assert caplog.text.count("data/007/0-1.png (train) = data/猫/copy.png (test)") == 2


@pytest.mark.parametrize(
    ("classes", "ways", "counts"),
    [
        (100, 5, [64, 16, 20]),
        (15, 5, [5, 5, 5]),
        (30, 10, [10, 10, 10]),
        (7, 2, [3, 2, 2]),
        (11, 5, [6, 6, 5]),
    ],
)
def test_a_split_is_made_where_there_is_none(tmp_path, caplog, classes, ways, counts):
    root = write(tmp_path / "a.zip", plain(classes, folder="a"))
    train, validation, test = drawn_classes(load(root, ways=ways))
    assert [len(train), len(validation), len(test)] == counts
    assert not test & (train | validation)
    assert bool(train & validation) == ("uses the training classes" in caplog.text) == (classes == 11)
    assert drawn_classes(load(root, ways=2, split_ways=ways)) == [train, validation, test]


def test_a_made_split_never_changes(tmp_path):
    assert drawn_classes(load(write(tmp_path / "a.zip", plain(7, folder="a")))) == [{1, 2, 5}, {3, 6}, {0, 4}]


@pytest.mark.parametrize("other", ["test", "val"])
def test_validation_comes_from_the_training_classes(tmp_path, other):
    files = {
        name.replace("x", "train" if int(name[3]) < 5 else other): data
        for name, data in plain(7, 2, "x").items()
    }
    train, validation, test = drawn_classes(load(write(tmp_path / "a.zip", files)))
    assert (test, train | validation, len(train), len(validation)) == ({5, 6}, set(range(5)), 3, 2)


def test_the_ways_on_work(tmp_path, caplog):
    both = plain(6, folder="train") | {f"test/c{n}/2.png": png(n, 2) for n in range(6)}
    root = write(tmp_path / "a.zip", both | {"train/tiny/0.png": png(9, 0)})
    assert sorted(map(len, drawn_classes(load(root, queries=2, resplit=True, min_examples=3)))) == [2, 2, 2]
    assert "tiny: 1" in caplog.text


def test_pickles_that_each_count_from_zero_hold_different_classes(tmp_path):
    files = {
        f"{key}.pkl": pickle.dumps({b"data": arrays(key), b"labels": np.arange(len(names)).repeat(3)})
        for key, names in SPLITS.items()
    }
    assert drawn_classes(load(write(tmp_path / "a", files))) == [{0, 1, 2}, {3, 4}, {5, 6}]


@pytest.mark.parametrize("files", [lists(), cache_pickles()], ids=["images", "pickles"])
def test_images_are_mapped_from_a_cache_that_notices_changes(tmp_path, monkeypatch, files):
    root = write(tmp_path / "a", files)
    before = sorted(root.rglob("*"))
    load(root)
    with monkeypatch.context() as patch:
        patch.setattr("maml.data.io.image_files.decode_image", None)
        patch.setattr("maml.data.own.image_pickles._Unpickler", None)
        assert isinstance(load(root).test.examples.base, np.memmap)
    assert sorted(root.rglob("*")) == before
    if "set-cache-test.pkl" in files:
        write(root, repickled(data=arrays("test") + 50, labels=[1, 1, 1, 2, 2, 2]))
    else:
        write(root, {"data/猫/new.png": png(55, 0)})
    assert 55 in drawn_classes(load(root))[2]


@pytest.mark.parametrize("channels", [1, 3])
def test_a_new_file_is_read_as_the_training_images_were(tmp_path, channels):
    file = io.BytesIO()
    Image.fromarray(np.random.RandomState(0).randint(256, size=(30, 50, 4), dtype=np.uint8)).save(file, "PNG")
    root = write(tmp_path / "a.zip", dict.fromkeys(plain(6, folder="a"), file.getvalue()))
    tasks = load(root, size=8, channels=channels)
    drawn = tasks.test.sample(1, torch.Generator()).query[0][0, 0]
    assert tasks.input_shape == (channels, 8, 8)
    assert torch.equal(drawn, tasks.image_format.read(file.getvalue()))


def published(known, pattern):
    names = [*(f"other{n}" for n in range(64)), *known.validation.split(), *known.test.split()]
    return {
        pattern.format(name=name, i=i, part=("train", "test")[i], split=known.split_of(name)): png(n, i)
        for n, name in enumerate(names)
        for i in range(2)
    }


@pytest.mark.parametrize(
    ("known", "loader"), [(CIFAR_FS, load_cifar_fs), (MINI_IMAGENET, load_mini_imagenet)]
)
@pytest.mark.parametrize("pattern", ["{name}/{i}.png", "{part}/{name}/{i}.png", "{split}/{name}/{i}.png"])
def test_a_named_set_has_its_published_split_and_owns_up_to_gaps(tmp_path, known, loader, pattern):
    tasks = loader(write(tmp_path / "a.zip", published(known, pattern)), ways=5, shots=1, queries=1)
    assert drawn_classes(tasks) == [set(range(64)), set(range(64, 80)), set(range(80, 100))]
    assert tasks.label == f"{known.name} (200 of 60,000 images)"
    assert tasks.input_shape == (3, known.size, known.size)


def test_only_a_full_copy_goes_by_the_bare_name(tmp_path, monkeypatch):
    monkeypatch.setattr("maml.data.sets.few_shot_sets.IMAGES", 200)
    files = published(CIFAR_FS, "{split}/{name}/{i}.png")
    assert load_cifar_fs(write(tmp_path / "a.zip", files), ways=5, shots=1, queries=1).label == "cifar_fs"
    moved = write(tmp_path / "b.zip", {name.replace("test/fox", "train/fox"): files[name] for name in files})
    assert load_cifar_fs(moved, ways=5, shots=1, queries=1, size=16).label == (
        "cifar_fs (65 / 16 / 19 classes; not the published split; 16x16)"
    )


@pytest.mark.parametrize(
    ("place", "files"),
    [("miniImageNet", tables()), ("sets/mini-imagenet.zip", lists()), ("", cache_pickles("mini-imagenet"))],
)
def test_a_named_set_is_found_among_others(tmp_path, monkeypatch, place, files):
    root = write(tmp_path / "data", plain(6, folder="photos") | cache_pickles("CIFAR_FS"))
    monkeypatch.setenv("MAML_DATA", str(root))
    with pytest.raises(UserError, match="holds no folder, zip archive or pickles named like mini_imagenet"):
        load_mini_imagenet(ways=2, shots=1, queries=1)
    write(root / place, files)
    for given in (None, root):
        assert contents(load_mini_imagenet(given, ways=2, shots=1, queries=1)) == EXPECTED


def test_a_named_set_may_lack_images_that_its_tables_list(tmp_path, caplog):
    files = tables()
    del files["images/0-0.png"]
    tasks = load_mini_imagenet(write(tmp_path / "a", files), ways=2, shots=1, queries=1)
    assert tasks.label == "mini_imagenet (20 of 60,000 images; 3 / 2 / 2 classes)"
    assert "0-0.png" in caplog.text


@pytest.mark.parametrize(
    ("files", "cause"),
    [(published(CIFAR_FS, "{name}/{i}.png"), "use task=cifar_fs"), (plain(9, folder="a"), "use task=folder")],
)
def test_other_data_does_not_pass_for_a_named_set(tmp_path, files, cause):
    with pytest.raises(UserError, match=cause):
        load_mini_imagenet(write(tmp_path / "a.zip", files), ways=2, shots=1, queries=1)


@pytest.mark.parametrize(("place", "start"), [("a", "CIFAR_FS"), ("cifar-fs.zip", "set")])
def test_the_other_sets_pickles_do_not_pass_either(tmp_path, place, start):
    with pytest.raises(UserError, match="use task=cifar_fs"):
        load_mini_imagenet(write(tmp_path / place, cache_pickles(start)), ways=2, shots=1, queries=1)


@pytest.mark.parametrize(("line", "taken"), [("c0", 3), ("train/c0", 2)])
def test_a_class_list_may_name_one_splits_part_of_a_class(tmp_path, line, taken):
    files = plain(4, folder="train") | {"test/c0/2.png": png(0, 2), "test.txt": "c2\nc3"}
    tasks = load(write(tmp_path / "a.zip", files | {"train.txt": f"{line}\nc1"}))
    assert contents(tasks)[0][0] == [(0, index) for index in range(taken)]
