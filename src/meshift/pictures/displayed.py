"""Shows paragraphs, tables and pictures as plain text, through Rich, and as HTML."""

from collections.abc import Iterator
from html import escape
from typing import Any

from meshift.pictures.cut import Cut
from meshift.pictures.marks import plain
from meshift.pictures.shards import Shards
from meshift.pictures.table import Table
from meshift.pictures.traffic import Traffic

Block = str | Table | Cut | Shards | Traffic


class Displayed:
    """Shows its `_blocks`: paragraphs, each with the tables and pictures that follow it."""

    def _blocks(self) -> list[Block]:
        raise NotImplementedError

    def _texts(self) -> Iterator[tuple[Block, str]]:
        blocks = self._blocks()
        for before, block in zip([None, *blocks], blocks, strict=False):
            if isinstance(block, str):
                gap, text = before is not None, _paragraph(block)
            else:
                gap = not isinstance(before, str)
                text = "\n".join(f"  {line}".rstrip() for line in block.lines())
            yield block, "\n" * gap + text

    def __str__(self) -> str:
        return "\n".join(text for _, text in self._texts())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        from rich.text import Text

        # A Text is never read as markup, so `[fsdp]` and `[/x]` stay as they are.
        for block, text in self._texts():
            shown = Text(text)
            if isinstance(block, str):
                shown.highlight_regex(r"\A\n?.*", "bold")
            elif not isinstance(block, Table):
                shown.highlight_regex(r"(?<=\|)#+(?=\|)", "steel_blue3 on steel_blue3")
                shown.highlight_regex(r"\+(-+\+)+|\|", "dim")
            yield shown

    def _repr_html_(self) -> str:
        parts = (
            f'<div style="margin:14px 0 8px;white-space:pre">{escape(_paragraph(block))}</div>'
            if isinstance(block, str)
            else f'<div style="margin:8px 0 8px 16px">{block.html()}</div>'
            for block in self._blocks()
        )
        style = "font:12px/1.4 ui-monospace,monospace;overflow-x:auto"
        return f'<div style="{style}">{"".join(parts)}</div>'


def _paragraph(text: str) -> str:
    return "\n".join(map(plain, text.split("\n")))
