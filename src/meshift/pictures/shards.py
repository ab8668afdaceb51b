"""An array's shards with the devices that hold them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from meshift.pictures.marks import BLANK, INK, MOST_CELLS, box, label, plain, runs, svg

_TEXT_WIDTH = 100
_FILLS = ("#a6cee3", "#fdbf6f", "#b2df8a", "#fb9a99", "#cab2d6", "#ffed8f", "#8dd3c7", "#f4b6dc")


def _fill(host: int) -> str:
    return _FILLS[host % len(_FILLS)]


@dataclass(frozen=True)
class Side:
    """One array on one mesh: `grid` counts shards a dimension, the rest has an item a device."""

    captions: Sequence[str]
    grid: Sequence[int]
    shards: Sequence[int]
    devices: Sequence[int]
    hosts: Sequence[int]


@dataclass(frozen=True)
class _Cell:
    label: str = "..."
    hint: str = "more shards"
    hosts: tuple[int, ...] = ()


@dataclass(frozen=True)
class Shards:
    """An array cut into its shards, each marked with its devices: before and after, or alone."""

    title: str
    sides: Sequence[Side]

    def _cells(self, side: Side) -> list[list[_Cell]]:
        # Every side draws the same dimensions downward: those up to the first that any cuts.
        ndim = len(side.grid)
        cut = [d for d in range(ndim) if any(other.grid[d] > 1 for other in self.sides)]
        down = min(cut[0] + 1, max(ndim - 1, 1)) if cut else 0
        rows, columns = math.prod(side.grid[:down]), math.prod(side.grid[down:])
        holders = defaultdict(list)
        for shard, device, host in zip(side.shards, side.devices, side.hosts, strict=True):
            holders[shard].append((device, host))

        def shown(count: int) -> Sequence[int | None]:
            return range(count) if count <= MOST_CELLS else [0, 1, 2, None, count - 1]

        def cell(row: int | None, column: int | None) -> _Cell:
            if row is None or column is None:
                return _Cell()
            if not (held := sorted(holders[row * columns + column])):
                return _Cell("host", "in host memory")
            devices, hosts = runs([d for d, _ in held]), sorted({host for _, host in held})
            return _Cell(devices, f"devices {devices} on hosts {runs(hosts)}", tuple(hosts))

        return [[cell(row, column) for column in shown(columns)] for row in shown(rows)]

    def _drawn(self, side: Side) -> list[str]:
        cells = self._cells(side)
        width = max(24 // len(cells[0]) - 1, *(len(c.label) + 2 for row in cells for c in row))
        rule = "+" + ("-" * width + "+") * len(cells[0])
        rows = ["|" + "".join(cell.label.center(width) + "|" for cell in row) for row in cells]
        return [*map(plain, side.captions), rule, *(x for row in rows for x in (row, rule))]

    def lines(self) -> list[str]:
        first, *rest = map(self._drawn, self.sides)
        if not rest:
            return [plain(self.title), *first]
        left, right = max(map(len, first)), max(map(len, rest[0]))
        if left + right + 8 > _TEXT_WIDTH:
            return [plain(self.title), *first, "  becomes", *rest[0]]
        arrow = len(self.sides[0].captions) + 1
        pairs = enumerate(itertools.zip_longest(first, rest[0], fillvalue=""))
        both = (a.ljust(left) + ("  ->  " if at == arrow else " " * 6) + b for at, (a, b) in pairs)
        return [plain(self.title), *both]

    def html(self) -> str:
        marks, left, top, height = [], 0.0, 36, 136
        for number, side in enumerate(self.sides):
            cells = self._cells(side)
            longest = max(len(cell.label) for row in cells for cell in row)
            wide, tall = max(280 / len(cells[0]), 7 * longest + 8), height / len(cells)
            if number:
                marks.append(label(left - 24, top + height / 2, "\u2192"))
            for line, caption in enumerate(side.captions):
                marks.append(label(left, 10 + 15 * line, caption, "start"))
            for (r, row), c in itertools.product(enumerate(cells), range(len(cells[0]))):
                x, y, cell = left + c * wide, top + r * tall, row[c]
                fills = list(map(_fill, cell.hosts[:4]))
                fill, ink = (fills[0], INK) if len(fills) == 1 else (BLANK, "currentColor")
                marks.append(box(x, y, wide, tall, fill, cell.hint))
                # A shard on several hosts gets a dab of each, which cannot be taken for a cut.
                for at, fill in enumerate(fills if len(fills) > 1 else ()):
                    marks.append(box(x + 2 + 8 * at, y + 2, 8, min(8, tall / 4), fill, cell.hint))
                marks.append(label(x + wide / 2, y + tall / 2, cell.label, fill=ink))
            left += max(wide * len(cells[0]), 6.8 * max(map(len, side.captions))) + 48
        hosts = {host for side in self.sides for host in side.hosts}
        key = " (coloured by host)" if len(hosts) > len(_FILLS) else ""
        if 1 < len(hosts) <= len(_FILLS):
            style = f"color:{INK};padding:0 4px;background:"
            key = "".join(
                f' <span style="{style}{_fill(h)}">host {h}</span>' for h in sorted(hosts)
            )
        picture = svg(left - 48, top + height, marks)
        return f"<b>{escape(plain(self.title))}</b>{key}<br>{picture}"
