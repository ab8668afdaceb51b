"""Sends a host's share to other keepers in pieces, and reads a lost one back. Imports no JAX."""

import contextlib
import functools
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import xxhash

from meshift.elastic.keeper.peer_requests import GetPiece, PutPiece, Reach, send_request
from meshift.elastic.keeper.snapshot_memory import SnapshotMemory
from meshift.elastic.protocol.dispersal import CHECKSUM_BYTES, Share
from meshift.elastic.protocol.failure import Cause, Failed, Failure
from meshift.elastic.protocol.snapshot import Holding, Snapshot
from meshift.errors import PeerError
from meshift.transfer import wire

# Shorter sends cost more for each byte.
_BYTES_A_SEND = 1 << 18

_Checksum = Callable[[int, Any], bytes]
_Holders = list[tuple[wire.Channel, _Checksum]]


@functools.cache
def _coder(needed: int, pieces: int) -> Any:
    from pyeclib.ec_iface import ECDriver  # Imported late, since small jobs code nothing.

    # With ISA-L's other matrix, Vandermonde's, some choices of pieces cannot be decoded.
    return ECDriver(k=needed, m=pieces - needed, ec_type="isa_l_rs_cauchy")


def _decode(share: Share, blocks: list[memoryview]) -> Sequence[bytes | memoryview]:
    if share.is_coded:
        return [_coder(share.needed, len(share.holders)).decode(list(map(bytes, blocks)))]
    return blocks


def _checksums(serial: int, owner: int, holder: int) -> _Checksum:
    """Seeded with a block's place, so a sound block of another snapshot or stripe fails too."""
    seed = xxhash.xxh32_intdigest(struct.pack("!3q", serial, owner, holder)) << 32
    return lambda stripe, block: xxhash.xxh3_64_digest(block, seed + stripe)


def disperse(store: SnapshotMemory, snapshot: Snapshot, reach: Reach) -> float:
    """Returns once every holder has its piece, with the processor time that all spent on it."""
    started, owner = time.thread_time(), store.host
    if not (share := snapshot.shares.get(owner)) or not share.size:
        return 0.0
    with contextlib.ExitStack() as stack:
        channels = [stack.enter_context(reach(holder)) for holder in share.holders]
        for channel in channels:
            send_request(channel, PutPiece(snapshot.slot, snapshot.serial, owner))
        data = store.own_bytes(snapshot)
        checksums = [_checksums(snapshot.serial, owner, holder) for holder in share.holders]
        for channel in channels:
            if refusal := channel.receive():
                raise PeerError(f"There is no room for a piece on {channel.peer}: {refusal}")
        holders = list(zip(channels, checksums, strict=True))
        if share.is_coded:
            _send_coded(share, data, holders)
        else:
            _send_plain(share, data, store.own_file(snapshot), holders)
        holders_s: float = sum(channel.receive() for channel in channels)
    return holders_s + time.thread_time() - started


