"""The blockwise back end: loops over tiles in plain JAX. Tuned for CPUs; runs anywhere."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from meshift.attention import masks, tiles
from meshift.attention.kernel import (
    Attended,
    Cotangent,
    Gradients,
    Operands,
    attended_shapes,
    gradient_shapes,
    trimmed,
    varying,
)
from meshift.attention.masks import Band, Index


@dataclass(frozen=True)
class Blockwise:
    scoring: tiles.Scoring
    tile: int = 256
    partitioned: bool = False

    def tiles(self, lengths: tuple[int, int]) -> tuple[int, int]:
        q, k = (-(-n // -(-n // self.tile)) for n in lengths)
        return q, k

    def _scores(
        self, x: Operands, band: Band, size: Any, i: Index, j: Index, q: Array, k: Array
    ) -> Any:
        segments: Any = ()
        if x.query_segments is not None:
            segments = (
                _cut(x.query_segments, 1, i, size[0])[:, None, :, None],
                _cut(x.key_segments, 1, j, size[1])[:, None, None, :],
            )
        seen = masks.visible(size, i * size[0], j * size[1], band, *segments)
        bias = None if x.bias is None else _cut(_cut(x.bias, 2, i, size[0]), 3, j, size[1])
        products = tiles.dot(q, k, (-1, -1))
        return tiles.logits(products, bias, seen, self.scoring)

    def forward(self, given: Operands, band: Band, dtype: DTypeLike) -> Attended:
        size = self.tiles(given.lengths)
        spans = _merged(masks.key_spans(band, given.lengths, size, *given.segments))
        band, x = band.padded(given.lengths[1], size[1]), given.padded(size)
        batch, _, heads, _ = x.q.shape
        wide = tiles.sum_dtype(x.q.dtype)

        def row(i: Index, done: Attended) -> Attended:
            q = _tile(x.q, i, size[0], heads)

            def step(j: Index, state: tiles.Softmax) -> tiles.Softmax:
                scores, _ = self._scores(x, band, size, i, j, q, _tile(x.k, j, size[1], heads))
                return tiles.absorb(state, scores, _tile(x.v, j, size[1], heads))

            state = varying(tiles.empty((batch, heads, size[0], x.v.shape[3]), wide), x)
            state = _loop(x.lengths[1] // size[1], spans.start[i], spans.stop[i], step, state)
            return Attended(
                _put(done.out, 1, i, tiles.output(state).swapaxes(1, 2)),
                _put(done.peak, 2, i, state.peak[..., 0]),
                _put(done.total, 2, i, state.total[..., 0]),
            )

        done = Attended(*map(jnp.zeros, attended_shapes(x), (dtype, wide, wide)))
        count = x.lengths[0] // size[0]
        return trimmed(_loop(count, 0, count, row, varying(done, x)), attended_shapes(given))

    def backward(
        self, given: Operands, band: Band, cotangent: Cotangent, dtype: DTypeLike, of_bias: bool
    ) -> Gradients:
        size = self.tiles(given.lengths)
        spans = _merged(masks.query_spans(band, given.lengths, size, *given.segments))
        band, x = band.padded(given.lengths[1], size[1]), given.padded(size)
        cotangent = cotangent.padded(size[0])
        batch, _, heads, _ = x.q.shape
        wide = tiles.sum_dtype(x.q.dtype)

        def column(j: Index, done: Gradients) -> Gradients:
            k, v = _tile(x.k, j, size[1], heads), _tile(x.v, j, size[1], heads)

            def step(i: Index, sums: Gradients) -> Gradients:
                q, d_out = _tile(x.q, i, size[0], heads), _tile(cotangent.d_out, i, size[0], heads)
                peak, share, delta = (_cut(a, 2, i, size[0])[..., None] for a in cotangent[1:])
                scores, slope = self._scores(x, band, size, i, j, q, k)
                weights = tiles.probabilities(scores, peak, share)
                d_scores = tiles.logit_gradient(weights, tiles.dot(d_out, v, (-1, -1)), delta)
                d_products = tiles.product_gradient(d_scores, slope)
                dq = tiles.dot(d_products, k, (-1, -2)).swapaxes(1, 2) * self.scoring.scale
                d_bias = sums.bias
                if d_bias is not None:
                    over = tuple(d for d in range(4) if d_bias.shape[d] == 1)
                    part = d_scores.sum(over, keepdims=True)
                    at = (0, 0, i * size[0], j * size[1])
                    part += lax.dynamic_slice(d_bias, at, part.shape)
                    d_bias = lax.dynamic_update_slice(d_bias, part, at)
                return Gradients(
                    _put(sums.q, 1, i, _cut(sums.q, 1, i, size[0]) + dq),
                    sums.k + tiles.dot(d_products, q, (-2, -2)),
                    sums.v + tiles.dot(weights, d_out, (-2, -2)),
                    d_bias,
                )

            sums = done._replace(k=jnp.zeros_like(k), v=jnp.zeros_like(v))
            count = x.lengths[0] // size[0]
            sums = _loop(count, spans.start[j], spans.stop[j], step, varying(sums, x))
            dk, dv = (
                a.reshape(batch, x.k.shape[2], -1, *a.shape[2:]).sum(2).swapaxes(1, 2)
                for a in (sums.k * self.scoring.scale, sums.v)
            )
            return sums._replace(k=_put(done.k, 1, j, dk), v=_put(done.v, 1, j, dv))

        done = Gradients(
            jnp.zeros(x.q.shape, wide),
            jnp.zeros(x.k.shape, dtype),
            jnp.zeros(x.v.shape, dtype),
            jnp.zeros(x.bias.shape, wide) if of_bias else None,
        )
        count = x.lengths[1] // size[1]
        done = _loop(count, 0, count, column, varying(done, x))
        return trimmed(done._replace(q=done.q.astype(dtype)), gradient_shapes(given))


def _merged(spans: masks.Spans) -> masks.Spans:
    start, stop = map(jnp.asarray, spans)
    return masks.Spans(start, stop) if start.ndim == 1 else masks.Spans(start.min(0), stop.max(0))


def _loop(count: int, start: Index, stop: Index, body: Any, state: Any) -> Any:
    return body(0, state) if count == 1 else lax.fori_loop(start, stop, body, state)


def _cut(x: Any, axis: int, index: Index, size: int) -> Array:
    if x.shape[axis] <= size:
        return x
    return lax.dynamic_slice_in_dim(x, index * size, size, axis)


def _put(x: Array, axis: int, index: Index, part: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(x, part.astype(x.dtype), index * part.shape[axis], axis)


def _tile(x: Array, index: Index, size: int, heads: int) -> Array:
    part = _cut(x, 1, index, size).swapaxes(1, 2).astype(tiles.sum_dtype(x.dtype))
    return jnp.repeat(part, heads // part.shape[1], axis=1) if heads > part.shape[1] else part
