"""How a rule cuts an array, apart from any devices."""

import itertools
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from meshift.pictures.marks import BLANK, box, plain, svg

_HELD = "#4f8fd9"
_MOST_DRAWN = 32  # Along each side. Past that, the cells would vanish between their borders.
_WIDTH = 24  # In characters; 1, 2, 3, 4, 6 and 8 columns all fill it.


@dataclass(frozen=True)
class Cut:
    """Arrays in `rows` by `columns` shards, with one device's shaded, beside a few notes."""

    names: Sequence[str]
    notes: Sequence[str]
    rows: int
    columns: int

    def _title(self) -> list[str]:
        text = plain(", ".join(self.names))
        return textwrap.wrap(text, 70, max_lines=3, placeholder=" ...", break_on_hyphens=False)

    def lines(self) -> list[str]:
        rows, columns = min(self.rows, 4), min(self.columns, 8)
        width = _WIDTH // columns - 1

        def cell(row: int, column: int) -> str:
            if (row == 2 and rows < self.rows) or (column == 6 and columns < self.columns):
                return "..".center(width)
            return ("#" if row == column == 0 else " ") * width

        drawn = [rule := "+" + ("-" * width + "+") * columns]
        for row in range(rows):
            drawn += ["|" + "".join(cell(row, column) + "|" for column in range(columns)), rule]
        pairs = itertools.zip_longest(drawn, [*self._title(), *self.notes], fillvalue="")
        return [left.ljust(_WIDTH + 4) + plain(right) for left, right in pairs]

    def html(self) -> str:
        rows, columns = min(self.rows, _MOST_DRAWN), min(self.columns, _MOST_DRAWN)
        wide, tall = 128 / columns, 72 / rows
        marks = [
            box(c * wide, r * tall, wide, tall, BLANK if r or c else _HELD)
            for r, c in itertools.product(range(rows), range(columns))
        ]
        title = "<br>".join(map(escape, self._title()))
        notes = "".join(f"<br>{escape(plain(note))}" for note in self.notes)
        return (
            f'<div style="display:flex;gap:14px"><div style="flex:none">{svg(128, 72, marks)}</div>'
            f"<div style='white-space:pre'><b>{title}</b>{notes}</div></div>"
        )
