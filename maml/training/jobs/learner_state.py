"""A learner's part of a checkpoint."""

from typing import Any

from torch import nn

from maml.errors import UserError
from maml.meta.meta_learner import MetaLearner
from maml.models.pretrained import Pretrained


def learner_state(learner: MetaLearner) -> dict[str, Any]:
    model = learner.model
    state: dict[str, Any] = {"model": model.state_dict(), "algorithm": learner.learnt.state_dict()}
    state["head"] = learner.head
    if isinstance(model, Pretrained):
        state |= {"model": model.changes(), "backbone": model.source.pin()}
    return state | ({"learner": own} if (own := _of_subclass(learner)) else {})


def load_learner(learner: MetaLearner, state: dict[str, Any]) -> None:
    check_backbone(learner.model, state)
    learner.model.load_state_dict(state["model"])
    learner.learnt.load_state_dict(state["algorithm"])
    stored = state.get("learner", {})
    if odd := sorted(stored.keys() ^ _of_subclass(learner).keys()):
        raise UserError(f"The run's algorithm and {type(learner).__name__} differ: only one has {odd[0]}.")
    if stored:
        learner.load_state_dict(stored, strict=False)


def check_backbone(model: nn.Module, state: dict[str, Any]) -> None:
    if isinstance(model, Pretrained) and "backbone" in state:
        model.source.check_is(state["backbone"])


def _of_subclass(learner: MetaLearner) -> dict[str, Any]:
    if type(learner) is MetaLearner:
        return {}
    return {key: v for key, v in learner.state_dict().items() if not key.startswith(("model.", "learnt."))}
