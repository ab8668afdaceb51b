"""Compares, or overwrites, what should be equal copies along one axis of a mesh."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshift.jax_private import local_shards
from meshift.mesh.assemble import assemble
from meshift.mesh.parts import on_mesh, regroup


def differing(arrays: Sequence[Any], mesh: Mesh, axis: str) -> np.ndarray:
    """Whether each array's bits at each index of the axis differ from those at index 0.

    Devices sum up their own shards, and only 8 bytes a shard travel, in one collective.
    """
    if not mesh.local_devices:
        return np.zeros((mesh.shape[axis], len(arrays)), bool)
    with jax.set_mesh(mesh):
        sums = [local_shards(_checksums(mesh, x.sharding.spec)(_on_device(x))) for x in arrays]
        rows = {device: np.stack([s[device] for s in sums], 1) for device in mesh.local_devices}
        if mesh.is_multi_process:
            every = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
            shards = [jax.device_put(row, device) for device, row in rows.items()]
            table = np.asarray(_gather(mesh)(assemble((mesh.size, len(arrays), 2), every, shards)))
        else:
            table = np.concatenate([rows[device] for device in mesh.devices.flat])
    table = np.moveaxis(table.reshape(*mesh.axis_sizes, -1, 2), mesh.axis_names.index(axis), 0)
    unequal = (table != table[0]).any(axis=-1)
    return unequal.reshape(len(table), -1, len(arrays)).any(axis=1)


def spread_first(array: Any, axis: str, kept: int) -> jax.Array:
    """The array with the shards at index 0 of the axis copied over those from index `kept` on."""
    mesh = array.sharding.mesh
    if not mesh.local_devices:
        return array
    if mesh.is_multi_process:
        with jax.set_mesh(mesh):
            spread = _broadcast(mesh, array.sharding.spec, axis)(_on_device(array))
            shards = local_shards(jax.device_put(spread, array.sharding).block_until_ready())
    else:
        shards = local_shards(array)
        lines = np.moveaxis(mesh.devices, mesh.axis_names.index(axis), -1)
        pairs = [(line[0], d) for line in lines.reshape(-1, mesh.shape[axis]) for d in line[kept:]]
        copies = jax.device_put(
            [shards[source] for source, _ in pairs], [shards[d].sharding for _, d in pairs]
        )
        shards.update(zip([device for _, device in pairs], copies, strict=True))
    return regroup(array, -1, on_mesh(array.sharding, mesh), axis, shards)


def _on_device(array: Any) -> jax.Array:
    if "host" not in (array.sharding.memory_kind or ""):
        return array
    return jax.device_put(array, NamedSharding(array.sharding.mesh, array.sharding.spec))


def _bits(x: jax.Array) -> jax.Array:
    """As unsigned integers of 8 bits or more. A complex number takes a new first dimension."""
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag])
    if x.dtype != bool:
        x = lax.bitcast_convert_type(x, _unsigned(x.dtype))
    return x.astype(f"uint{8 * x.dtype.itemsize}")


def _from_bits(bits: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype.kind == "c":
        return lax.complex(*_from_bits(bits, np.finfo(dtype).dtype))
    if dtype.kind == "b":
        return bits != 0
    return lax.bitcast_convert_type(bits.astype(_unsigned(dtype)), dtype)


def _unsigned(dtype: np.dtype) -> np.dtype:
    return jnp.dtype(f"uint{jax.dtypes.itemsize_bits(dtype)}")


def _scramble(words: jax.Array, factor: int) -> jax.Array:
    """One to one, so a change to a single word always changes the sum."""
    for shift in (16, 13):
        words = (words ^ (words >> shift)) * np.uint32(factor)
    return words ^ (words >> 16)


@functools.lru_cache(maxsize=256)
def _checksums(mesh: Mesh, spec: PartitionSpec) -> Any:
    def checksum(shard: jax.Array) -> jax.Array:
        bits = _bits(shard)
        if bits.dtype.itemsize == 8:
            bits = lax.bitcast_convert_type(bits, np.uint32)
        words = bits.ravel().astype(np.uint32)
        places = lax.iota(np.uint32, words.size)
        sums = [
            _scramble(words + _scramble(places, a), b).sum(dtype=np.uint32)
            for a, b in ((0x9E3779B1, 0x85EBCA6B), (0x27D4EB2F, 0xC2B2AE35))
        ]
        return jnp.stack(sums)[None]

    every = PartitionSpec(mesh.axis_names)
    return jax.jit(
        jax.shard_map(checksum, mesh=mesh, in_specs=spec, out_specs=every, check_vma=False)
    )


@functools.lru_cache(maxsize=256)
def _gather(mesh: Mesh) -> Any:
    return jax.jit(lambda table: table, out_shardings=NamedSharding(mesh, PartitionSpec()))


@functools.lru_cache(maxsize=256)
def _broadcast(mesh: Mesh, spec: PartitionSpec, axis: str) -> Any:
    def broadcast(shard: jax.Array) -> jax.Array:
        # As integers: collectives rewrite bfloat16 NaNs, and a sum of floats loses -0.0.
        bits = _bits(shard)
        own = jnp.where(lax.axis_index(axis) == 0, bits, jnp.zeros_like(bits))
        return _from_bits(lax.psum(own, axis), shard.dtype)

    return jax.jit(
        jax.shard_map(broadcast, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    )
