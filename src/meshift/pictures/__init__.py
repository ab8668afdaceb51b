"""Draws tables, shards and traffic from plain data, as text and as HTML with SVG."""

from meshift.pictures.cut import Cut
from meshift.pictures.displayed import Block, Displayed
from meshift.pictures.shards import Shards, Side
from meshift.pictures.table import Table
from meshift.pictures.traffic import Traffic

__all__ = ["Block", "Cut", "Displayed", "Shards", "Side", "Table", "Traffic"]
