"""In a checkout, ``maml.configs`` is the folder ``configs`` beside the package.

The wheel holds that folder as ``maml/configs``, which Python imports in preference to this file.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

_spec = spec_from_file_location(__name__, Path(__file__).resolve().parents[1] / "configs" / "__init__.py")
assert _spec is not None
sys.modules[__name__] = module_from_spec(_spec)
