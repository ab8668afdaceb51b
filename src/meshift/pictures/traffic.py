"""The traffic between hosts."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from meshift.notation import bytes_text
from meshift.pictures.marks import BLANK, INK, MOST_CELLS, box, label, runs, svg
from meshift.pictures.table import Table

_MOST_BINS = 32
_SHADES = ".:-=+*#@"


@dataclass(frozen=True)
class Traffic:
    """The bytes from each host to each other one. Many hosts are drawn in bins of neighbours."""

    hosts: Sequence[int]
    links: Mapping[tuple[int, int], int]

    def _binned(self) -> tuple[list[str], list[list[int]]]:
        step = math.ceil(len(self.hosts) / _MOST_BINS)
        names = [runs(self.hosts[at : at + step]) for at in range(0, len(self.hosts), step)]
        bins = {host: at // step for at, host in enumerate(self.hosts)}
        counts: Counter[tuple[int, int]] = Counter()
        for (sender, receiver), size in self.links.items():
            counts[bins[sender], bins[receiver]] += size
        return names, [[counts[a, b] for b in range(len(names))] for a in range(len(names))]

    def lines(self) -> list[str]:
        names, rows = self._binned()
        if len(names) <= MOST_CELLS:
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
        head = f"to hosts {runs(self.hosts)}, in shades {_SHADES} up to {bytes_text(most)}"
        texts = [(f"from {name}", f"|{row}|") for name, row in zip(names, shades, strict=True)]
        return Table(("host", head), texts).lines()

    def html(self) -> str:
        names, rows = self._binned()
        few, most = len(names) <= MOST_CELLS, max(map(max, rows))
        (wide, tall), left, top = (76, 26) if few else (15, 15), 110, 20
        marks = []
        for at, name in enumerate(names):
            y = top + (at + 0.5) * tall
            marks.append(label(left - 8, y, f"from {name}", "end"))
            if few or at % 5 == 0:
                x = left + (at + 0.5) * wide
                marks.append(label(x, 8, f"to {name}"))
        for a, b in itertools.product(range(len(names)), repeat=2):
            x, y, size = left + b * wide, top + a * tall, rows[a][b]
            fill = f"hsl(210,70%,{88 - 30 * size / most:.0f}%)" if size else BLANK
            hint = f"{names[a]} to {names[b]}: {bytes_text(size)}"
            marks.append(box(x, y, wide, tall, fill, hint))
            if few and size:
                marks.append(label(x + wide / 2, y + tall / 2, bytes_text(size), fill=INK))
        height = top + tall * len(names)
        if not few:
            key = f"darkest: {bytes_text(most)}"
            marks.append(label(left, height + 10, key, "start"))
        return svg(left + wide * len(names) + 32, height + 20, marks)
