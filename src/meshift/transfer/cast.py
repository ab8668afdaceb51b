"""Casts a leaf where it lies, before its bytes travel."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from meshift.transfer.leaves import Leaf


def cast(leaf: Leaf) -> Any:
    """The leaf's value in the dtype of its route."""
    value, dtype = leaf.value, leaf.route.dtype
    if value.dtype == dtype:
        return value
    if isinstance(value, np.ndarray):
        return value.astype(dtype)
    return _converter(dtype, value.sharding)(value)


@functools.lru_cache(maxsize=256)
def _converter(dtype: np.dtype, sharding: Sharding) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda value: value.astype(dtype), out_shardings=sharding)
