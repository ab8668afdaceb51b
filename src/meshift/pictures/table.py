"""A table."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from meshift.pictures.marks import plain

_MOST_ROWS = 60


@dataclass(frozen=True)
class Table:
    """The last `figures` columns are aligned to the right."""

    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    figures: int = 0

    def _cells(self) -> list[list[tuple[str, bool]]]:
        rows = [self.head, *self.rows[:_MOST_ROWS]]
        if more := len(self.rows[_MOST_ROWS:]):
            rows.append([f"and {more} more", *[""] * (len(self.head) - 1)])
        first = len(self.head) - self.figures
        return [[(plain(cell), at >= first) for at, cell in enumerate(row)] for row in rows]

    def lines(self) -> list[str]:
        cells = self._cells()
        widths = [max(len(text) for text, _ in column) for column in zip(*cells, strict=True)]
        return [
            "  ".join(
                text.rjust(width) if right else text.ljust(width)
                for (text, right), width in zip(row, widths, strict=True)
            )
            for row in cells
        ]

    def html(self) -> str:
        rows = (
            "".join(
                f'<{tag} style="text-align:{"right" if right else "left"};padding:1px 14px 1px 0">'
                f"{escape(text)}</{tag}>"
                for text, right in row
            )
            for tag, row in zip(
                itertools.chain(["th"], itertools.repeat("td")), self._cells(), strict=False
            )
        )
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        return f'<table style="font:inherit;color:inherit;white-space:pre">{body}</table>'
