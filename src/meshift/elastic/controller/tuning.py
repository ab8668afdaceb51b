"""Replaces a GPU's untuned step by a tuned one, once its mesh has lasted."""

import math
from collections.abc import Callable

from meshift.elastic.controller import decide
from meshift.elastic.controller.mesh_catalog import MeshCatalog
from meshift.elastic.controller.state import Context
from meshift.elastic.controller.world import World
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.failure import Failed
from meshift.runs.events import Compiled

LEAST_SECONDS = 60.0
MOST_SHARE = 0.05
"""Of a mesh's time so far, what the pause for tuning may be expected to take."""


class Tuning:
    """Tuning needs a device to itself, so training pauses. A tuned step is left as it is."""

    def __init__(self, context: Context, catalog: MeshCatalog, world: World) -> None:
        self._context, self._catalog, self._world = context, catalog, world
        self._mesh, self._since = world.mesh, context.clock.now()
        # How many calls a script had made when each mesh was tuned.
        self._tuned: dict[str, int] = {}

    def due_time(self) -> float:
        world = self._world
        if world.platform != "gpu" or self._tuned.get(world.mesh) == world.calls:
            return math.inf
        if world.mesh != self._mesh:
            self._mesh, self._since = world.mesh, self._context.clock.now()
        return self._since + max(LEAST_SECONDS, self._catalog.longest_compile_s / MOST_SHARE)

    def overdue(self) -> bool:
        return self._context.clock.now() >= self.due_time() and not self._catalog.is_compiling

    async def tune(self, is_ending: Callable[[], object]) -> None:
        """While no step runs. It gives way once that `is_ending`, as after a notice."""
        context, catalog, world = self._context, self._catalog, self._world
        self._tuned[world.mesh], started = world.calls, context.clock.now()
        request = messages.Compile(world.mesh, world.step, world.memory, idle=True)
        call = world.call(world.workers[:1], request, context.deadlines.compile)
        compiling = world.spawn(call, vital=False)
        await context.until(lambda: compiling.done() or is_ending())
        if not compiling.done():
            return
        self._since = context.clock.now()
        try:
            (step,) = compiling.result()
        except Failed as error:
            if error.failure.cause not in decide.REFUSALS:
                raise
            return context.warn(f"The step for mesh {world.mesh} could not be tuned. {error}")
        catalog.longest_compile_s = max(catalog.longest_compile_s, self._since - started)
        if await catalog.swap(world, step):
            seconds = context.clock.now() - started
            context.log(Compiled(mesh=world.mesh, seconds=seconds, stall_s=seconds))
