"""Arithmetic on boxes of an array: a `(start, stop)` for each dimension."""

import math
from collections.abc import Iterator, Sequence
from types import EllipsisType

Box = tuple[tuple[int, int], ...]
Index = tuple[slice | EllipsisType, ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple((0, size) for size in shape)


def from_slices(slices: Sequence[slice], shape: Sequence[int]) -> Box:
    """The box of one of JAX's shard indices."""
    return tuple(part.indices(size)[:2] for part, size in zip(slices, shape, strict=True))


def extents(box: Box) -> tuple[int, ...]:
    return tuple([stop - start for start, stop in box])


def volume(box: Box) -> int:
    return math.prod(extents(box))


def intersect(a: Box, b: Box) -> Box:
    """What two boxes share; its volume is zero if they do not meet."""
    return tuple([(max(p, r), max(p, r, min(q, s))) for (p, q), (r, s) in zip(a, b, strict=True)])


def index(box: Box, within: Box) -> Index:
    """Selects `box` from an array that holds `within`, as a view even without dimensions."""
    pairs = zip(box, within, strict=True)
    return tuple([slice(start - at, stop - at) for (start, stop), (at, _) in pairs]) or (...,)


def cut(box: Box, parts: int) -> Iterator[Box]:
    """At most `parts` nearly equal boxes, cut across the first dimension that is long enough."""
    sizes = extents(box)
    parts = min(parts, max(sizes, default=1))
    if parts <= 1:
        yield box
        return
    dim = next(dim for dim, size in enumerate(sizes) if size >= parts)
    edges = [box[dim][0] + sizes[dim] * part // parts for part in range(parts + 1)]
    for part in range(parts):
        yield (*box[:dim], (edges[part], edges[part + 1]), *box[dim + 1 :])
