"""Write a classifier as ONNX or as a ``torch.export`` program, and check what was written."""

import io
import json
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from maml.app.output import check_output, writing
from maml.app.prediction.classifier import Classifier
from maml.atomic import atomic_write
from maml.errors import UserError
from maml.extras import require
from maml.functional.weights import copy_module
from maml.training.storage.run_folder import replace_text

_INPUT, _OUTPUT = "images", "logits"
# Of the largest logit. Other kernels round differently.
_TOLERANCE = 1e-2

log = logging.getLogger(__name__)


def check_export(path: Path) -> None:
    """Before the work."""
    suffix = path.suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        raise UserError(f"output must be a .onnx or a .pt2 file, not {path}.")
    check_output(path, suffix)
    for package in ("onnx", "onnxscript", "onnxruntime") if suffix == ".onnx" else ():
        require(package, "onnx", "Exporting to ONNX")


def export(classifier: Classifier, path: Path) -> Path:
    """Returns the description beside ``path``. Nothing is written unless it gives the module's logits."""
    module, examples = copy_module(classifier.module).cpu().requires_grad_(False), classifier.examples
    logged_above = logging.root.manager.disable
    try:
        # The exporters warn of their own insides. What they made is checked afterwards.
        logging.disable(logging.WARNING)
        with warnings.catch_warnings(action="ignore"):
            batch = ({0: torch.export.Dim("batch")},)
            program = torch.export.export(module, (examples[:2].clone(),), dynamic_shapes=batch)
            content, run = _as_onnx(program) if path.suffix.lower() == ".onnx" else _as_pt2(program)
        alone, together = run(examples[:1]), run(examples)
    except MemoryError:
        raise
    except Exception as error:  # The exporters raise nearly anything at a model that they cannot follow.
        cause = next(filter(None, str(error.__cause__ or error).splitlines()), type(error).__name__)
        raise UserError(f"PyTorch cannot export this model as {path.suffix}: {cause}") from error
    finally:
        logging.disable(logged_above)
    with torch.no_grad():
        expected = module(examples)
    for found, fault in ((together, "gives other logits"), (alone, "depends on an image's batch")):
        if not (found - expected[: len(found)]).abs().max() <= _TOLERANCE * expected.abs().max():
            raise UserError(f"The exported model {fault}, so it is not written.")
    description = path.with_name(f"{path.name}.json")
    with writing(path), atomic_write(path) as file:
        file.write(content)
        replace_text(description, json.dumps(_describe(classifier), indent=2))
    if classifier.transform:
        log.warning("The run's data.transform is not a part of the file. Apply it to each image first.")
    return description


def _as_onnx(program: Any) -> tuple[bytes, Callable[[Tensor], Tensor]]:
    made = torch.onnx.export(
        program, input_names=[_INPUT], output_names=[_OUTPUT], dynamic_shapes=({0: "batch"},), verbose=False
    )
    assert made is not None
    # The exporter notes each node's source file, which would give away this machine's paths.
    for node in made.model.graph.all_nodes():
        node.metadata_props.clear()
    content = made.model_proto.SerializeToString()
    runtime = require("onnxruntime", "onnx", "Exporting to ONNX")
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda images: torch.from_numpy(session.run(None, {_INPUT: images.numpy()})[0])


def _as_pt2(program: Any) -> tuple[bytes, Callable[[Tensor], Tensor]]:
    program.example_inputs = None  # They are the user's images.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names this machine's paths.
    content = io.BytesIO()
    torch.export.save(program, content)
    return content.getvalue(), torch.export.load(io.BytesIO(content.getvalue())).module()


def _describe(classifier: Classifier) -> dict[str, Any]:
    form = classifier.image_format
    return {
        "labels": classifier.classes,
        "input": {
            "name": _INPUT,
            "dtype": "float32",
            "shape": ["batch", form.channels, form.size, form.size],
        },
        "output": {"name": _OUTPUT, "shape": ["batch", len(classifier.classes)]},
        # In order. Any mean and standard deviation are inside the model.
        "preprocessing": {
            "exif_transpose": True,
            "background": "white",
            "mode": "RGB" if form.channels == 3 else "L",
            "crop": "central square",
            "size": form.size,
            "resample": "lanczos",
            "invert": form.invert,
            "divide_by": 255,
            "transform": classifier.transform,
        },
    }
