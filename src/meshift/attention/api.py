"""The public function."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from meshift.attention import sharded
from meshift.attention.cpu import Blockwise
from meshift.attention.kernel import Kernel, Operands, attend
from meshift.attention.masks import Band
from meshift.attention.ring import Ring
from meshift.attention.tiles import Scoring


def flash_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    window: Any = None,
    segment_ids: Any = None,
    bias: Any = None,
    soft_cap: Any = None,
    scale: Any = None,
    backend: str = "auto",
    mesh: Any = None,
    spec: Any = None,
) -> Array:
    if bias is not None:
        bias = jnp.asarray(bias)
        bias = bias.reshape((1,) * (4 - bias.ndim) + bias.shape)
    ids = None if segment_ids is None else jnp.asarray(segment_ids)
    x = Operands(*map(jnp.asarray, (q, k, v)), bias, ids, ids)
    band = Band(
        None if window is None else -window[0],
        0 if causal else None if window is None else window[1],
    )
    kernel = Blockwise(Scoring(x.q.shape[3] ** -0.5 if scale is None else scale, soft_cap))
    return _run(x, kernel, band, sharded.find_split(x, sharded.find_mesh(x, mesh), spec))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _run(x: Operands, kernel: Kernel, band: Band, split: sharded.Split | None) -> Array:
    if split is None:
        return attend(kernel, band, x)
    ways = split.ways(split.tokens)
    if ways == 1:
        return sharded.run(split, functools.partial(attend, kernel, band), x, True)
    band = band.padded(x.lengths[1], ways)
    queries, keys = (-(-length // ways) for length in x.lengths)
    ring = Ring.fastest(kernel, split.tokens, ways, (queries, keys), band)
    return sharded.run(split, functools.partial(ring.attend, band), x, True)
