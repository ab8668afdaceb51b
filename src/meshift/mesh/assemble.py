"""Global arrays from single-device shards."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.sharding import Sharding

from meshift.errors import LayoutError, listing
from meshift.notation import leaf_text


def assemble(
    shape: Sequence[int], sharding: Sharding, shards: Iterable[jax.Array], *, dtype: Any = None
) -> jax.Array:
    """Builds a global array from this process's shards, copying nothing.

    The result shares the shards' buffers, which it holds in the sharding's order.

    Args:
        shape: The global shape.
        sharding: May span devices of other processes, or only those.
        shards: One single-device array for each of this process's devices in `sharding`,
            in any order.
        dtype: Needed where this process has no shard; otherwise checked against the shards.

    Raises:
        LayoutError: A device is missing, extra or repeated, or a shard does not fit.
    """
    shape, shards = tuple(shape), list(shards)
    if not isinstance(sharding, Sharding):
        raise LayoutError(f"A {type(sharding).__name__} is no sharding. Give a NamedSharding.")
    for at, shard in enumerate(shards):
        if not isinstance(shard, jax.Array) or shard.sharding.num_devices != 1:
            raise LayoutError(
                f"Shard {at} is not an array on one device. Place it with jax.device_put,"
                " or take the .data of one of an array's addressable_shards."
            )
    if dtype is None:
        if not shards:
            raise LayoutError("This process gives no shard to assemble, so it must give dtype=.")
        dtype = Counter(shard.dtype for shard in shards).most_common(1)[0][0]
    elif not jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    try:
        devices = sharding.addressable_devices_indices_map(shape)
        shard_shape = sharding.shard_shape(shape)
    except (ValueError, IndexError) as error:
        raise LayoutError(f"Shape {shape} does not fit {sharding}: {error}") from None
    given = {next(iter(shard.sharding.device_set)): shard for shard in shards}
    if not (
        len(given) == len(shards)
        and given.keys() == devices.keys()
        and all(_flaw(shard, shard_shape, dtype, sharding) is None for shard in shards)
    ):
        text = leaf_text(shape, dtype, getattr(sharding, "spec", ()))
        raise LayoutError(
            listing(
                f"The shards do not make {text}",
                _misfits(shards, list(devices), shard_shape, dtype, sharding),
                f"Give one {leaf_text(shard_shape, dtype)} for each of this process's devices"
                " in the sharding.",
            )
        )
    ordered = [given[device] for device in devices]
    return jax.make_array_from_single_device_arrays(shape, sharding, ordered, dtype=dtype)


def _flaw(shard: jax.Array, shape: tuple[int, ...], dtype: Any, sharding: Sharding) -> str | None:
    if shard.is_deleted():
        return "its shard was deleted or donated"
    if shard.shape != shape or shard.dtype != dtype:
        return f"its shard is {leaf_text(shard.shape, shard.dtype)}"
    if shard.sharding.memory_kind != sharding.memory_kind:
        return f"its shard is in {shard.sharding.memory_kind} memory, not {sharding.memory_kind}"
    return None


def _misfits(
    shards: list[jax.Array],
    devices: list[jax.Device],
    shape: tuple[int, ...],
    dtype: Any,
    sharding: Sharding,
) -> list[tuple[str, str]]:
    homes = [next(iter(shard.sharding.device_set)) for shard in shards]
    counts = Counter(homes)
    rows = [(device, "missing: it has no shard") for device in devices if device not in counts]
    rows += [(device, "extra: not in the sharding") for device in counts if device not in devices]
    rows += [(device, f"repeated: it has {n} shards") for device, n in counts.items() if n > 1]
    flaws = (_flaw(shard, shape, dtype, sharding) for shard in shards)
    rows += [(device, flaw) for device, flaw in zip(homes, flaws, strict=True) if flaw]
    return [(f"{device} ({device!r})", flaw) for device, flaw in rows]
