"""Host memory for new shards: aligned, in huge pages, and given back when a source is freed."""

import ctypes
import gc
import weakref
from collections.abc import Sequence

import numpy as np

# JAX adopts a buffer without a copy only at this alignment.
ALIGNMENT = 64
# Fresh pages cost more than the copy into them, unless they are huge pages, which NumPy asks for
# in large allocations. So leaves share slabs; a slab lives as long as any leaf in it.
_SLAB_BYTES = 32 << 20
# Counters and norms outlive their neighbours too often to be allowed to pin a slab.
_SMALLEST_IN_SLAB = 1 << 15


class Pool:
    """Slabs whose arrays have been dropped, kept for the next move of the same layout."""

    def __init__(self) -> None:
        self._free: dict[int, list[np.ndarray]] = {}

    def take(self, size: int) -> np.ndarray:
        free = self._free.setdefault(size, [])
        owner = free.pop() if free else np.empty(size, np.uint8)
        # Views keep the lease alive, but not a plain view of the owner, which NumPy would skip.
        lease = np.frombuffer(owner.data, np.uint8)
        weakref.finalize(lease, _give_back, weakref.ref(self), owner)
        return lease


def _give_back(reference: weakref.ref[Pool], owner: np.ndarray) -> None:
    if (pool := reference()) is not None:
        pool._free[owner.size].append(owner)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def carve(sizes: Sequence[int], pool: Pool | None = None) -> list[np.ndarray]:
    """An aligned, uninitialised byte array of each size."""
    slabs: list[list[int]] = []
    current: list[int] = []
    filled = 0
    for at, size in enumerate(sizes):
        if size < _SMALLEST_IN_SLAB:
            slabs.append([at])
            continue
        current.append(at)
        filled += size
        if filled >= _SLAB_BYTES:
            slabs.append(current)
            current, filled = [], 0
    carved = {}
    for members in filter(None, [*slabs, current]):
        total = sum(aligned(sizes[at]) for at in members) + ALIGNMENT
        pooled = pool is not None and total > _SMALLEST_IN_SLAB
        slab = pool.take(total) if pool and pooled else np.empty(total, np.uint8)
        start = -slab.__array_interface__["data"][0] % ALIGNMENT
        for at in members:
            carved[at] = slab[start : start + sizes[at]]
            start += aligned(sizes[at])
    return [carved[at] for at in range(len(sizes))]


def collect() -> None:
    """Drops the NumPy buffers of deleted arrays, which JAX holds until a collection."""
    gc.collect(0)


def trim() -> None:
    """Returns freed memory to the system: glibc keeps what it frees between live blocks."""
    collect()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
