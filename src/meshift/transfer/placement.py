"""Gives hosts the places in a new mesh at which the fewest bytes cross the network."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from meshift import boxes
from meshift.extras import needs
from meshift.transfer.layout import Layout, Shape


@dataclass(frozen=True)
class Placement:
    """Hosts in their places.

    Attributes:
        hosts: The host for each rank.
        bytes_between_hosts: What crosses the network with the hosts so placed.
        bytes_in_rank_order: What would cross it with the hosts in the order given.
    """

    hosts: tuple[int, ...]
    bytes_between_hosts: int
    bytes_in_rank_order: int


def place(leaves: Iterable[tuple[Shape, int, Layout, Layout]], hosts: Sequence[int]) -> Placement:
    """Solves the assignment of `hosts` to the ranks `0..len(hosts) - 1`.

    Args:
        leaves: Each leaf's shape, item size, source and target. The source's hosts are real
            ones; the target's are ranks. Ranks that hold nothing are idle places.
        hosts: The hosts to place, which must have the same number of devices each.
    """
    with needs("elastic"):  # Imported late, since it takes a while.
        from scipy.optimize import linear_sum_assignment

    column = {host: at for at, host in enumerate(hosts)}
    present = np.zeros((len(hosts), len(hosts)), np.int64)
    wanted_bytes = 0
    for (shape, itemsize, source, target), count in Counter(leaves).items():
        if 0 in shape:
            continue
        columns = {
            held: [column[host] for host in holders if host in column]
            for held, holders in source.hosts_of.items()
        }
        for wanted, ranks in target.hosts_of.items():
            box = target.box(shape, wanted)
            row = np.zeros(len(hosts), np.int64)
            for held in source.meeting(shape, box):
                shared = boxes.intersect(source.box(shape, held), box)
                row[columns.get(held, [])] += boxes.volume(shared)
            present[list(ranks)] += row * itemsize * count
            wanted_bytes += boxes.volume(box) * itemsize * count * len(ranks)
    _, order = linear_sum_assignment(present, maximize=True)
    kept, kept_in_order = int(present[range(len(hosts)), order].sum()), int(present.trace())
    chosen = tuple(hosts[at] for at in order) if kept > kept_in_order else tuple(hosts)
    return Placement(chosen, wanted_bytes - kept, wanted_bytes - kept_in_order)
