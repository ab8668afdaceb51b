"""Which host keeps which shard of a snapshot, and where. Pure, and without JAX."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from meshift.notation import parse_mesh
from meshift.transfer.layout import Layout, Shape, mesh_layout
from meshift.transfer.memory import aligned


class Leaf(NamedTuple):
    shape: Shape
    itemsize: int
    axes: tuple[tuple[str, ...], ...]

    def shard_bytes(self, layout: Layout) -> int:
        return math.prod(layout.shard_shape(self.shape)) * self.itemsize


@dataclass(frozen=True)
class Sharded:
    """How the state lies on a mesh, whichever hosts that is made of."""

    mesh: str
    leaves: tuple[Leaf, ...]

    def layouts(self, hosts: Sequence[int], devices_per_host: int) -> list[Layout]:
        """Each leaf's layout, when the mesh takes the devices of `hosts` in order."""
        sizes = parse_mesh(self.mesh)
        owners = [hosts[at // devices_per_host] for at in range(math.prod(sizes.values()))]
        layout = functools.cache(lambda axes: mesh_layout(sizes, axes, owners))
        return [layout(leaf.axes) for leaf in self.leaves]

    @classmethod
    def read(cls, fields: dict[str, Any]) -> "Sharded":
        """Undoes `vars` and JSON."""
        leaves = (
            Leaf(tuple(shape), itemsize, tuple(map(tuple, axes)))
            for shape, itemsize, axes in fields["leaves"]
        )
        return cls(fields["mesh"], tuple(leaves))


class Shelf(NamedTuple):
    """Shards laid end to end: the offset of each `(leaf, shard)`, and the bytes in all."""

    offsets: dict[tuple[int, int], int]
    size: int


@dataclass(frozen=True)
class Snapshot:
    """The state before `step`, spread over the keepers of `hosts`, which are in rank order.

    Keepers have two slots, so that one snapshot stays whole while the next is written.
    """

    step: int
    slot: int
    sharded: Sharded
    hosts: tuple[int, ...]
    devices_per_host: int
    copies: int

    @cached_property
    def own(self) -> list[Layout]:
        """For each leaf, the shards that hosts have on their devices."""
        return self.sharded.layouts(self.hosts, self.devices_per_host)

    @cached_property
    def kept(self) -> list[Layout]:
        """For each leaf, the shards that keepers hold: their host's own, and copies."""
        copied = functools.cache(lambda own: with_copies(own, self.hosts, self.copies))
        return [copied(own) for own in self.own]

    def among(self, hosts: Collection[int]) -> list[Layout]:
        """For each leaf, what the keepers of `hosts` hold."""

        @functools.cache
        def remaining(kept: Layout) -> Layout:
            pairs = [pair for pair in zip(kept.shards, kept.hosts, strict=True) if pair[1] in hosts]
            return Layout(kept.grid, tuple(p[0] for p in pairs), tuple(p[1] for p in pairs))

        return [remaining(kept) for kept in self.kept]

    def whole_among(self, hosts: Collection[int]) -> bool:
        return all(len(left.hosts_of) == math.prod(left.grid) for left in set(self.among(hosts)))

    def shelves(self, host: int) -> tuple[Shelf, Shelf]:
        """Where a keeper has its host's own shards, and where its copies of others'."""
        own: list[tuple[int, int]] = []
        copies: list[tuple[int, int]] = []
        for at, (mine, kept) in enumerate(zip(self.own, self.kept, strict=True)):
            for shard in kept.shards_of.get(host, ()):
                (own if shard in mine.shards_of.get(host, ()) else copies).append((at, shard))
        return self._shelf(own), self._shelf(copies)

    def _shelf(self, shards: list[tuple[int, int]]) -> Shelf:
        offsets, size = {}, 0
        for at, shard in shards:
            offsets[at, shard] = size
            size += aligned(self.sharded.leaves[at].shard_bytes(self.own[at]))
        return Shelf(offsets, size)

    def describe(self) -> dict[str, Any]:
        described = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {**described, "sharded": vars(self.sharded)}

    @classmethod
    def read(cls, fields: dict[str, Any]) -> "Snapshot":
        """Undoes `describe` and JSON."""
        sharded = Sharded.read(fields["sharded"])
        return cls(**{**fields, "sharded": sharded, "hosts": tuple(fields["hosts"])})


def with_copies(own: Layout, ring: Sequence[int], copies: int) -> Layout:
    """Adds holders until each shard is on `copies` hosts: the next ones round the ring."""
    place = {host: at for at, host in enumerate(ring)}

    def holders() -> Iterator[tuple[int, int]]:
        for shard, hosts in own.hosts_of.items():
            yield from ((shard, host) for host in hosts)
            if len(hosts) < copies:
                last = max(place[host] for host in hosts)
                onward = (ring[(last + ahead) % len(ring)] for ahead in range(1, copies + 1))
                others = [host for host in dict.fromkeys(onward) if host not in hosts]
                yield from ((shard, host) for host in others[: copies - len(hosts)])

    shards, hosts = zip(*holders(), strict=True)
    return Layout(own.grid, shards, hosts)
