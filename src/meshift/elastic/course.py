"""Which mesh the job should be on, now and next, and having its step compiled in time."""

import asyncio
import importlib
from collections.abc import Callable

from meshift.elastic import decide
from meshift.elastic.job import Options, tidy_mesh
from meshift.elastic.meshes import Meshes
from meshift.elastic.roster import Failed, Peer
from meshift.elastic.snapshot import Sharded
from meshift.elastic.world import World
from meshift.errors import MeshiftError


class Course:
    """The meshes of a job, across its generations.

    Attributes:
        wanted: The last mesh that the user named, from which others are scaled.
        current: The mesh that training last ran on; empty before the first.
        planned: The changes still to come.
    """

    def __init__(
        self, options: Options, step: int, log: Callable[..., object], *, overruled_until: int = -1
    ) -> None:
        self._options, self._log, self.meshes = options, log, Meshes(log)
        self.wanted, self.planned = decide.in_effect(
            options.mesh, options.remesh, step, since=overruled_until
        )
        self.current = ""

    def named(self) -> list[str]:
        return [*filter(None, [self.wanted]), *(mesh for _, mesh in self.planned)]

    async def first(self, world: World) -> Sharded:
        """Checks every mesh that the user named, and picks the one to start on."""
        devices, missing = sum(world.devices), max(0, self._options.hosts - len(world.hosts))
        decide.check_sizes(self.named(), devices + missing * world.devices[0])
        fitting = [mesh for mesh in self.named() if decide.devices_of(mesh) <= devices]
        await self.meshes.check(world, fitting, world.step)
        return await self.nearest(world, self.wanted or f"fsdp={devices}")

    async def nearest(self, world: World, mesh: str) -> Sharded:
        """The mesh itself, or if hosts have been lost, the best that is like it."""
        options = decide.candidates(mesh, mesh, sum(world.devices), grow=False)
        return await self.meshes.first_accepted(world.workers[0], options, world.step)

    async def after_change(
        self, worker: Peer, devices: int, step: int | None, *, grow: bool
    ) -> Sharded:
        """The mesh for the devices that there are once hosts have left or joined."""
        if self._options.choose_mesh:
            try:
                if chosen := self._options.choose_mesh(devices):
                    decide.check_sizes([chosen], devices)
                    return await self.meshes.first_accepted(worker, [tidy_mesh(chosen)], step)
            except MeshiftError as error:
                # Stopping here would throw away the state in memory.
                if step is not None:
                    self._log("warning", message=f"choose_mesh({devices}) is ignored. {error}")
        options = decide.candidates(self.wanted or self.current, self.current, devices, grow=grow)
        return await self.meshes.first_accepted(worker, options, step)

    async def compile_next(self, world: World) -> None:
        """Readies the step of the next planned mesh. Any failure shows when that is due."""
        if self.planned:
            sharded = await self.nearest(world, self.planned[0][1])
            await asyncio.wait([self.meshes.ready(world, sharded.mesh)])

    async def compile_spare(self, world: World) -> str | None:
        """Compiles the step for one host fewer, and returns its mesh."""
        devices = sum(world.devices[:-1])
        try:
            spare = await self.after_change(world.workers[0], devices, world.step, grow=False)
            await self.meshes.export(world, spare.mesh)
        except (MeshiftError, Failed) as error:
            self._log("warning", message=f"The job is not ready for the loss of a host. {error}")
            return None
        await asyncio.to_thread(importlib.import_module, "scipy.optimize")  # For the placement.
        return spare.mesh
