import re
from pathlib import Path

import maml


def test_one_module_holds_what_is_private_to_hydra():
    private = re.compile(r"hydra\._internal|\b_(return_value|instances|resolvers|get_header_dict)\b")
    files = Path(maml.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text("utf-8"))] == ["hydra_private.py"]
