"""The public function."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jax.typing import ArrayLike

from meshift.attention import arguments, backends, sharded
from meshift.attention.cpu import Blockwise
from meshift.attention.cudnn import Cudnn
from meshift.attention.kernel import Kernel, Operands, attend
from meshift.attention.masks import Band
from meshift.attention.ring import Ring


def flash_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    window: int | tuple[int | None, int | None] | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    bias: ArrayLike | None = None,
    soft_cap: float | None = None,
    scale: float | Array | None = None,
    backend: str = "auto",
    mesh: Mesh | AbstractMesh | None = None,
    spec: PartitionSpec | None = None,
    interpret: bool = False,
) -> Array:
    """Computes `softmax(cap(scale * q @ k.T) + bias) @ v` in memory linear in the length.

    Sharded inputs run shard by shard over batch and heads, and as a ring over tokens. Query `i`
    sits at the position of key `i` even if the lengths differ, as in
    `jax.nn.dot_product_attention`. A query that sees no key gives zeros.

    Args:
        q: `[batch, queries, heads, dim]`. Without a batch, leave it out of `k`, `v` and
            `segment_ids` too.
        k: `[batch, keys, key heads, dim]`, where key heads divide heads.
        v: `[batch, keys, key heads, value dim]`.
        causal: Hides the keys after each query.
        window: How many keys a query sees to the `(left, right)` of its own. None on a side is
            no limit, and one number stands for both sides.
        segment_ids: `[batch, tokens]` integers; a query sees only keys with its id. For unequal
            lengths, a tuple of the queries' and the keys'.
        bias: Broadcasts to `[batch, heads, queries, keys]`. `-inf` hides a key.
        soft_cap: Squashes logits to `soft_cap * tanh(logits / soft_cap)`, before the bias.
        scale: By default `dim ** -0.5`.
        backend: "cpu", "gpu", "tpu", "cudnn", or "auto" for the fastest that supports the call.
        mesh: By default that of the inputs, or else of `jax.set_mesh`.
        spec: The mesh axes of `[batch, tokens, heads]`. By default those of `q`. Auto axes hide
            them while tracing; then an axis named `seq` is taken to shard the tokens.
        interpret: Runs the "gpu" or "tpu" kernel in Pallas's interpreter, on any device.

    Returns:
        `[batch, queries, heads, value dim]`, of the type of `q` and sharded like it.

    Raises:
        InputError: The arguments do not fit together, or the back end named cannot take them.
        LayoutError: `spec` does not fit the mesh.
    """
    arrays = [jnp.asarray(a) for a in (q, k, v)]
    if unbatched := all(a.ndim == 3 for a in arrays):
        arrays = [a[None] for a in arrays]
        segment_ids = jax.tree.map(lambda ids: ids[None], segment_ids)
    x, band, scoring = arguments.parse(
        *arrays,
        causal=causal,
        window=window,
        segment_ids=segment_ids,
        bias=bias,
        soft_cap=soft_cap,
        scale=scale,
    )
    mesh = sharded.find_mesh(x, mesh)
    split = sharded.find_split(x, mesh, spec)
    ring = split is not None and split.ways(split.tokens) > 1
    platform = backends.find_platform(x.q, mesh)
    kernel = backends.choose(backend, platform, x, band, scoring, ring, interpret)
    if split is not None and split.guessed and not ring and isinstance(kernel, Blockwise):
        # XLA knows the sharding that tracing hides, and can partition plain JAX by itself.
        kernel, split = dataclasses.replace(kernel, room=None), None
    if x.q.size and x.v.size:
        out = _run(x, kernel, band, split)
    else:
        out = jnp.zeros((*x.q.shape[:3], x.v.shape[3]), x.q.dtype)
    return out[0] if unbatched else out


# Compiled even when called eagerly, and traced once for all the layers of a model.
@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _run(x: Operands, kernel: Kernel | Cudnn, band: Band, split: sharded.Split | None) -> Array:
    ways = 1 if split is None else split.ways(split.tokens)
    if isinstance(kernel, Cudnn):
        body = functools.partial(kernel.attend, band)
    elif split is None or ways == 1:
        body = functools.partial(attend, kernel, band)
    else:
        band = band.padded(x.lengths[1], ways)
        queries, keys = (-(-length // ways) for length in x.lengths)
        ring = Ring.fastest(kernel, split.tokens, ways, (queries, keys), band)
        body = functools.partial(ring.attend, band)
    if split is None:
        if isinstance(kernel, Blockwise) and kernel.room is None:
            # Query heads may be sharded more ways than there are key heads.
            group = x.q.shape[2] // x.k.shape[2]
            x = x._replace(k=jnp.repeat(x.k, group, axis=2), v=jnp.repeat(x.v, group, axis=2))
        return body(x)
    return sharded.run(split, body, x, plain=isinstance(kernel, Blockwise))
