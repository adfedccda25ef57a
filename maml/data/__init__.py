"""Sources of few-shot tasks, and the episodes that they give."""

from maml.data.episodes import Episodes, TaskSampler, TaskSet
from maml.data.glyphs import load_glyphs
from maml.data.omniglot import load_omniglot
from maml.data.sinusoid import load_sinusoid

__all__ = ["Episodes", "TaskSampler", "TaskSet", "load_glyphs", "load_omniglot", "load_sinusoid"]
