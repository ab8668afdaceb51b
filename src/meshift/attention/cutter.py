"""Cuts the arrays of a call into tiles, and loops over them, for the blockwise back end."""

import copy
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from meshift.attention import masks, tiles
from meshift.attention.kernel import DIMENSIONS, Cotangent, Operands
from meshift.attention.masks import Band, Index

At = dict[str, Index]

_LARGE = 128  # Tiles with shorter sides spend their time on copies, not on products.


class Cutter:
    """Reads and writes the tiles of one call, as `[rows of the batch, key heads, tokens, dim]`.

    Query heads that share a key head are stacked along the tokens. Where a tile has one row or
    one key head that dimension is dropped, since XLA does not fuse across it. A place counts
    tiles along each letter of `DIMENSIONS`.
    """

    def __init__(
        self,
        x: Operands,
        band: Band,
        size: tuple[int, int],
        room: int | None,
        cotangent: Cotangent | None = None,
    ) -> None:
        self.size, self.large = size, min(size) >= _LARGE
        self.band, self.x = band.padded(x.lengths[1], self.size[1]), x.padded(self.size)
        self.arrays: dict[str, Any] = self.x._asdict()
        if cotangent is not None:
            self.arrays |= cotangent.padded(self.size[0])._asdict()
        self.partitioned = room is None
        self.wide = tiles.sum_dtype(x.q.dtype)
        batch, _, heads, _ = x.q.shape
        self.group = heads // x.k.shape[2]
        most = math.inf if room is None else max(1, room // math.prod(size))
        # The heads of a step share one key head, or have all of theirs to themselves.
        h = max(n for n in _divisors(heads, most) if n % self.group == 0 or self.group % n == 0)
        b = max(_divisors(batch, most / h))
        self.extents = {
            "b": b,
            "h": h,
            "g": -(-h // self.group),
            "Q": self.size[0],
            "K": self.size[1],
        }
        totals = zip("bhQK", (batch, heads, *self.x.lengths), strict=True)
        self.counts = {letter: total // self.extents[letter] for letter, total in totals}

    def each(self, letters: str, body: Callable[..., Any], state: Any, within: At) -> Any:
        """Folds `body` over every place along these letters."""
        long = [letter for letter in letters if self.counts[letter] > 1]

        def visit(flat: Index, state: Any) -> Any:
            at = within | dict.fromkeys(letters, np.int32(0))
            flat = lax.convert_element_type(flat, np.int32)
            for letter in reversed(long):
                count = np.int32(self.counts[letter])
                flat, at[letter] = lax.div(flat, count), lax.rem(flat, count)
            return body(at, state)

        count = np.int32(math.prod(self.counts[letter] for letter in long))
        return lax.fori_loop(np.int32(0), count, visit, state) if long else visit(0, state)

    def narrowed(self, at: At, *names: str) -> "Cutter":
        """A cutter for the heads at `at` alone, with its own copy of these arrays.

        A head's tokens lie far apart among the other heads', so an array that is read many times
        is quicker to gather first.
        """
        narrow = copy.copy(self)
        narrow.arrays = dict(self.arrays)
        for name in names:
            window = self._window(self.arrays[name], name, at)
            narrow.arrays[name] = lax.dynamic_slice(self.arrays[name], *window)
        return narrow

    def along(
        self, letter: str, spans: masks.Spans, at: At, body: Callable[..., Any], state: Any
    ) -> Any:
        """Folds `body` over the places along one letter that `at` may see."""

        def visit(index: Index, state: Any) -> Any:
            return body(at | {letter: index}, state)

        if self.counts[letter] == 1:
            return visit(np.int32(0), state)
        return lax.fori_loop(*self._span(spans, at, "Q" if letter == "K" else "K"), visit, state)

    def masked(self, body: Callable[[Array | None], Any], at: At, key_axis: int) -> Any:
        """Calls `body` with the offsets of a tile's logits, or with None if they are all zero."""
        clear = True
        # A second branch takes time to compile, so it needs enough tiles to win that back.
        if self.x.bias is None and self.counts["Q"] * self.counts["K"] > 4 and not self.partitioned:
            clear = masks.clear(self.size, *self._corner(at), self.band, *self._segments(at))
        if clear is True:
            return body(self._offsets(at, key_axis))
        return lax.cond(clear, lambda: body(None), lambda: body(self._offsets(at, key_axis)))

    def fusing(self, x: Array) -> Array:
        """The same row or column, as the result of a reduction.

        XLA:CPU hands a product and the arithmetic around it to its kernel library as one piece,
        which saves a fifth of the time, only if a reduction is among them.
        """
        if not self.large:
            return x
        flat = x.reshape(*x.shape[:-2], -1)
        copies = lax.optimization_barrier(jnp.broadcast_to(flat[..., None], (*flat.shape, 16)))
        return jnp.expand_dims(copies.max(axis=-1), -1 if x.shape[-1] == 1 else -2)

    def _span(self, spans: masks.Spans, at: At, letter: str) -> tuple[Array, Array]:
        """The tiles that any row of the batch at this place needs."""
        start, stop = (jnp.asarray(x, np.int32) for x in spans)
        if start.ndim == 1:
            return start[at[letter]], stop[at[letter]]
        rows = (self.counts["b"], self.extents["b"], -1)
        start = jnp.where(start < stop, start, np.iinfo(np.int32).max).reshape(rows).min(axis=1)
        return start[at["b"], at[letter]], stop.reshape(rows).max(axis=1)[at["b"], at[letter]]

    def tile(self, name: str, at: At) -> Array:
        part = self._read(name, at).astype(self.wide)
        return self._squeezed(part.reshape(len(part), self.extents["g"], -1, part.shape[3]))

    def _corner(self, at: At) -> tuple[Index, Index]:
        return at["Q"] * self.size[0], at["K"] * self.size[1]

    def _segments(self, at: At) -> tuple[Array, ...]:
        if self.x.query_segments is None:
            return ()
        return self._read("query_segments", at), self._read("key_segments", at)

    def _offsets(self, at: At, key_axis: int) -> Array | None:
        shape = self.size if key_axis else self.size[::-1]
        of_queries = of_keys = bias = None
        if segments := self._segments(at):
            of_queries = jnp.expand_dims(segments[0], (1, 2 + key_axis))
            of_keys = jnp.expand_dims(segments[1], (1, 3 - key_axis))
        if self.x.bias is not None:
            bias = self._read("bias", at) if key_axis else self._read("bias", at).mT
        seen = masks.visible(shape, *self._corner(at), self.band, of_queries, of_keys, key_axis)
        offsets = tiles.offsets(bias, seen, self.wide)
        if offsets is None:
            return None
        rows, heads = offsets.shape[:2] if offsets.ndim == 4 else (1, 1)
        if (stack := self.extents["h"] // self.extents["g"]) > 1:
            offsets = jnp.broadcast_to(offsets, (rows, max(heads, stack), *shape))
            offsets = offsets.reshape(rows, -1, stack, *shape)
            if key_axis:
                offsets = lax.collapse(offsets, 2, 4)
            else:
                offsets = lax.collapse(offsets.swapaxes(2, 3), 3, 5)
        return self._squeezed(offsets) if offsets.ndim == 4 else offsets

    def put(self, whole: Array, name: str, at: At, part: Array) -> Array:
        starts, _ = self._window(whole, name, at)
        part = self._stored(whole, name, part).astype(whole.dtype)
        if part.shape == whole.shape:
            return part
        return lax.dynamic_update_slice(whole, part, starts, allow_negative_indices=False)

    def put_heads(self, whole: Array, name: str, at: At, part: Array) -> Array:
        return lax.dynamic_update_slice(whole, part, self._window(whole, name, at)[0])

    def add(self, whole: Array, name: str, at: At, part: Array) -> Array:
        starts, sizes = self._window(whole, name, at)
        part = self._stored(whole, name, part)
        if part.shape == whole.shape:
            return whole + part
        part += lax.dynamic_slice(whole, starts, sizes, allow_negative_indices=False)
        return lax.dynamic_update_slice(whole, part, starts, allow_negative_indices=False)

    def _window(self, whole: Array, name: str, at: At) -> tuple[list[Any], list[int]]:
        """The part of an array at a place; all of it along a letter that the place lacks."""
        starts: list[Index] = []
        sizes = []
        for letter, length in zip(DIMENSIONS[name], whole.shape, strict=True):
            placed = letter in at or letter == "g"
            sizes.append(min(length, self.extents[letter]) if placed else length)
            if sizes[-1] == length:
                starts.append(np.int32(0))
            elif letter == "g":
                starts.append(lax.div(at["h"] * self.extents["h"], np.int32(self.group)))
            else:
                starts.append(at[letter] * sizes[-1])
        return starts, sizes

    def _read(self, name: str, at: At) -> Array:
        part = self.arrays[name]
        starts, sizes = self._window(part, name, at)
        if tuple(sizes) != part.shape:
            part = lax.dynamic_slice(part, starts, sizes, allow_negative_indices=False)
        if DIMENSIONS[name] == "bhQ":
            return part[..., None]
        return part.swapaxes(1, 2) if "d" in DIMENSIONS[name] else part

    def _squeezed(self, part: Array) -> Array:
        return lax.squeeze(part, [d for d, letter in enumerate("bg") if self.extents[letter] == 1])

    def _stored(self, whole: Array, name: str, part: Array) -> Array:
        """A tile laid out like `whole`, and summed along whatever that broadcasts."""
        letters = DIMENSIONS[name]
        heads = self.extents["g" if "g" in letters else "h"]
        part = part.reshape(self.extents["b"], heads, -1, part.shape[-1])
        if letters == "bhQK":
            return part.sum([d for d in range(4) if whole.shape[d] == 1], keepdims=True)
        return part[..., 0] if letters == "bhQ" else part.swapaxes(1, 2)


def _divisors(n: int, most: float) -> list[int]:
    return [d for d in range(1, int(min(n, most)) + 1) if n % d == 0]
