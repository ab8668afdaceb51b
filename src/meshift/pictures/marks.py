"""What pictures are made of. A user's text passes through `plain`, and is escaped for SVG."""

import itertools
from collections.abc import Sequence
from html import escape

MOST_CELLS = 8  # Along each side of a picture.
# A notebook may be light or dark. Coloured fills are light and take this ink; a blank lets the page
# through, and takes its ink.
INK = "#1a1a1a"
BLANK = "#8883"


def plain(text: str) -> str:
    """Control characters in a name would steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def runs(numbers: Sequence[int]) -> str:
    """`0-3,6`, or `0,2,..62` where that would be long."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in group] for _, group in groups)
    texts = [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans]
    return ",".join(texts) if len(texts) <= 4 else f"{texts[0]},{texts[1]},..{numbers[-1]}"


def label(x: float, y: float, text: str, anchor: str = "middle", fill: str = "currentColor") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" dy="0.35em"'
    return f'<text {place} fill="{fill}">{escape(plain(text))}</text>'


def box(x: float, y: float, width: float, height: float, fill: str, hint: str = "") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width - 1:.1f}" height="{height - 1:.1f}"'
    title = hint and f"<title>{escape(hint)}</title>"
    return f'<rect {place} fill="{fill}">{title}</rect>'


def svg(width: float, height: float, marks: Sequence[str]) -> str:
    size = f'width="{width:.0f}" height="{height:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
    return f'<svg role="img" {size} font-size="11" style="max-width:100%">{"".join(marks)}</svg>'
