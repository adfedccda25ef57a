"""The ``maml`` command: picks a subcommand, and shows a user's mistake without a traceback."""

import importlib
import os
import sys
from collections.abc import Sequence

from maml.app.config.sizes import explain_memory
from maml.errors import Stopped, UserError
from maml.validation import suggest

# Each is a module of `maml.app.commands` with a ``main(arguments)``, imported only when it is called.
# That may return an exit status. Each has a ``HELP`` too, but for train, whose help is Hydra's.
_COMMANDS = {
    "train": "meta-train a model or train a GAN, then test it",
    "evaluate": "test a run or a sweep again, with other shots, steps or data",
    "predict": "label images from a few labelled ones, with a run or a pretrained backbone",
    "export": "write that classifier as ONNX or as a torch.export program",
    "sample": "draw samples from a GAN run's generator",
    "hessian": "measure a run's curvature: top eigenvalues, trace and spectrum",
    "doctor": "show what this machine's kernels can and cannot do, and how fast",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run ``maml ARGUMENTS`` and return its exit status."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        commands = "\n".join(f"  {name:<10}{purpose}" for name, purpose in _COMMANDS.items())
        print(f"Usage: maml COMMAND [KEY=VALUE ...]\n\n{commands}\n\nmaml COMMAND --help says more.")
        return 0
    try:
        if command not in _COMMANDS:
            raise UserError(f"There is no command {command!r}. {suggest(command, _COMMANDS)}")
        module = importlib.import_module(f"maml.app.commands.{command}")
        if command != "train" and ("-h" in rest or "--help" in rest):
            print(module.HELP)
            return 0
        return module.main(rest) or 0
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        try:
            print(flush=True)
        except BrokenPipeError:  # As after `| head`. Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        raise
    except Stopped as stop:  # The run has said how to go on.
        return 128 + stop.signal
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except (MemoryError, RuntimeError) as error:
        if (explanation := explain_memory(error)) is None:
            raise
        print(f"Error: {explanation}", file=sys.stderr)
        return 2
