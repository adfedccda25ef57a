"""Load a run's data, and refuse it if it is not what the run was trained on."""

from dataclasses import replace
from pathlib import Path

from maml.app.config.schema.run import Data, RunConfig
from maml.data.sampling.classes import ClassSampler
from maml.data.sampling.episodes import TaskSet
from maml.data.sampling.inventory import DataIndex, Inventory
from maml.data.sampling.samples import SPLITS
from maml.errors import UserError


def data_of_run(
    config: RunConfig, data: Data, earlier: Inventory | None, run: Path, *, is_other: bool = False
) -> tuple[Data, Inventory | None]:
    """``data`` for the run at ``run``, and what the run remembers of it from now on.

    Each class that ``earlier`` knows stays in the split that it had. If the user asks for another data set
    or split (``is_other``), that only loses the test classes that the run trained on.
    """
    if not has_inventory(data) or (is_other and not (earlier and isinstance(data, TaskSet))):
        return data, None
    now = DataIndex(data)
    if earlier is None or earlier == now.inventory:
        return data, now.inventory
    if now.inventory.fingerprint != earlier.fingerprint:
        if is_other:
            return _unseen(now, earlier), None
        changes = describe_changes(now.inventory, earlier)
        if not config.accept_changed_data:
            promise = ": no training class then enters a test" if isinstance(data, TaskSet) else ""
            raise UserError(
                f"The data is not what the run in {run} was trained on.{changes}\n"
                f"Check data.root. To use this data all the same, add accept_changed_data=true{promise}."
            )
        print(f"The data has changed since the run in {run} was trained on it.{changes}")
        if not isinstance(data, TaskSet):
            print(
                "Warning: samples that are now held out may have been trained on, which flatters the scores."
            )
    if not isinstance(data, TaskSet):
        return data, now.inventory
    tasks, inventory = now.in_splits_of(earlier)
    return _remarked(tasks, "changed since training began"), inventory


def has_inventory(data: Data) -> bool:
    """Generated data cannot change, and a user's own sampler does not say what it draws from."""
    own = isinstance(data, TaskSet) and not all(isinstance(getattr(data, s), ClassSampler) for s in SPLITS)
    return not (data.synthetic or own)


def _unseen(now: DataIndex, earlier: Inventory) -> TaskSet:
    tasks, seen = now.unseen_by(earlier)
    if not seen:
        return tasks
    print(
        f"The run was trained on {len(seen):,} of these test classes, such as {seen[0]!r}. They are left out."
    )
    return _remarked(tasks, f"less {len(seen):,} classes that the run trained on")


def describe_changes(now: Inventory, earlier: Inventory) -> str:
    return "".join(f"\n  Classes {line}" for line in now.changes_since(earlier))


def _remarked(tasks: TaskSet, remark: str) -> TaskSet:
    return replace(tasks, remark="; ".join(filter(None, [tasks.remark, remark])))
