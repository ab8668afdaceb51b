"""Attention over a sharded sequence: queries stay put while keys go round the devices.

With contiguous shards a causal mask leaves the first device idle and the last one busy. Striped,
device `d` of `n` holds tokens `d, d + n, d + 2n, ...`, so every pair of shards meets the same
share of any mask. In both orders the mask between two shards is again a band.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from meshift.attention import masks, tiles
from meshift.attention.kernel import (
    Attended,
    Cotangent,
    Gradients,
    Kernel,
    Operands,
    attend,
    attended_shapes,
    varying,
)
from meshift.attention.masks import Band, Index

_SMALLEST_TILE = 64


@dataclass(frozen=True)
class Ring:
    """A kernel made of another, for use within `shard_map`.

    Its band is in true positions. A bias has this device's queries and all of the keys.
    """

    kernel: Kernel
    axes: tuple[str, ...]
    size: int
    lengths: tuple[int, int]  # Of one shard.
    striped: bool
    hops: range  # Device d meets the keys of d - hop, for each.

    @classmethod
    def fastest(
        cls, kernel: Kernel, axes: tuple[str, ...], size: int, lengths: tuple[int, int], band: Band
    ) -> "Ring":
        """The order whose busiest device has the fewest tiles; contiguous if they tie."""
        # Stripes save only what whole tiles skip, so a shard should be more than one.
        kernel = replace(kernel, tile=min(kernel.tile, max(_SMALLEST_TILE, -(-max(lengths) // 2))))
        contiguous = cls(kernel, axes, size, lengths, False, range(size))
        striped = replace(contiguous, striped=True)
        work = contiguous.work(band)
        if striped.work(band).sum(axis=1).max() < work.sum(axis=1).max():
            return striped
        needed = np.subtract(*np.nonzero(work)).tolist() or [0]
        hops = range(min(needed), max(needed) + 1)
        return replace(contiguous, hops=hops) if len(hops) < size else contiguous

    def work(self, band: Band) -> np.ndarray:
        """How many tiles of one head are not fully masked, by device and by source of keys."""
        size = self.kernel.tile_size(self.lengths)
        device, source = np.ogrid[: self.size, : self.size]
        between = self._between(band, device[..., None], source[..., None], np)
        start, stop = masks.key_spans(between, self.lengths, size)
        return np.broadcast_to((stop - start).sum(axis=-1), (self.size, self.size))

    def attend(self, band: Band, x: Operands) -> Array:
        """Attention of contiguous shards, differentiable."""
        if not self.striped:
            return attend(self, band, x)
        deal = functools.partial(_regroup, self.axes, True)
        bias = x.bias if x.bias is None or x.bias.shape[2] == 1 else deal(2, x.bias)
        x = jax.tree.map(functools.partial(deal, 1), x._replace(bias=None))
        return _regroup(self.axes, False, 1, attend(self, band, x._replace(bias=bias)))

    def forward(self, x: Operands, band: Band, dtype: DTypeLike) -> Attended:
        wide = tiles.sum_dtype(dtype)

        def meet(state: Any, hop: Array) -> tuple[Any, None]:
            visitors, before = state
            part = self.kernel.forward(*self._meeting(x, band, visitors, hop), wide)
            return (self._shift(visitors, 1), _merge(before, part)), None

        fills = (0, tiles.floor(wide), 0)
        nothing = Attended(*map(functools.partial(jnp.full, dtype=wide), attended_shapes(x), fills))
        state = (self._first_visitors(x), varying(nothing, x))
        (_, done), _ = lax.scan(meet, state, jnp.array(self.hops, np.int32))
        return done._replace(out=done.out.astype(dtype))

    def backward(
        self, x: Operands, band: Band, cotangent: Cotangent, dtype: DTypeLike, of_bias: bool
    ) -> Gradients:
        wide = tiles.sum_dtype(dtype)

        def meet(state: Any, hop: Array) -> tuple[Any, None]:
            visitors, sums = state
            meeting = self._meeting(x, band, visitors, hop)
            part = self.kernel.backward(*meeting, cotangent, wide, of_bias)
            # The gradients of keys travel with them.
            dk, dv = self._shift((sums.k + part.k, sums.v + part.v), 1)
            d_bias = sums.bias
            if part.bias is not None:
                d_bias = self._add_columns(d_bias, self._source(hop), part.bias)
            return (self._shift(visitors, 1), Gradients(sums.q + part.q, dk, dv, d_bias)), None

        wanted = Gradients(x.q, x.k, x.v, x.bias if of_bias else None)
        zeros = jax.tree.map(lambda operand: jnp.zeros(operand.shape, wide), wanted)
        state = (self._first_visitors(x), varying(zeros, x))
        (_, sums), _ = lax.scan(meet, state, jnp.array(self.hops, np.int32))
        dk, dv = self._shift((sums.k.astype(dtype), sums.v.astype(dtype)), -self.hops.stop)
        return Gradients(sums.q.astype(dtype), dk, dv, sums.bias)

    def _between(self, band: Band, device: Index, source: Index, xp: Any = jnp) -> Band:
        """The band of one device's queries and another's keys, in places within the shards."""
        stride = self.size if self.striped else 1
        first_query = device * (1 if self.striped else self.lengths[0])
        first_key = source * (1 if self.striped else self.lengths[1])
        lead = first_key - first_query
        return Band(
            None if band.low is None else -((lead - band.low) // stride),
            None if band.high is None else (band.high - lead) // stride,
            None
            if band.keys is None
            else xp.minimum(-((first_key - band.keys) // stride), self.lengths[1]),
        )

    def _source(self, hop: Array) -> Array:
        return (lax.axis_index(self.axes) - hop) % self.size

    def _first_visitors(self, x: Operands) -> Any:
        return self._shift((x.k, x.v, x.key_segments), self.hops.start)

    def _meeting(self, x: Operands, band: Band, visitors: Any, hop: Array) -> tuple[Operands, Band]:
        k, v, key_segments = visitors
        source, bias = self._source(hop), x.bias
        if bias is not None and bias.shape[3] > 1:
            bias = lax.dynamic_index_in_dim(*self._by_source(bias, source), keepdims=False)
        between = self._between(band, lax.axis_index(self.axes), source)
        return Operands(x.q, k, v, bias, x.query_segments, key_segments), between

    def _by_source(self, bias: Array, source: Array) -> tuple[Array, Array, int]:
        """The bias with its keys split by shard, and the index and axis of one shard."""
        split = (-1, self.size) if self.striped else (self.size, -1)
        return bias.reshape(*bias.shape[:3], *split), source, 4 if self.striped else 3

    def _add_columns(self, d_bias: Array, source: Array, part: Array) -> Array:
        split, index, axis = self._by_source(d_bias, source)
        return lax.dynamic_update_index_in_dim(split, part, index, axis).reshape(d_bias.shape)

    def _shift(self, tree: Any, by: int) -> Any:
        if by % self.size == 0:
            return tree
        # ppermute numbers devices by the mesh's order of axes, whatever order it is given.
        mesh = jax.sharding.get_abstract_mesh()
        axes = tuple(axis for axis in mesh.axis_names if axis in self.axes)
        numbers = np.arange(self.size).reshape([mesh.shape[axis] for axis in axes])
        ring = numbers.transpose([axes.index(axis) for axis in self.axes]).ravel()
        return lax.ppermute(tree, axes, np.stack([ring, np.roll(ring, -by)], axis=1).tolist())


def _merge(a: Attended, b: Attended) -> Attended:
    """Attention over two sets of keys together."""
    peak = jnp.maximum(a.peak, b.peak)
    weights = [part.total * jnp.exp(part.peak - peak) for part in (a, b)]
    total = weights[0] + weights[1]
    of_a, of_b = ((w * tiles.reciprocal(total)).swapaxes(1, 2)[..., None] for w in weights)
    return Attended(a.out * of_a + b.out * of_b, peak, total)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _regroup(axes: tuple[str, ...], to_stripes: bool, axis: int, x: Array) -> Array:
    """Turns contiguous shards into stripes, or back, with one all-to-all."""
    size, me, length = lax.axis_size(axes), lax.axis_index(axes), x.shape[axis]
    most = -(-length // size)  # Tokens from any one device to any other.
    peer, turn = (a.astype(np.int32) for a in np.divmod(np.arange(size * most), most))
    place = jnp.arange(length, dtype=np.int32)
    sent: Index
    if to_stripes:
        sent = (peer - me * length) % size + turn * size
        token = me + place * size
        kept = token // length * most + token % length // size
    else:
        sent = -((me - peer * length) // size) + turn
        kept = (me * length + place) % size * most + place // size
    x = lax.all_to_all(jnp.take(x, sent, axis, mode="clip"), axes, axis, axis, tiled=True)
    return jnp.take(x, kept, axis, mode="clip")


# The transpose of a permutation is its inverse; autodiff would scatter instead.
_regroup.defvjp(
    lambda axes, to_stripes, axis, x: (_regroup(axes, to_stripes, axis, x), None),
    lambda axes, to_stripes, axis, _, d: (_regroup(axes, not to_stripes, axis, d),),
)
