from scripts.wheel_check import missing_files


def test_a_package_or_config_that_the_wheel_lacks_is_named(tmp_path):
    for name in (
        "maml/a.py",
        "maml/new/b.py",
        "maml/__pycache__/a.pyc",
        "configs/c.yaml",
        "configs/x/d.yaml",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    missing = missing_files(tmp_path, ["maml/a.py", "maml/configs/c.yaml"])
    assert missing == ["maml/configs/x/d.yaml", "maml/new/b.py", "maml/py.typed"]
