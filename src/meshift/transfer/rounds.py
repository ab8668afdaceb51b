"""Arranges a route's moves in rounds of device-to-device transfers. Imports no JAX."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from meshift import boxes
from meshift.transfer.layout import Layout, Shape
from meshift.transfer.scheduler import Move


class Side(NamedTuple):
    """A layout, and the number that each of its holders has among the devices of both sides."""

    layout: Layout
    devices: Sequence[int]


class Transfer(NamedTuple):
    """A box between two devices, by its corner in the shard of each."""

    sender: int
    read: Shape
    receiver: int
    write: Shape


@dataclass
class Round:
    """Boxes of one size, of which no device sends two or receives two.

    Attributes:
        passes_on: The senders read their target shards, which earlier rounds have filled.
        stays: Every device is its own receiver, so no collective is needed.
    """

    extents: Shape
    passes_on: bool
    stays: bool
    transfers: list[Transfer] = field(default_factory=list)


def rounds(shape: Shape, source: Side, target: Side, moves: Iterable[Move]) -> list[Round]:
    """The rounds, in order, that carry out every host's moves."""
    groups: dict[tuple[bool, bool, Shape], list[tuple[int, Transfer]]] = defaultdict(list)
    for step, move, sender, receiver in _between_devices(source, target, moves):
        home = target.layout.box(shape, move.target)
        origin = home if step else source.layout.box(shape, move.source)
        read, write = (
            tuple(start - at for (start, _), (at, _) in zip(move.box, shard, strict=True))
            for shard in (origin, home)
        )
        key = (step > 0, sender == receiver, boxes.extents(move.box))
        groups[key].append((step, Transfer(sender, read, receiver, write)))
    count = 1 + max(*source.devices, *target.devices)
    return [
        Round(extents, passes_on, stays, transfers)
        for (passes_on, stays, extents), group in sorted(groups.items())
        for transfers in _matchings(group, count)
    ]


def _between_devices(
    source: Side, target: Side, moves: Iterable[Move]
) -> Iterator[tuple[int, Move, int, int]]:
    """`(step, move, sender, receiver)`: a box lands on one device of a host, which shares it."""
    holding, wanting = _by_host(source), _by_host(target)
    for move in moves:
        wanters = wanting[move.receiver, move.target]
        if move.sender == move.receiver:
            holders = holding[move.sender, move.source]
            for turn, device in enumerate(wanters, move.target):
                yield 0, move, device if device in holders else holders[turn % len(holders)], device
            continue
        landing = wanters[move.source % len(wanters)]
        if move.hop:
            relays = wanting[move.sender, move.target]
            yield move.hop, move, relays[move.source % len(relays)], landing
        else:
            holders = holding[move.sender, move.source]
            yield 0, move, holders[move.target % len(holders)], landing
        yield from ((move.hop + 1, move, landing, d) for d in wanters if d != landing)


def _by_host(side: Side) -> dict[tuple[int, int], list[int]]:
    devices = defaultdict(list)
    for host, shard, device in zip(
        side.layout.hosts, side.layout.shards, side.devices, strict=True
    ):
        devices[host, shard].append(device)
    return devices


def _matchings(steps: list[tuple[int, Transfer]], count: int) -> list[list[Transfer]]:
    """Greedy edge colouring, in which a box is passed on as soon as it has arrived.

    Taking transfers by their distance packs regular patterns tightly.
    """

    def order(item: tuple[int, Transfer]) -> tuple[int, int]:
        step, transfer = item
        return step, (transfer.receiver - transfer.sender) % count

    matchings: list[list[Transfer]] = []
    # Sets of rounds, as bits: those in which a device is busy, or has not yet got a box.
    sending: dict[int, int] = defaultdict(int)
    receiving: dict[int, int] = defaultdict(int)
    lacking: dict[tuple[int, Shape], int] = {}
    for step, transfer in sorted(steps, key=order):
        sender, read, receiver, write = transfer
        taken = sending[sender] | receiving[receiver]
        taken |= lacking.get((sender, read), 0) if step else 0
        free = ~taken & (taken + 1)
        sending[sender] |= free
        receiving[receiver] |= free
        lacking[receiver, write] = 2 * free - 1
        if free.bit_length() > len(matchings):
            matchings.append([])
        matchings[free.bit_length() - 1].append(transfer)
    return matchings
