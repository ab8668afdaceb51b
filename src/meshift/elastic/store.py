"""A host's snapshot memory, and pulling shards out of other hosts'. Imports no JAX.

The memory is in files without a name, which a keeper opens and its workers inherit. No other
host can open them, they take no room in /dev/shm, and they go when the host does.
"""

import contextlib
import dataclasses
import errno
import mmap
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from meshift import boxes
from meshift.elastic.snapshot import Leaf, Snapshot
from meshift.transfer import wire
from meshift.transfer.layout import Layout
from meshift.transfer.scheduler import Move, moves

Shards = Mapping[tuple[int, int], np.ndarray]
"""What `shard_in` gives, by leaf and shard."""

_OWN, _COPIES = 0, 1
_MOST_PULLS = 8


def shard_in(memory: Any, leaf: Leaf, layout: Layout, offset: int = 0) -> np.ndarray:
    """A view of some memory as the bits of one shard. Keepers know no dtype but its width."""
    shape = layout.shard_shape(leaf.shape)
    return wire.bits(np.ndarray(shape, f"V{leaf.itemsize}", memory, offset))


def open_files() -> list[int]:
    """For each of the two slots, a file for the host's own shards and one for copies."""

    def nameless() -> int:
        if hasattr(os, "memfd_create"):
            return os.memfd_create("meshift-snapshot")
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())

    return [nameless() for _ in range(4)]


class Store:
    """One host's view of the files of `open_files`."""

    def __init__(self, host: int, files: Sequence[int]) -> None:
        self.host, self.files = host, files
        self._maps: dict[int, mmap.mmap] = {}

    def held_bytes(self) -> int:
        return sum(os.fstat(file).st_size for file in self.files)

    def write_own(self, snapshot: Snapshot, shard: Callable[[int, int], np.ndarray]) -> int:
        """Stores `shard(leaf, number)` for each of the host's own, and returns the bytes."""
        file, shelf = self.files[2 * snapshot.slot + _OWN], snapshot.shelves(self.host)[_OWN]
        os.ftruncate(file, shelf.size)
        for key, offset in shelf.offsets.items():
            # Not through a mapping, where a lack of memory is a signal instead of an error.
            rest = np.ascontiguousarray(shard(*key)).reshape(-1).view(np.uint8).data
            while rest.nbytes:
                count = os.pwrite(file, rest, offset)
                rest, offset = rest[count:], offset + count
        return shelf.size

    def make_room_for_copies(self, snapshot: Snapshot) -> None:
        file, shelf = self.files[2 * snapshot.slot + _COPIES], snapshot.shelves(self.host)[_COPIES]
        os.ftruncate(file, shelf.size)
        if shelf.size and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file, 0, shelf.size)

    def shards(self, snapshot: Snapshot, wanted: Iterable[tuple[int, int]]) -> Shards:
        """Views of some of the shards that the host keeps of a snapshot."""
        views, keys = {}, set(wanted)
        for kind, shelf in enumerate(snapshot.shelves(self.host)):
            # Others ask for a host's own shards before it has even made room for copies.
            if here := keys & shelf.offsets.keys():
                memory = self._map(self.files[2 * snapshot.slot + kind], shelf.size)
            for at, shard in here:
                leaf, offset = snapshot.sharded.leaves[at], shelf.offsets[at, shard]
                views[at, shard] = shard_in(memory, leaf, snapshot.own[at], offset)
        return views

    def _map(self, file: int, size: int) -> mmap.mmap | bytearray:
        if os.fstat(file).st_size < size:
            raise OSError(errno.ENODATA, f"Host {self.host} does not hold that snapshot")
        if size and len(self._maps.get(file, b"")) != size:
            self._maps[file] = mmap.mmap(file, size)
        return self._maps[file] if size else bytearray()

    def serve(self, channel: wire.Channel) -> None:
        """Answers one request that `pull` made."""
        request = channel.receive()
        snapshot = Snapshot.read(request["snapshot"])
        started = time.thread_time()
        leaves = snapshot.sharded.leaves
        kept = self.shards(snapshot, ((at, shard) for at, shard, _ in request["boxes"]))
        channel.send_arrays(
            kept[at, shard][boxes.index(box, snapshot.own[at].box(leaves[at].shape, shard))]
            for at, shard, box in request["boxes"]
        )
        channel.send(time.thread_time() - started)


@dataclasses.dataclass(frozen=True)
class Pulled:
    bytes_between_hosts: int
    cpu_s: float


def pull(
    store: Store,
    snapshot: Snapshot,
    sources: Sequence[Layout],
    targets: Sequence[Layout],
    into: Shards,
    reach: Callable[[int], AbstractContextManager[wire.Channel]],
) -> Pulled:
    """Fills `into`, shards of `targets`, from the host's own store and from other keepers."""
    leaves = snapshot.sharded.leaves
    by_sender: dict[int, list[tuple[int, Move]]] = defaultdict(list)
    for at, (leaf, source, target) in enumerate(zip(leaves, sources, targets, strict=True)):
        for move in moves(leaf.shape, leaf.itemsize, source, target, store.host, relay=False):
            if move.receiver == store.host and (at, move.target) in into:
                by_sender[move.sender].append((at, move))

    def part(shards: Shards, layout: Layout, at: int, shard: int, box: boxes.Box) -> np.ndarray:
        return shards[at, shard][boxes.index(box, layout.box(leaves[at].shape, shard))]

    def fetch(sender: int) -> Pulled:
        started, wanted = time.thread_time(), by_sender[sender]
        parts = [part(into, targets[at], at, move.target, move.box) for at, move in wanted]
        if sender == store.host:
            kept = store.shards(snapshot, ((at, move.source) for at, move in wanted))
            for (at, move), out in zip(wanted, parts, strict=True):
                out[...] = part(kept, sources[at], at, move.source, move.box)
            return Pulled(0, time.thread_time() - started)
        with reach(sender) as channel:
            request = [(at, move.source, move.box) for at, move in wanted]
            channel.send({"snapshot": snapshot.describe(), "boxes": request})
            channel.receive_arrays(parts)
            cpu_s = channel.receive() + time.thread_time() - started
        return Pulled(sum(out.nbytes for out in parts), cpu_s)

    pool = ThreadPoolExecutor(_MOST_PULLS)
    try:
        done = list(pool.map(fetch, by_sender))
    finally:
        # After a failure, another pull may be waiting for a host that hangs.
        pool.shutdown(wait=False, cancel_futures=True)
    return Pulled(sum(d.bytes_between_hosts for d in done), sum(d.cpu_s for d in done))


def keeper_channel(
    addresses: Mapping[str, wire.Address], host: int, secret: bytes, timeout: float
) -> AbstractContextManager[wire.Channel]:
    return contextlib.closing(wire.connect(addresses[str(host)], secret, f"host {host}", timeout))
