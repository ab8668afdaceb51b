"""Draws tables, shards and traffic from plain data, as text and as HTML with SVG."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from meshift.notation import bytes_text

_MOST_ROWS = 60
_MOST_CELLS = 8  # Along each side of a picture of shards, and of a table of traffic in figures.
_MOST_BINS = 32
_TEXT_WIDTH = 100
_SHADES = ".:-=+*#@"
# Light enough for dark labels, whatever the theme of the notebook.
_FILLS = ("#a6cee3", "#fdbf6f", "#b2df8a", "#fb9a99", "#cab2d6", "#ffed8f", "#8dd3c7", "#d9d9d9")
_INK = "#1a1a1a"


def unnumbered(path: str) -> str:
    return re.sub(r"\d+", "*", path)


def family(paths: Sequence[str]) -> str:
    """One name for paths that differ only in their numbers, with `*` for those that do differ."""
    words = zip(*(re.split(r"(\d+)", path) for path in paths), strict=True)
    return "".join(same[0] if len(set(same)) == 1 else "*" for same in words)


def _plain(text: str) -> str:
    """Control characters in a name would steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _paragraph(text: str) -> str:
    return "\n".join(map(_plain, text.split("\n")))


def _label(x: float, y: float, text: str, anchor: str = "middle", fill: str = _INK) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" dy="0.35em"'
    return f'<text {place} fill="{fill}">{escape(_plain(text))}</text>'


def _box(x: float, y: float, width: float, height: float, fill: str, hint: str) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width - 1:.1f}" height="{height - 1:.1f}"'
    return f'<rect {place} fill="{fill}"><title>{escape(hint)}</title></rect>'


def _svg(width: float, height: float, marks: Sequence[str]) -> str:
    size = f'width="{width:.0f}" height="{height:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
    return f'<svg role="img" {size} font-size="11" style="max-width:100%">{"".join(marks)}</svg>'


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
        return [[(_plain(cell), at >= first) for at, cell in enumerate(row)] for row in rows]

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
        return f'<table style="font:inherit;color:inherit">{body}</table>'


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


