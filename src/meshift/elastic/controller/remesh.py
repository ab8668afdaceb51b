"""Changes of mesh within one world: preparing those that are asked for, and the move."""

import itertools
from dataclasses import dataclass

from meshift.elastic.controller import decide
from meshift.elastic.controller.mesh_catalog import Choice
from meshift.elastic.controller.mesh_schedule import MeshSchedule
from meshift.elastic.controller.pause import Pause
from meshift.elastic.controller.roster import Roster
from meshift.elastic.controller.state import Context
from meshift.elastic.controller.world import World
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.failure import Failed
from meshift.elastic.protocol.futures import shielded
from meshift.elastic.protocol.messages import Stop
from meshift.errors import LayoutError
from meshift.runs.events import (
    Reason,
    Remesh,
    Source,
)


@dataclass
class MeshRequests:
    context: Context
    roster: Roster
    schedule: MeshSchedule
    world: World
    is_ready: bool = False
    """Whether the step of the first request is loaded."""

    async def prepare(self) -> None:
        world = self.world
        while True:
            await self.context.until(lambda: self.schedule.requests and not self.is_ready)
            mesh, answer = self.schedule.requests[0]
            try:
                decide.check_sizes([mesh], sum(world.devices))
                self.check_waking([mesh])
                await self.schedule.catalog.check(world, [mesh])
                await shielded(self.schedule.catalog.ready(world, mesh))
            except (LayoutError, Failed) as error:
                if isinstance(error, Failed) and error.failure.cause not in decide.REFUSALS:
                    raise
                self.schedule.requests.pop(0)
                answer.set_exception(LayoutError(str(error)))
            else:
                self.is_ready = True
                self.context.changed.set()

    def check_waking(self, meshes: list[str]) -> None:
        if self.context.options.scripted and not self.roster.cluster.replaces_workers:
            for before, after in itertools.pairwise([self.world.mesh, *meshes]):
                if len(self.world.used(after)) > len(self.world.used(before)):
                    raise LayoutError(
                        f"Mesh {after} takes hosts that are idle on {before}, where the script"
                        " would have to start anew. With --coordinator it cannot: use --rendezvous."
                    )


async def move_state(
    context: Context,
    schedule: MeshSchedule,
    world: World,
    choice: Choice,
    wanted: str,
    waited: float,
) -> Remesh:
    pause = Pause(context.clock, Reason.PLANNED, world.mesh, world.step, waited)
    mesh = choice.sharded.mesh
    await shielded(schedule.catalog.ready(world, mesh, idle=True))
    pause.spent("compile_s")
    seconds, held = context.deadlines.moving(choice.sharded.bytes_on_devices), world.holds_state
    world.holds_state, world.stop = False, Stop.BETWEEN_STEPS
    request = messages.Reshard(mesh, world.step, world.donates)
    moved = (await world.call(world.workers, request, seconds))[0]
    world.mesh, world.holds_state = mesh, held
    pause.spent("move_s")
    cost = {"bytes_moved": moved.bytes_moved, "bytes_between_hosts": moved.bytes_between_hosts}
    context.log(event := pause.event(world.step, mesh, len(world.hosts), Source.LIVE, **cost))
    schedule.arrive(world, choice, wanted)
    return event
