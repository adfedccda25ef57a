"""What torchrun tells a process through the environment."""

import os

from maml.errors import UserError


def process_count() -> int:
    """How many it has started. Some clusters set WORLD_SIZE for every job, so that counts only with RANK."""
    if "RANK" not in os.environ:
        return 1
    count = os.environ.get("WORLD_SIZE", "1")
    if not count.isdecimal() or int(count) < 1:
        raise UserError(f"The environment's WORLD_SIZE must be a number of processes, not {count!r}.")
    return int(count)


def is_first_process() -> bool:
    return process_count() == 1 or os.environ["RANK"] == "0"


def local_place() -> tuple[int, int]:
    """This process's rank among those of its machine, and their number."""
    if "LOCAL_RANK" not in os.environ:
        return 0, 1
    rank, count = os.environ["LOCAL_RANK"], os.environ.get("LOCAL_WORLD_SIZE", "1")
    if not (rank.isdecimal() and count.isdecimal()):
        raise UserError(f"LOCAL_RANK and LOCAL_WORLD_SIZE must be whole numbers, not {rank!r} and {count!r}.")
    return int(rank), max(int(count), int(rank) + 1)