def _runs(numbers: Sequence[int]) -> str:
    """`0-3,6`, or `0,2,..62` where that would be long."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in group] for _, group in groups)
    texts = [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans]
    return ",".join(texts) if len(texts) <= 3 else f"{texts[0]},{texts[1]},..{numbers[-1]}"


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
            return range(count) if count <= _MOST_CELLS else [0, 1, 2, None, count - 1]

        def cell(row: int | None, column: int | None) -> _Cell:
            if row is None or column is None:
                return _Cell()
            if not (held := sorted(holders[row * columns + column])):
                return _Cell("host", "in host memory")
            devices, hosts = _runs([d for d, _ in held]), sorted({host for _, host in held})
            return _Cell(devices, f"devices {devices} on hosts {_runs(hosts)}", tuple(hosts))

        return [[cell(row, column) for column in shown(columns)] for row in shown(rows)]

    def _drawn(self, side: Side) -> list[str]:
        cells = self._cells(side)
        width = max(24 // len(cells[0]) - 1, *(len(c.label) + 2 for row in cells for c in row))
        rule = "+" + ("-" * width + "+") * len(cells[0])
        rows = ["|" + "".join(cell.label.center(width) + "|" for cell in row) for row in cells]
        return [*map(_plain, side.captions), rule, *(x for row in rows for x in (row, rule))]

    def lines(self) -> list[str]:
        first, *rest = map(self._drawn, self.sides)
        if not rest:
            return [_plain(self.title), *first]
        left, right = max(map(len, first)), max(map(len, rest[0]))
        if left + right + 8 > _TEXT_WIDTH:
            return [_plain(self.title), *first, "  becomes", *rest[0]]
        arrow = len(self.sides[0].captions) + 1
        pairs = enumerate(itertools.zip_longest(first, rest[0], fillvalue=""))
        both = (a.ljust(left) + ("  ->  " if at == arrow else " " * 6) + b for at, (a, b) in pairs)
        return [_plain(self.title), *both]

    def html(self) -> str:
        marks, left, top, height = [], 0.0, 36, 136
        for number, side in enumerate(self.sides):
            cells = self._cells(side)
            longest = max(len(cell.label) for row in cells for cell in row)
            wide, tall = max(280 / len(cells[0]), 7 * longest + 8), height / len(cells)
            if number:
                marks.append(_label(left - 24, top + height / 2, "\u2192", fill="currentColor"))
            for line, caption in enumerate(side.captions):
                marks.append(_label(left, 10 + 15 * line, caption, "start", "currentColor"))
            for (r, row), c in itertools.product(enumerate(cells), range(len(cells[0]))):
                x, y, cell = left + c * wide, top + r * tall, row[c]
                fills = [_FILLS[host % len(_FILLS)] for host in cell.hosts[:4]]
                fill = fills[0] if len(fills) == 1 else "#f2f2f2"
                marks.append(_box(x, y, wide, tall, fill, cell.hint))
                # A shard on several hosts gets a dab of each, which cannot be taken for a cut.
                for at, fill in enumerate(fills if len(fills) > 1 else ()):
                    marks.append(_box(x + 2 + 8 * at, y + 2, 8, min(8, tall / 4), fill, cell.hint))
                marks.append(_label(x + wide / 2, y + tall / 2, cell.label))
            left += max(wide * len(cells[0]), 6.8 * max(map(len, side.captions))) + 48
        hosts = {host for side in self.sides for host in side.hosts}
        key = " (coloured by host)" if len(hosts) > 1 else ""
        picture = _svg(left - 48, top + height, marks)
        return f"<b>{escape(_plain(self.title))}</b>{key}<br>{picture}"


@dataclass(frozen=True)
class Traffic:
    """The bytes from each host to each other one. Many hosts are drawn in bins of neighbours."""

    hosts: Sequence[int]
    links: Mapping[tuple[int, int], int]

    def _binned(self) -> tuple[list[str], list[list[int]]]:
        step = math.ceil(len(self.hosts) / _MOST_BINS)
        names = [_runs(self.hosts[at : at + step]) for at in range(0, len(self.hosts), step)]
        bins = {host: at // step for at, host in enumerate(self.hosts)}
        counts: Counter[tuple[int, int]] = Counter()
        for (sender, receiver), size in self.links.items():
            counts[bins[sender], bins[receiver]] += size
        return names, [[counts[a, b] for b in range(len(names))] for a in range(len(names))]

    def lines(self) -> list[str]:
        names, rows = self._binned()
        if len(names) <= _MOST_CELLS:
            texts = [
                (f"from {name}", *(bytes_text(size) if size else "-" for size in row))
                for name, row in zip(names, rows, strict=True)
            ]
            return Table(("host", *(f"to {name}" for name in names)), texts, len(names)).lines()
        most = max(map(max, rows))
        shades = (
            "".join(
                2 * _SHADES[(size * len(_SHADES) - 1) // most] if size else "  " for size in row
            )
            for row in rows
        )
        head = f"to hosts {_runs(self.hosts)}; {_SHADES} is up to {bytes_text(most)}"
        texts = [(f"from {name}", f"|{row}|") for name, row in zip(names, shades, strict=True)]
        return Table(("host", head), texts).lines()

    def html(self) -> str:
        names, rows = self._binned()
        few, most = len(names) <= _MOST_CELLS, max(map(max, rows))
        (wide, tall), left, top = (76, 26) if few else (15, 15), 110, 20
        marks = []
        for at, name in enumerate(names):
            y = top + (at + 0.5) * tall
            marks.append(_label(left - 8, y, f"from {name}", "end", "currentColor"))
            if few or at % 5 == 0:
                x = left + (at + 0.5) * wide
                marks.append(_label(x, 8, f"to {name}", fill="currentColor"))
        for a, b in itertools.product(range(len(names)), repeat=2):
            x, y, size = left + b * wide, top + a * tall, rows[a][b]
            fill = f"hsl(210,70%,{88 - 30 * size / most:.0f}%)" if size else "#f2f2f2"
            hint = f"{names[a]} to {names[b]}: {bytes_text(size)}"
            marks.append(_box(x, y, wide, tall, fill, hint))
            if few and size:
                marks.append(_label(x + wide / 2, y + tall / 2, bytes_text(size)))
        height = top + tall * len(names)
        if not few:
            key = f"darkest: {bytes_text(most)}"
            marks.append(_label(left, height + 10, key, "start", "currentColor"))
        return _svg(left + wide * len(names) + 32, height + 20, marks)


Block = str | Table | Shards | Traffic


def as_text(blocks: Sequence[Block]) -> str:
    """Paragraphs, each with the tables and pictures that follow it indented below."""
    lines: list[str] = []
    for before, block in zip([None, *blocks], blocks, strict=False):
        if isinstance(block, str):
            lines += ["", _paragraph(block)]
        else:
            gap = [] if isinstance(before, str) else [""]
            lines += [*gap, *("  " + line for line in block.lines())]
    return "\n".join(line.rstrip() for line in lines[1:])


def as_html(blocks: Sequence[Block]) -> str:
    parts = (
        f'<div style="margin:10px 0;white-space:pre-wrap">{escape(_paragraph(block))}</div>'
        if isinstance(block, str)
        else f'<div style="margin:10px 0 10px 16px">{block.html()}</div>'
        for block in blocks
    )
    return f'<div style="font:12px ui-monospace,monospace">{"".join(parts)}</div>'


class Displayed:
    """Shows its `_blocks` when printed, in IPython and in a notebook."""

    def _blocks(self) -> list[Block]:
        raise NotImplementedError

    def __str__(self) -> str:
        return as_text(self._blocks())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return as_html(self._blocks())
