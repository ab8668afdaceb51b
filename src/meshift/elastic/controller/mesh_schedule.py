"""Which mesh the job should be on, now and next, and having its step compiled in time."""

import asyncio
import contextlib
import importlib
import itertools
from collections.abc import Sequence
from dataclasses import replace

from meshift.elastic.controller import decide
from meshift.elastic.controller.mesh_catalog import Choice, MeshCatalog
from meshift.elastic.controller.roster import hosts_text
from meshift.elastic.controller.state import Context
from meshift.elastic.controller.world import World
from meshift.elastic.job import tidy_mesh
from meshift.elastic.protocol.failure import Cause, Failed
from meshift.elastic.protocol.messages import Depth, HandoverState
from meshift.errors import MeshiftError
from meshift.notation import counted
from meshift.runs.events import Event, Remesh


class MeshSchedule:
    """The meshes of a job, across its generations.

    Attributes:
        wanted: The last mesh that the user named, from which others are scaled.
        current: The mesh that training last ran on; empty before the first.
        planned: The changes still to come.
        requests: Meshes that `meshift remesh` asked for, and where its answers go.
    """

    def __init__(self, context: Context, step: int, past: Sequence[Event]) -> None:
        self._context, self._options = context, context.options
        self.catalog = MeshCatalog(context, past)
        overruled_until = decide.overruled_until(self._options.mesh, past, step)
        self.wanted, self.planned = decide.in_effect(
            self._options.mesh, self._options.remesh, step, since=overruled_until
        )
        self.current = ""
        self.requests: list[tuple[str, asyncio.Future[Remesh]]] = []

    def inherit(self, handover: HandoverState) -> None:
        self.wanted, self.current, self.planned = (
            handover.wanted,
            handover.current,
            [*handover.planned],
        )

    def named(self) -> list[str]:
        return [*filter(None, [self.wanted]), *(mesh for _, mesh in self.planned)]

    async def first(self, world: World) -> Choice:
        """Checks every mesh that the user named, and picks the one to start on."""
        devices, missing = sum(world.devices), max(0, self._options.hosts - len(world.hosts))
        decide.check_sizes(self.named(), devices + missing * max(world.devices))
        fitting = [mesh for mesh in self.named() if decide.devices_of(mesh) <= devices]
        await self.catalog.check(world, dict.fromkeys(fitting))
        return await self.nearest(world, self.wanted or f"fsdp={devices}")

    async def nearest(self, world: World, mesh: str) -> Choice:
        """The mesh itself, or if hosts have been lost, the best that is like it."""
        groups = decide.candidates(mesh, mesh, sum(world.devices), grow=False)
        choice = await self.catalog.choose(world, groups, self.current)
        return replace(choice, meant=choice.sharded.mesh == mesh)

    async def after_change(
        self,
        world: World,
        devices: int,
        *,
        grow: bool,
        depth: Depth = Depth.TRACED,
        warns: bool = True,
    ) -> Choice:
        """The mesh for the devices that there are once hosts have left or joined."""
        context, choose = self._context, self._options.choose_mesh
        try:
            asked = context.clock.in_thread(lambda: choose(devices)) if choose else None
            seconds = self._options.function_timeout or context.deadlines.move
            if asked and (chosen := await context.timer.within(seconds, asked, "It gave none")):
                decide.check_sizes([chosen], devices)
                choice = await self.catalog.choose(
                    world, [[tidy_mesh(chosen)]], self.current, depth
                )
                return replace(choice, meant=True)
        except (MeshiftError, Failed) as error:
            if warns:
                context.warn_once(f"choose_mesh({devices}) is ignored. {error}")
        groups = decide.candidates(self.wanted or self.current, self.current, devices, grow=grow)
        choice = await self.catalog.choose(world, groups, self.current, depth)
        return replace(choice, meant=not grow and choice.sharded.mesh == self.current)

    def arrive(self, world: World, choice: Choice, wanted: str | None = None) -> None:
        """Training goes on, on this mesh. Devices idle only in silence if the user meant it."""
        mesh = self.current = choice.sharded.mesh
        self.wanted = wanted or self.wanted or mesh
        self.catalog.remark(mesh)
        self._context.share_handover()
        if (idle := sum(world.devices) - decide.devices_of(mesh)) and not choice.meant:
            used = itertools.zip_longest(world.numbers, world.devices, world.used(mesh))
            hosts = hosts_text(host for host, has, gives in used if has != gives)
            why = "Only data, fsdp and expert scale by themselves; choose_mesh can change others."
            if choice.refusal:
                why = f"The job refuses a larger one: {choice.refusal.message}"
            self._context.warn(
                f"Mesh {mesh} leaves {counted(idle, 'device')} idle, of {hosts}. {why}"
            )

    async def compile_next(self, world: World) -> None:
        """Readies the step of the next planned mesh. Any other failure shows when that is due."""
        if not self.planned:
            return
        mesh = (await self.nearest(world, self.planned[0][1])).sharded.mesh
        await asyncio.wait([ready := self.catalog.ready(world, mesh)])
        if isinstance(error := ready.exception(), Failed) and error.failure.cause is Cause.MEMORY:
            self.pass_over(error)

    def pass_over(self, error: Failed) -> None:
        self._context.warn_once(
            f"The change of mesh at step {self.planned[0][0]} is left out. {error}"
        )

    async def compile_spare(self, world: World) -> str | None:
        """Compiles the step for one host fewer, and returns its mesh."""
        devices = sum(world.devices) - max(world.devices)
        try:
            mesh = (await self.after_change(world, devices, grow=False)).sharded.mesh
            await self.catalog.compiled(world, mesh)
        except Failed as error:
            if error.failure.cause in decide.REFUSALS:
                self._context.warn_once(
                    "The job is not ready for the loss of a host: it would save its state, and"
                    f" wait for another. {error}"
                )
            return None
        # For the placement.
        await self._context.clock.in_thread(lambda: importlib.import_module("scipy.optimize"))
        return mesh

    async def compile_without(self, world: World, hosts: int) -> None:
        """Compiles the step for so many hosts fewer, if the job can go on without them."""
        if len(world.hosts) - hosts >= self._options.min_hosts:
            await self.compile_for(world, sum(sorted(world.devices)[:-hosts]), grow=False)

    async def compile_for(self, world: World, devices: int, *, grow: bool) -> None:
        """For no more devices than the world has. A failure shows when the step is needed."""
        with contextlib.suppress(Failed):
            choice = await self.after_change(world, devices, grow=grow, warns=False)
            await self.catalog.compiled(world, choice.sharded.mesh)
