"""``maml train``."""

from collections.abc import Sequence

from maml.app.launch import launch
from maml.app.runs import train


def main(arguments: Sequence[str]) -> None:
    launch("train", train, arguments)
