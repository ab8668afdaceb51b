"""Tells an axis that a mesh merely lacks from one that is misspelt."""

import difflib
import re
from collections.abc import Collection, Iterable

from meshift.errors import LayoutError, listing
from meshift.notation import mesh_text

# Spelt right by definition, in a plan that does not list its own axes.
_USUAL = ("data", "fsdp", "tensor", "seq", "model", "expert")


def check_spelling(
    used: Collection[str], declared: Collection[str] | None, sizes: dict[str, int]
) -> None:
    """Raises if an axis about to be dropped is nearly the name of another."""
    names = [axis for axis in sizes if isinstance(axis, str)]  # JAX takes any hashable.
    others = [*names, *_USUAL] if declared is None else [a for a in names if a not in declared]
    rows = []
    for axis in sorted(set(used) - set(sizes)):
        trusted = declared is None and axis in _USUAL
        if declared is None and "/" in axis:
            rows.append((f"the plan has {axis!r}", f"several axes are written {axis.split('/')}"))
        elif near := _nearest(axis, [a for a in names if a not in used] if trusted else others):
            owner = "the mesh has" if near in sizes else "the usual name is"
            rows.append((f"the plan has {axis!r}", f"{owner} {near!r}"))
    if rows:
        raise LayoutError(
            listing(
                f"An axis looks misspelt in the plan or in mesh {mesh_text(sizes)}",
                rows,
                "Mend the spelling or, if both are meant, list both in the plan's axes.",
            )
        )


def _nearest(axis: str, others: Iterable[str]) -> str | None:
    # `stage0` beside `stage1` is a series, not a slip.
    stem = re.sub(r"\d+", "0", axis)
    folded = {other.lower(): other for other in others if re.sub(r"\d+", "0", other) != stem}
    near = difflib.get_close_matches(axis.lower(), folded, n=1, cutoff=0.75)
    return folded[near[0]] if near else None
