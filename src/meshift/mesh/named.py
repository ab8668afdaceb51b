"""Recognises coordax Fields without importing coordax."""

import sys
from typing import Any


def is_field(node: Any) -> bool:
    coordax = sys.modules.get("coordax")
    return coordax is not None and isinstance(node, coordax.Field)
