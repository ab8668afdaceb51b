"""A host's snapshot memory. Imports no JAX.

The memory is in files without a name, which a keeper opens and its workers inherit. No other
host can open them, they take no room in /dev/shm, and they go when the host does.
"""

import errno
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from meshift import boxes
from meshift.elastic.keeper import huge_pages
from meshift.elastic.protocol.snapshot import FROZEN_SLOTS, Leaf, ShardKey, Snapshot
from meshift.transfer import wire
from meshift.transfer.layout import Shape

Shards = Mapping[ShardKey, np.ndarray]
"""The true box of each shard, as `bits_in` gives it."""

_OWN, _PIECES = 0, 1


def bits_in(memory: Any, leaf: Leaf, shape: Shape, offset: int = 0) -> np.ndarray:
    """A view of some memory as part of a leaf. Keepers know no dtype but its width."""
    return wire.bits(np.ndarray(shape, f"V{leaf.itemsize}", memory, offset))


def nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("meshift")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def open_files() -> list[int]:
    """For each slot, a file for the host's own shards and one for pieces of others'."""
    return [nameless_file() for _ in range(2 * FROZEN_SLOTS.stop)]


class SnapshotMemory:
    """One process's view of the files of `open_files`."""

    def __init__(self, host: int, files: Sequence[int]) -> None:
        self.host, self.files = host, files
        self._maps: dict[int, memoryview] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        for file in self.files:
            os.close(file)

    def held_bytes(self) -> int:
        return sum(os.fstat(file).st_size for file in self.files)

    def resize(self, slot: int, sizes: Sequence[int], *, shrink: bool = True) -> None:
        """Sets the bytes for own shards and for pieces. Touching a view of what is cut is fatal."""
        for file, size in zip(self.files[2 * slot :], sizes, strict=False):
            if shrink or size > os.fstat(file).st_size:
                os.ftruncate(file, size)

    def write_own(self, snapshot: Snapshot, shard: Callable[[int, int], np.ndarray]) -> None:
        """Stores `shard(leaf, number)` for each of the host's own."""
        file, segment = self.own_file(snapshot), snapshot.segment(self.host)
        self._allocate(file, segment.size)
        for key, offset in segment.offsets.items():
            # Not through a mapping, which would count towards the worker's memory.
            rest = np.ascontiguousarray(shard(*key)).reshape(-1).view(np.uint8).data
            while rest.nbytes:
                count = os.pwrite(file, rest, offset)
                rest, offset = rest[count:], offset + count

    def own_file(self, snapshot: Snapshot) -> int:
        return self.files[2 * snapshot.slot + _OWN]

    def room(self, snapshot: Snapshot) -> Shards:
        """Views to fill with the host's own shards."""
        segment = snapshot.segment(self.host)
        self._allocate(self.own_file(snapshot), segment.size)
        return self.shards(snapshot, segment.offsets)

    def unmap(self) -> None:
        """Once no view is left, the files stop counting towards this process's memory."""
        self._maps = {}

    def shards(self, snapshot: Snapshot, wanted: Iterable[ShardKey]) -> Shards:
        """Views of some of the host's own shards."""
        views, segment = {}, snapshot.segment(self.host)
        if keys := set(wanted) & segment.offsets.keys():
            memory = self._map(self.own_file(snapshot), segment.size)
        for at, shard in keys:
            leaf = snapshot.sharded.leaves[at]
            shape = boxes.extents(snapshot.own[at].box(leaf.shape, shard))
            views[at, shard] = bits_in(memory, leaf, shape, segment.offsets[at, shard])
        return views

    def own_bytes(self, snapshot: Snapshot) -> memoryview:
        return self._map(self.own_file(snapshot), snapshot.segment(self.host).size)

    def piece(self, snapshot: Snapshot, owner: int) -> memoryview:
        """The host's piece of another's share, to fill or to read."""
        file, pieces = self.files[2 * snapshot.slot + _PIECES], snapshot.pieces(self.host)
        if owner not in pieces:
            raise OSError(errno.ENODATA, f"Host {self.host} holds no piece of that share")
        self._allocate(file, size := sum(map(len, pieces.values())))
        return self._map(file, size)[pieces[owner].start : pieces[owner].stop]

    def _allocate(self, file: int, size: int) -> None:
        with self._lock:
            huge_pages.allocate(file, size)

    def _map(self, file: int, size: int) -> memoryview:
        if os.fstat(file).st_size < size:
            raise OSError(errno.ENODATA, f"Host {self.host} does not hold that snapshot")
        if not size:
            return memoryview(bytearray())
        with self._lock:
            if (found := self._maps.get(file)) is None or len(found) != size:
                found = self._maps[file] = huge_pages.mapped(file, size)
        return found
