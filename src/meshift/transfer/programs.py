"""The XLA programs that move a bucket of leaves with one route."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshift.transfer.layout import Shape
from meshift.transfer.rounds import Round

AXIS = "devices"
Program = Callable[..., list[jax.Array]]


def by_rounds(union: Mesh, rounds: Sequence[Round], shard: Shape, window_bytes: int) -> Program:
    """A program that takes source shards to target shards of shape `shard`, a pair a leaf.

    Its arrays are replicated over `union` in name only: each device holds its own shard, or
    anything where it has none. No buffer of a collective exceeds `window_bytes`.
    """

    def move(*shards: jax.Array) -> list[jax.Array]:
        dtype, alone = shards[0].dtype, len(shards) == 1
        # A lone leaf may be large, so its boxes become integers one at a time and not in a copy.
        source = shards[0][None] if alone else _pack(shards)
        # XLA may widen narrow floats even to put a slice in place.
        bare = alone and dtype.itemsize >= 4
        target = lax.empty(
            (len(shards), *shard), dtype if bare else jax.eval_shape(_bits, source).dtype
        )
        for one in rounds:
            most = max(1, window_bytes // (len(shards) * source.dtype.itemsize))
            target = _round(one, union.size, _window(one.extents, most), source, target)
            # Without this, XLA may cut every round's box out before it sends the first.
            source, target = lax.optimization_barrier((source, target))
        return [target[0]] if bare else _unpack(target, dtype)

    everywhere = PartitionSpec()
    mapped = jax.shard_map(
        move, mesh=union, in_specs=everywhere, out_specs=everywhere, check_vma=False
    )
    return jax.jit(mapped)


def by_xla(source: NamedSharding, target: NamedSharding) -> Program:
    """A program that leaves the collective to XLA, for shardings on one mesh with Auto axes."""

    def stacked(array: jax.Array, like: NamedSharding) -> jax.Array:
        sharding = NamedSharding(like.mesh, PartitionSpec(None, *like.spec))
        return lax.with_sharding_constraint(array, sharding)

    def move(*arrays: jax.Array) -> list[jax.Array]:
        # The barriers keep XLA from moving the collective to the far side of the bitcasts.
        packed = lax.optimization_barrier(stacked(_pack(arrays), source))
        moved = lax.optimization_barrier(stacked(stacked(packed, source), target))
        return _unpack(moved, arrays[0].dtype)

    return jax.jit(move, out_shardings=target)


@functools.lru_cache(maxsize=1024)
def filler(shape: Shape, dtype: np.dtype, devices: tuple[jax.Device, ...]) -> Callable[[], Any]:
    """A program that makes a stand-in shard on each of these devices."""
    everywhere = NamedSharding(Mesh(np.array(devices), AXIS), PartitionSpec())
    return jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=everywhere)


def _pack(arrays: Sequence[jax.Array]) -> jax.Array:
    return jnp.stack([_bits(array) for array in arrays])


def _unpack(packed: jax.Array, dtype: np.dtype) -> list[jax.Array]:
    return [_typed(array, dtype) for array in jnp.unstack(packed)]


def _bits(array: jax.Array) -> jax.Array:
    """As unsigned integers: collectives rewrite bfloat16 NaNs, and refuse some types."""
    dtype = array.dtype
    if dtype.kind not in "bc":
        array = lax.bitcast_convert_type(array, _unsigned(dtype))
    return array if dtype.kind == "c" else array.astype(f"u{dtype.itemsize}")


def _typed(bits: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype.kind in "bc":
        return bits.astype(dtype)
    return lax.bitcast_convert_type(bits.astype(_unsigned(dtype)), dtype)


def _unsigned(dtype: np.dtype) -> np.dtype:
    return jnp.dtype(f"uint{jax.dtypes.itemsize_bits(dtype)}")


def _window(extents: Shape, most: int) -> Shape:
    """A box of at most `most` elements, of which few cover `extents` with little overlap."""
    sizes = list(extents)
    for dim, size in enumerate(extents):
        fits = max(1, most // math.prod(sizes[dim + 1 :]))
        sizes[dim] = -(-size // -(-size // fits))
    return tuple(sizes)


def _round(one: Round, count: int, window: Shape, source: jax.Array, target: jax.Array) -> Any:
    rank, sizes = len(window), (len(source), *window)
    table = np.zeros((count, 2 * rank + 1), np.int32)
    for sender, read, receiver, write in one.transfers:
        table[sender, :rank] = read
        table[receiver, rank:] = (*write, 1)
    mine = lax.dynamic_index_in_dim(jnp.asarray(table), lax.axis_index(AXIS), keepdims=False)
    pairs = [(transfer.sender, transfer.receiver) for transfer in one.transfers]

    def step(target: jax.Array, shift: Any) -> tuple[jax.Array, None]:
        read, write = (
            [np.int32(0), *(mine[start + dim] + shift[dim] for dim in range(rank))]
            for start in (0, rank)
        )
        origin = target if one.passes_on else source
        origin = origin if origin.dtype == target.dtype else _bits(origin)
        box = _bits(lax.dynamic_slice(origin, read, sizes, allow_negative_indices=False))
        if not one.stays:
            box = lax.ppermute(box, AXIS, pairs)
        if len(pairs) < count:
            before = lax.dynamic_slice(target, write, sizes, allow_negative_indices=False)
            box = lax.select(mine[-1] == 1, box, _bits(before))
        box = _typed(box, target.dtype)
        return lax.dynamic_update_slice(target, box, write, allow_negative_indices=False), None

    starts = (
        [min(at, size - part) for at in range(0, size, part)]
        for size, part in zip(one.extents, window, strict=True)
    )
    shifts = np.array(list(itertools.product(*starts)), np.int32)
    if len(shifts) == 1:
        return step(target, shifts[0])[0]
    return lax.scan(step, target, shifts)[0]
