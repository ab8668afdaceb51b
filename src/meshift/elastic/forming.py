"""Makes a new world out of standby workers, and gives it the state."""

import asyncio
import contextlib
import statistics
from collections.abc import Callable
from typing import Any

from meshift.elastic.course import Course
from meshift.elastic.folder import CONTENTS, Folder, read_versioned
from meshift.elastic.link import Message
from meshift.elastic.roster import Broken, Host, Roster
from meshift.elastic.snapshot import Sharded, Snapshot
from meshift.elastic.world import World
from meshift.errors import MeshiftError
from meshift.transfer.placement import place


async def enlist(
    world: World, roster: Roster, hosts: list[Host], hear: Callable[[Message], object]
) -> None:
    workers = await asyncio.gather(*map(roster.worker, hosts))
    for host, worker in zip(hosts, workers, strict=True):
        host.standby = None
        world.enlist(host, worker, hear)


async def arrange(
    world: World, course: Course, snapshot: Snapshot, *, grow: bool
) -> dict[str, int]:
    """Ranks the hosts so that the fewest bytes cross the network, before there is a world."""
    count, per_host = len(world.hosts), snapshot.devices_per_host
    # Shardings that need real devices leave the hosts in their order.
    with contextlib.suppress(MeshiftError):
        sharded = await course.after_change(world.workers[0], count * per_host, None, grow=grow)
        layouts = zip(
            sharded.leaves, snapshot.kept, sharded.layouts(range(count), per_host), strict=True
        )
        leaves = ((leaf.shape, leaf.itemsize, kept, target) for leaf, kept, target in layouts)
        placement = place(leaves, world.numbers)
        world.rank(placement.hosts)
        return {sharded.mesh: placement.bytes_in_rank_order}
    return {}


async def connect(world: World, roster: Roster) -> None:
    if roster.elastic:
        port, host = await world.workers[0].call("port"), world.hosts[0].address[0]
        where = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        fields = {"coordinator": where, "count": len(world.workers)}
        await asyncio.gather(
            *(worker.call("connect", rank=at, **fields) for at, worker in enumerate(world.workers))
        )
    found = await world.call(world.workers, "describe")
    world.devices, world.platform = [one["devices"] for one in found], found[0]["platform"]
    if roster.elastic and len(set(world.devices)) > 1:
        by_age = sorted(zip(world.numbers, world.devices, strict=True))
        usual = statistics.mode(count for _, count in by_age)
        for member, count in zip(world.hosts, world.devices, strict=True):
            if count != usual:
                roster.drop(member, "unfit")
        raise Broken("Hosts differ in their number of devices")


async def from_snapshot(world: World, roster: Roster, snapshot: Snapshot) -> int:
    """Returns the bytes that crossed the network."""
    fields = {
        "snapshot": snapshot.describe(),
        "hosts": world.numbers,
        "keepers": roster.addresses(),
    }
    return sum(await world.call(world.workers, "from_snapshot", mesh=world.mesh, **fields))


async def from_disk(world: World, folder: Folder, kind: str) -> None:
    fields: dict[str, Any] = {}
    if kind == "checkpoint":
        path = folder.checkpoint(world.step)
        leaves = read_versioned(path / CONTENTS)["leaves"]
        fields = {"step": world.step, "path": str(path), "leaves": leaves}
    await world.call(world.workers, f"from_{kind}", mesh=world.mesh, **fields)


def bytes_on_devices(sharded: Sharded) -> int:
    layouts = sharded.layouts([0], 2**62)
    return sum(
        leaf.shard_bytes(layout) * len(layout.shards)
        for leaf, layout in zip(sharded.leaves, layouts, strict=True)
    )
