"""Decides who sends which box to whom. Knows nothing of JAX, models or sockets.

Every choice is a function of the two layouts alone, so each host works out its own part and
the parts agree.
"""

import bisect
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from meshift import boxes
from meshift.boxes import Box
from meshift.errors import LayoutError
from meshift.transfer.layout import Layout, Shape

# Replicas each send a part of a box, unless the parts would be too small or many to pay.
_SMALLEST_PART = 1 << 17
_MOST_PARTS = 8


class Move(NamedTuple):
    """One box of a target shard, on its way from one host to another or to the same one.

    Sorted moves are in an order in which every pair of hosts can stream them without deadlock.
    """

    hop: int
    """0 if the sender reads its source shard; else it passes on what reached its target shard."""
    target: int
    source: int
    box: Box
    sender: int
    receiver: int


def moves(
    shape: Shape, itemsize: int, source: Layout, target: Layout, host: int, *, relay: bool = True
) -> list[Move]:
    """The sorted moves that `host` sends, receives or makes within itself.

    A host gets each byte that it lacks once, and none that it has. With `relay`, hosts that want
    the same box form one chain behind each holder; without it, holders send everything.
    The cost follows the number of moves returned.
    """
    if not math.prod(shape):
        return []
    pairs = {
        (held, wanted)
        for wanted in target.shards_of.get(host, ())
        for held in source.meeting(shape, target.box(shape, wanted))
    }
    pairs.update(
        (held, wanted)
        for held in source.shards_of.get(host, ())
        for wanted in target.meeting(shape, source.box(shape, held))
    )
    source_box = functools.cache(functools.partial(source.box, shape))
    target_box = functools.cache(functools.partial(target.box, shape))
    queue_of = functools.cache(_queue)
    found = []
    for held, wanted in pairs:
        holders, wanters = source.hosts_of.get(held), target.hosts_of.get(wanted, ())
        if not holders:
            raise LayoutError(f"No host holds box {source_box(held)} of an array of shape {shape}.")
        box = boxes.intersect(source_box(held), target_box(wanted))
        if host in holders and host in wanters:
            found.append(Move(0, wanted, held, box, host, host))
        queue = queue_of(holders, wanters)
        if not queue:
            continue
        parts = min(len(holders), _MOST_PARTS, boxes.volume(box) * itemsize // _SMALLEST_PART)
        chains = min(len(holders), len(queue)) if relay else len(queue)
        pieces = list(boxes.cut(box, parts))
        for turn, piece in enumerate(pieces):
            first = (held + wanted * chains) * len(pieces) + turn
            for hop, sender, receiver in _legs(host, holders, queue, chains, first, len(pieces)):
                found.append(Move(hop, wanted, held, piece, sender, receiver))
    return sorted(found)


def _queue(holders: tuple[int, ...], wanters: tuple[int, ...]) -> list[int]:
    """The hosts that lack a box, from the holder onward, which makes of an all-gather a ring."""
    lacking = sorted(set(wanters).difference(holders))
    start = bisect.bisect(lacking, holders[0])
    return lacking[start:] + lacking[:start]


def _legs(
    host: int, holders: tuple[int, ...], queue: list[int], chains: int, first: int, stride: int
) -> Iterator[tuple[int, int, int]]:
    """The `(hop, sender, receiver)` that involve `host` as one box goes down `chains` chains."""
    if host in holders:
        places = range(chains)
    else:
        at = queue.index(host)
        places = range(at, min(at + chains + 1, len(queue)), chains)
    for place in places:
        if place < chains:
            turn = first + place * (stride if stride < len(holders) else 1)
            sender = holders[turn % len(holders)]
        else:
            sender = queue[place - chains]
        if host in (sender, queue[place]):
            yield place // chains, sender, queue[place]
