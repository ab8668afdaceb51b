"""Does in the background what the next pause would otherwise have to wait for."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import dataclass

from meshift.elastic.controller.mesh_schedule import MeshSchedule
from meshift.elastic.controller.roster import Roster
from meshift.elastic.controller.snapshots import Snapshots
from meshift.elastic.controller.state import Context, JobState
from meshift.elastic.controller.term import Term
from meshift.elastic.controller.world import World
from meshift.elastic.protocol.dispersal import Dispersal
from meshift.elastic.protocol.failure import Failed
from meshift.runs.events import Standby

_MOST_SIZES = 12


def likely_losses(dispersal: Dispersal) -> list[int]:
    """How many hosts may go at once, beyond one, with the state still in memory. Likeliest first.

    Two always count, as a second loss may come before the next world has compiled.
    """
    domains = Counter(dispersal.domains).values() if dispersal.outlives_a_domain else ()
    counts = [size for size, _ in Counter(domains).most_common()]
    counts += range(2, max(2, dispersal.can_lose) + 1)
    return [count for count in dict.fromkeys(counts) if count > 1][: _MOST_SIZES - 1]


@dataclass
class CompileAhead:
    context: Context
    roster: Roster
    state: JobState
    schedule: MeshSchedule
    snapshots: Snapshots
    term: Term
    world: World
    smaller: str = ""
    """The mesh for one host fewer, once its step is compiled."""
    _task: asyncio.Task[None] | None = None

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    def restart(self) -> None:
        self.stop()
        self._task = self.world.spawn(self._get_ready(), vital=False)

    async def _get_ready(self) -> None:
        world, start = self.world, self.world.step
        await self.schedule.compile_next(world)
        if not self.roster.cluster.replaces_workers or len(world.hosts) < 2:
            return
        await self.context.until(lambda: self.state.reached > start)
        standbys = [self.roster.standby(host) for host in world.hosts]
        if world.calls:  # For a world of new workers on this mesh.
            with contextlib.suppress(Failed):
                await self.schedule.catalog.compiled(world, world.mesh)
        if mesh := await self.schedule.compile_spare(world):
            self.smaller = mesh
            self.term.share_steps()
            await asyncio.wait(standbys)
            if not any(standby.exception() for standby in standbys):
                self.context.log(Standby(hosts=world.numbers, mesh=mesh))
            for hosts in likely_losses(self.snapshots.catalog.dispersal(world)):
                await self.schedule.compile_without(world, hosts)
                self.term.share_steps()
