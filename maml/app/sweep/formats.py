"""A table as plain text, Markdown and LaTeX. Whatever a cell holds, it stays text."""

import html
import re
from dataclasses import dataclass
from itertools import chain

from maml.tables import text_table

#: A mean, and half the width of its 95 % interval.
Estimate = tuple[float | None, float | None]

# An underscore within a word is no emphasis. The last three would start a link or an emoji.
_MARKDOWN = re.compile(r"[\\`*\[\]{}|~$^]|(?<![^\W_])_|_(?![^\W_])|@|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    # The end of the line above would take a bracket or a star for its own.
    | {sign: f"{{{sign}}}" for sign in "[]*"}
    | {'"': r"\texttt{\char34}"}
    | {
        sign: f"\\text{name}{{}}"
        for sign, name in {
            **{"\\": "backslash", "^": "asciicircum", "~": "asciitilde", "`": "asciigrave"},
            **{"<": "less", ">": "greater", "|": "bar", "'": "quotesingle"},
        }.items()
    }
)


class Figure(str):
    """A cell that holds an estimate, whose signs each format sets in its own way."""

    @classmethod
    def of(cls, estimate: Estimate, *, percent: bool) -> "Figure":
        size = abs(estimate[0] or 1)
        factor, form = (100, ".2f") if percent else (1, ".4f" if 1e-3 <= size < 1e6 else ".2e")
        return cls(" +/- ".join(format(factor * value, form) for value in estimate if value is not None))


@dataclass(frozen=True)
class Table:
    header: list[str]
    #: The rows, in groups that may be compared.
    groups: list[list[list[str]]]
    caption: str

    def text(self) -> str:
        rows = [[_one_line(cell) for cell in row] for row in chain(*self.groups)]
        return f"{_one_line(self.caption)}\n\n{text_table(self.header, rows)}"

    def markdown(self) -> str:
        header, *rows = ([_markdown(cell) for cell in row] for row in chain([self.header], *self.groups))
        rule = ["---:" if side == "r" else "---" for side in self._sides]
        lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
        return "\n".join([*lines, "", _markdown(self.caption)])

    def latex(self) -> str:
        """A ``tabular`` that needs no package, below its caption as a comment."""
        lines = [f"% {_latex(self.caption)}", rf"\begin{{tabular}}{{{self._sides}}}", r"\hline"]
        for group in ([self.header], *self.groups):
            lines += [*(rf"{' & '.join(map(_latex, row))} \\" for row in group), r"\hline"]
        return "\n".join([*lines, r"\end{tabular}"])

    @property
    def _sides(self) -> str:
        columns = zip(*chain(*self.groups), strict=True)
        return "".join("r" if any(isinstance(c, Figure) for c in column) else "l" for column in columns)


def _one_line(text: str) -> str:
    return "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in text)


def _markdown(cell: str) -> str:
    if isinstance(cell, Figure):
        return cell.replace("+/-", "±")
    return html.escape(_MARKDOWN.sub(r"\\\g<0>", _one_line(cell)), quote=False)


def _latex(cell: str) -> str:
    if isinstance(cell, Figure):
        return cell.replace("+/-", r"$\pm$").replace("-", "$-$")
    return re.sub("-(?=-)", "-{}", _one_line(cell).translate(_LATEX))  # Two hyphens would make a dash.
