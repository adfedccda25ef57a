"""The same as ``maml hessian``."""

import sys

from maml.app.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["hessian", *sys.argv[1:]]))
