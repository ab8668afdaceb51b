"""Which keys a query sees: element by element within a tile, and tile by tile."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Index = Any  # A Python or NumPy integer when known while tracing, else an int32 array.


class Band(NamedTuple):
    """Query `i` sees key `j` if `low <= j - i <= high` and `j < keys`. None is no limit.

    Causal masks, windows and padding are all bands, and stay bands between any two shards of a
    ring, so no back end knows of any of them.
    """

    low: Index | None = None
    high: Index | None = None
    keys: Index | None = None

    def padded(self, length: int, tile: int) -> "Band":
        """The band that also hides the padding of `length` keys up to whole tiles."""
        return self._replace(keys=length) if self.keys is None and length % tile else self


class Spans(NamedTuple):
    """For each tile of one side, the tiles `start <= t < stop` of the other that it may see."""

    start: Index
    stop: Index


def visible(
    shape: tuple[int, int],
    first_query: Index,
    first_key: Index,
    band: Band,
    query_segments: Array | None = None,
    key_segments: Array | None = None,
    key_axis: int = 1,
) -> Array | None:
    """The mask of one tile, or None if nothing can be hidden.

    The segments come shaped to broadcast, as a column and a row.
    """
    tests = []
    key = lax.broadcasted_iota(np.int32, shape, key_axis)
    query = lax.broadcasted_iota(np.int32, shape, 1 - key_axis) + (first_query - first_key)
    if band.low is not None:
        tests.append(key >= query + band.low)
    if band.high is not None:
        tests.append(key <= query + band.high)
    if band.keys is not None:
        tests.append(key < band.keys - first_key)
    if query_segments is not None:
        tests.append(query_segments == key_segments)
    return functools.reduce(operator.and_, tests) if tests else None


def clear(
    size: tuple[int, int],
    first_query: Index,
    first_key: Index,
    band: Band,
    query_segments: Array | None = None,
    key_segments: Array | None = None,
) -> Index:
    """Whether every query of a tile sees every key, so that it needs no mask."""
    tests = []
    if band.low is not None:
        tests.append(first_key - (first_query + size[0] - 1) >= band.low)
    if band.high is not None:
        tests.append(first_key + size[1] - 1 - first_query <= band.high)
    if band.keys is not None:
        tests.append(first_key + size[1] <= band.keys)
    if query_segments is not None and key_segments is not None:
        ids = jnp.concatenate([query_segments, key_segments], axis=-1)
        tests.append((ids == ids[..., :1]).all())
    return functools.reduce(operator.and_, tests, True)


def key_spans(
    band: Band,
    lengths: tuple[int, int],
    tiles: tuple[int, int],
    query_segments: Array | None = None,
    key_segments: Array | None = None,
) -> Spans:
    """The key tiles of each query tile: `[query tiles]`, or with segments `[batch, query tiles]`.

    Lengths and tiles are (queries, keys). The result is NumPy's if the arguments are static.
    """
    xp = _numpy_for(band, query_segments)
    first = np.arange(0, lengths[0], tiles[0], dtype=np.int32)
    last = np.minimum(first + tiles[0], lengths[0]) - 1
    begin = 0 * first if band.low is None else first + band.low
    end = 0 * first + lengths[1] if band.high is None else last + band.high + 1
    end = xp.minimum(end, lengths[1] if band.keys is None else band.keys)
    return _spans(xp, begin, end, tiles, query_segments, key_segments)


def query_spans(
    band: Band,
    lengths: tuple[int, int],
    tiles: tuple[int, int],
    query_segments: Array | None = None,
    key_segments: Array | None = None,
) -> Spans:
    """The query tiles of each key tile: `key_spans` from the other side."""
    xp = _numpy_for(band, query_segments)
    first = np.arange(0, lengths[1], tiles[1], dtype=np.int32)
    last = xp.minimum(first + tiles[1], lengths[1] if band.keys is None else band.keys) - 1
    begin = 0 * first if band.high is None else first - band.high
    end = 0 * first + lengths[0] if band.low is None else last - band.low + 1
    end = xp.where(last < first, 0, xp.minimum(end, lengths[0]))
    return _spans(xp, begin, end, tiles[::-1], key_segments, query_segments)


def _numpy_for(band: Band, segments: Array | None) -> Any:
    return jnp if any(isinstance(x, Array) for x in (*band, segments)) else np


def _spans(
    xp: Any, begin: Index, end: Index, tiles: tuple[int, int], own: Any, other: Any
) -> Spans:
    begin = xp.maximum(begin, 0)
    if own is not None:
        first, last = jax.vmap(functools.partial(_reach, tile=tiles[0]))(own, other)
        begin, end = xp.maximum(begin[None], first), xp.minimum(end[None], last + 1)
    some = begin < end
    start, stop = begin // tiles[1], (end + tiles[1] - 1) // tiles[1]
    return Spans(xp.where(some, start, 0), xp.where(some, stop, 0))


def _reach(own: Array, other: Array, tile: int) -> tuple[Array, Array]:
    """For each tile of `own`, the first and last place in `other` of any of its segments.

    Ids may come in any order. Those that share a slot of the table only widen the reach.
    """
    length = len(other)
    slots = 2 * length + 1
    place = jnp.arange(length, dtype=np.int32)
    # The least of the negated places gives the last, so one scatter finds both ends.
    table = jnp.full((slots, 2), length, np.int32)
    table = table.at[other % slots].min(jnp.stack([place, -place], axis=1))
    ends = jnp.pad(table[own % slots], ((0, -len(own) % tile), (0, 0)), constant_values=length)
    ends = ends.reshape(-1, tile, 2).min(axis=1)
    return ends[:, 0], -ends[:, 1]