def _send_coded(share: Share, data: memoryview, holders: _Holders) -> None:
    coder, size = _coder(share.needed, len(holders)), share.stripe_bytes
    at_once = max(1, _BYTES_A_SEND // share.block_bytes)
    for first in range(0, share.stripes, at_once):
        stripes = range(first, min(first + at_once, share.stripes))
        coded = [coder.encode(bytes(data[n * size : (n + 1) * size])) for n in stripes]
        for at, (channel, checksum) in enumerate(holders):
            blocks = zip(stripes, (each[at] for each in coded), strict=True)
            channel.send_buffers([x for n, one in blocks for x in (one, checksum(n, one))])


def _send_plain(share: Share, data: memoryview, file: int, holders: _Holders) -> None:
    """`data` is a view of `file`, whose pages go to the network as they are."""
    for stripe in range(share.stripes):
        for at, (channel, checksum) in enumerate(holders):
            start = stripe * share.stripe_bytes + at * share.block_bytes
            digest = checksum(stripe, data[start : start + share.block_bytes])
            channel.send_file(file, start, start + share.block_bytes)
            channel.send_buffers([digest])


def receive(
    store: SnapshotMemory,
    snapshot: Snapshot,
    channel: wire.Channel,
    owner: int,
    arrived: Callable[[], object],
) -> None:
    started = time.thread_time()
    try:
        piece = store.piece(snapshot, owner)
    except OSError as error:
        return channel.send(str(error))
    channel.send("")
    channel.receive_buffers([piece])
    arrived()
    channel.send(time.thread_time() - started)


def serve(store: SnapshotMemory, snapshot: Snapshot, channel: wire.Channel, owner: int) -> None:
    """Gives each range of a piece that is asked for, until the reader hangs up."""
    piece = store.piece(snapshot, owner)
    while True:
        start, stop = channel.receive()
        channel.send_buffers([piece[start:stop]])


class ShareReader:
    """Reads a lost host's share from its holders, and uses no block that fails its checksum."""

    def __init__(
        self, holding: Holding, owner: int, connect: Callable[[int], wire.Channel]
    ) -> None:
        self._snapshot, self._owner, self._connect = holding.snapshot, owner, connect
        self._share, self._holders = holding.snapshot.shares[owner], holding.holders(owner)
        self._channels: dict[int, wire.Channel] = {}
        self._buffer, self._stripes = bytearray(), range(0)
        self._records: dict[int, bytearray] = {}

    def read(self, start: int, stop: int) -> memoryview:
        """Good until the next call. Small shards in a row cost one read of their stripe."""
        size = self._share.stripe_bytes
        stripes = range(start // size, -(-stop // size))
        if stripes[0] not in self._stripes or stripes[-1] not in self._stripes:
            if len(self._buffer) < len(stripes) * size:
                self._buffer = bytearray(len(stripes) * size)
            filled, self._stripes = 0, stripes
            for blocks in self._sound_blocks(stripes):
                for part in _decode(self._share, blocks):
                    memoryview(self._buffer)[filled : filled + len(part)] = part
                    filled += len(part)
        first = self._stripes[0] * size
        return memoryview(self._buffer)[start - first : stop - first]

    def _sound_blocks(self, stripes: range) -> list[list[memoryview]]:
        """Enough for each stripe. Further holders are asked only in place of damaged blocks."""
        needed, unasked, damaged = self._share.needed, list(self._holders), set[int]()
        found: list[list[memoryview]] = [[] for _ in stripes]
        while lacking := max(0, needed - min(map(len, found))):
            if lacking > len(unasked):
                message = (
                    f"The snapshot of step {self._snapshot.step} is damaged: what host"
                    f" {min(damaged)} holds of host {self._owner}'s share is not what it was sent."
                )
                raise Failed(Failure(Cause.PEER, message, damaged=self._snapshot.serial))
            asked, unasked = unasked[:lacking], unasked[lacking:]
            for holder in asked:
                self._ask(holder, stripes)
            for holder in asked:
                for blocks, block in zip(found, self._checked(holder, stripes), strict=True):
                    if block is None:
                        damaged.add(holder)
                    else:
                        blocks.append(block)
        return found

    def _ask(self, holder: int, stripes: range) -> None:
        if holder not in self._channels:
            self._channels[holder] = self._connect(holder)
            request = GetPiece(self._snapshot.slot, self._snapshot.serial, self._owner)
            send_request(self._channels[holder], request)
        size = self._share.record_bytes
        self._channels[holder].send([stripes.start * size, stripes.stop * size])

    def _checked(self, holder: int, stripes: range) -> Iterator[memoryview | None]:
        size = self._share.record_bytes
        checksum = _checksums(self._snapshot.serial, self._owner, holder)
        if len(self._records.get(holder, b"")) < len(stripes) * size:
            self._records[holder] = bytearray(len(stripes) * size)
        records = memoryview(self._records[holder])[: len(stripes) * size]
        self._channels[holder].receive_buffers([records])
        for at, stripe in enumerate(stripes):
            record = records[at * size : (at + 1) * size]
            block = record[:-CHECKSUM_BYTES]
            yield block if checksum(stripe, block) == record[-CHECKSUM_BYTES:] else None
