"""The ``data`` section of a meta-learning run."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from maml.app.checks import as_path, check_range
from maml.data.episodes import TaskSet
from maml.data.glyphs import load_glyphs
from maml.data.omniglot import load_omniglot
from maml.data.sinusoid import load_sinusoid
from maml.errors import UserError


@dataclass
class DataConfig(ABC):
    name: str
    root: str | None
    ways: int
    shots: int
    queries: int

    def __post_init__(self) -> None:
        check_range("data", 1, shots=self.shots, queries=self.queries)
        self._check_ways()

    def _check_ways(self) -> None:
        check_range("data", 2, ways=self.ways)

    @abstractmethod
    def load(self) -> TaskSet: ...


@dataclass
class GlyphsConfig(DataConfig):
    def load(self) -> TaskSet:
        return load_glyphs(ways=self.ways, shots=self.shots, queries=self.queries)


@dataclass
class OmniglotConfig(DataConfig):
    rotate: bool

    def load(self) -> TaskSet:
        root = as_path(self.root)
        return load_omniglot(root, ways=self.ways, shots=self.shots, queries=self.queries, rotate=self.rotate)


@dataclass
class SinusoidConfig(DataConfig):
    def _check_ways(self) -> None:
        if self.ways != 1:
            raise UserError("data.ways must be 1 for sinusoid, which has no classes. Set data.shots instead.")

    def load(self) -> TaskSet:
        return load_sinusoid(shots=self.shots, queries=self.queries)


DATA_VARIANTS: dict[str, type] = {
    "glyphs": GlyphsConfig,
    "omniglot": OmniglotConfig,
    "sinusoid": SinusoidConfig,
}
