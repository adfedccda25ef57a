import shutil

import pytest
from PIL import Image

from maml.data import load_folder, load_image_folder

pytestmark = pytest.mark.usefixtures("cache")

LOADERS = {
    "tasks": lambda root: load_folder(root, ways=2, shots=1, queries=1, size=4),
    "samples": lambda root: load_image_folder(root, size=8, channels=1),
}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_class_folder_without_images_is_named(tmp_path, caplog, kind, zipped):
    root = tmp_path / "images"
    for shade in range(30):
        (root / f"all/{shade % 6}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), shade).save(root / f"all/{shade % 6}/{shade}.png")
    for name in ("café/inner", "littered", ".git", "__MACOSX"):
        (root / "all" / name).mkdir(parents=True)
    (root / "all/littered/.DS_Store").touch()

    LOADERS[kind](shutil.make_archive(root, "zip", root) if zipped else root)
    (warning,) = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert warning.endswith("as they hold no images:\n  all/café\n  all/littered")
