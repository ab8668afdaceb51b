"""Training on one world: its steps, and all that happens between them."""

import asyncio
import time
from typing import TYPE_CHECKING

from meshift.elastic import decide
from meshift.elastic.pause import Pause
from meshift.elastic.roster import Broken, Failed
from meshift.elastic.world import World
from meshift.errors import LayoutError, MeshiftError

if TYPE_CHECKING:
    from meshift.elastic.controller import Controller

_POLL_SECONDS = 0.05


class Stint:
    def __init__(self, job: "Controller", world: World) -> None:
        self._job, self._world, self._meshes = job, world, job.course.meshes
        self._request_ready = self._newcomers_ready = False
        self._looking: asyncio.Task[None] | None = None

    async def train(self) -> bytes | None:
        """Returns what `finish` gave, or None with the state safe if the hosts are to change."""
        job, world = self._job, self._world
        options, course = job.options, job.course
        world.spawn(self._prepare_requests())
        world.spawn(self._welcome())
        self._look_ahead()
        while world.step < options.steps:
            job.roster.changed.clear()
            if job.stopping:
                await self._checkpoint()
                raise job.stopped()
            if self._hosts_change():
                await self._hand_over()
                return None
            if course.planned and course.planned[0][0] <= world.step:
                await self._remesh(course.planned[0][1])
                course.planned.pop(0)
                self._look_ahead()
            elif self._request_ready:
                event = await self._remesh(job.requests[0][0])
                job.requests.pop(0)[1].set_result(event)
                self._request_ready = False
                self._look_ahead()
            else:
                await self._advance()
        await job.checkpoints.settle()
        if options.checkpoint_every != 0:
            await self._checkpoint()
        return bytes((await world.call(world.workers, "finish"))[0])

    def _hosts_change(self) -> bool:
        return self._newcomers_ready or any(host.leaving for host in self._world.hosts)

    async def _advance(self) -> None:
        job, world, options = self._job, self._world, self._job.options
        start, snapshots, checkpoints = world.step, job.snapshots, job.checkpoints
        periods = (snapshots.every(), options.checkpoint_every, options.evaluate_every)
        stops = [decide.next_multiple(start, every) for every in periods]
        until = int(min(options.steps, *stops, *(step for step, _ in job.course.planned[:1])))

        def enough() -> bool:
            urgent = job.stopping or self._hosts_change() or self._request_ready
            return bool(
                urgent or (job.reached > start and (snapshots.overdue() or checkpoints.overdue()))
            )

        await world.advance(until, job.roster.changed, enough, options.step_timeout)
        last = world.step == options.steps
        if options.evaluates and (last or decide.is_due(world.step, start, options.evaluate_every)):
            started = time.monotonic()
            metrics = (await world.call(world.on(world.mesh), "evaluate"))[0]
            job.log("eval", step=world.step, metrics=metrics, seconds=time.monotonic() - started)
        if not last and snapshots.is_due(world.step):
            await snapshots.take(world, self._meshes.sharded(world.mesh))
        if not last and checkpoints.is_due(world.step):
            await checkpoints.save(world)

    async def _checkpoint(self) -> None:
        await self._job.checkpoints.save(self._world)
        await self._job.checkpoints.settle()

    async def _hand_over(self) -> None:
        job, world, snapshots = self._job, self._world, self._job.snapshots
        reason = "host_lost" if any(host.leaving for host in world.hosts) else "host_joined"
        job.pause = Pause(reason, world.mesh, world.step)

        async def is_kept() -> bool:
            await snapshots.settle()
            return snapshots.last is not None and snapshots.last.step == world.step

        if not await is_kept():
            await snapshots.take(world, self._meshes.sharded(world.mesh))
        if not await is_kept() or len(job.roster.usable()) < job.options.min_hosts:
            await job.checkpoints.save(world)
        await job.checkpoints.settle()
        job.pause.spent("move_s")

    async def _remesh(self, wanted: str) -> dict[str, object]:
        job, world = self._job, self._world
        pause = Pause("planned", world.mesh, world.step)
        mesh = (await job.course.nearest(world, wanted)).mesh
        if mesh != wanted:
            job.log("warning", message=f"Too few hosts are left for mesh {wanted}: using {mesh}.")
        await asyncio.shield(self._meshes.ready(world, mesh))
        pause.spent("compile_s")
        cost = (await world.call(world.workers, "remesh", mesh=mesh, step=world.step))[0]
        pause.spent("move_s")
        job.course.wanted, job.course.current, world.mesh = wanted, mesh, mesh
        event = pause.event(world.step, mesh, len(world.hosts), "live") | cost
        job.log("remesh", **event)
        self._meshes.remark(mesh)
        return event

    def _look_ahead(self) -> None:
        if self._looking:
            self._looking.cancel()
        self._looking = self._world.spawn(self._get_ready(), vital=False)

    async def _get_ready(self) -> None:
        """Does in the background what the next pause would otherwise have to wait for."""
        job, world, start = self._job, self._world, self._world.step
        await job.course.compile_next(world)
        if not job.roster.elastic or len(world.hosts) < 2:
            return
        while job.reached <= start:
            await asyncio.sleep(_POLL_SECONDS)
        standbys = [job.roster.standby(host) for host in world.hosts]
        if mesh := await job.course.compile_spare(world):
            await asyncio.wait(standbys)
            if not any(standby.exception() for standby in standbys):
                job.log("standby", hosts=world.numbers, mesh=mesh)

    async def _prepare_requests(self) -> None:
        job, world = self._job, self._world
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if job.requests and not self._request_ready:
                mesh, answer = job.requests[0]
                try:
                    decide.check_sizes([mesh], sum(world.devices))
                    await self._meshes.check(world, [mesh], world.step)
                    await asyncio.shield(self._meshes.ready(world, mesh))
                except (MeshiftError, Failed) as error:
                    job.requests.pop(0)
                    answer.set_exception(LayoutError(str(error)))
                else:
                    self._request_ready = True
                    job.roster.changed.set()

    async def _welcome(self) -> None:
        """Training goes on while a new host imports, and stops only when all are ready."""
        roster, world = self._job.roster, self._world
        while not self._newcomers_ready:
            await asyncio.sleep(_POLL_SECONDS)
            for host in roster.present():
                if host.leaving and host not in world.hosts:
                    roster.drop(host, "notice")
            if newcomers := [host for host in roster.usable() if host not in world.hosts]:
                for host in world.hosts:
                    roster.standby(host)
                for host in newcomers:
                    try:
                        await roster.worker(host)
                    except Broken as error:
                        self._job.log("warning", message=f"Host {host.number} cannot join. {error}")
                        roster.drop(host, "unfit")
                await asyncio.wait([roster.standby(host) for host in world.hosts])
                self._newcomers_ready = any(not host.lost for host in newcomers)
        roster.changed.set()
