"""Makes a new world out of standby workers, and gives it the state."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from meshift.elastic.controller import decide, watch
from meshift.elastic.controller.checkpointing import Checkpointing
from meshift.elastic.controller.gathering import least_hosts
from meshift.elastic.controller.mesh_catalog import Choice
from meshift.elastic.controller.mesh_schedule import MeshSchedule
from meshift.elastic.controller.pause import Pause
from meshift.elastic.controller.roster import Host, HostPhase, Roster
from meshift.elastic.controller.snapshots import Snapshots
from meshift.elastic.controller.state import Context, JobState
from meshift.elastic.controller.world import World
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.failure import Cause, Failed
from meshift.elastic.protocol.messages import Depth
from meshift.errors import InputError
from meshift.notation import counted
from meshift.runs.events import (
    Reason,
    Source,
    WorldFormed,
)
from meshift.transfer.layout import Layout
from meshift.transfer.placement import place


@dataclass
class Forming:
    context: Context
    roster: Roster
    state: JobState
    schedule: MeshSchedule
    snapshots: Snapshots
    checkpointing: Checkpointing
    hear: Callable[[messages.Progress | messages.InputGiven], object]

    async def form(self, world: World) -> None:
        """Starting, shrinking, growing and resuming are all this."""
        context, state, schedule = self.context, self.state, self.schedule
        pause = state.pause or Pause(context.clock, Reason.PLANNED, "", 0)
        is_connected = bool(world.workers)
        if not is_connected:
            await self._enlist(world)
        if context.options.scripted:
            self._pass_over_unchecked()
        source, world.step = await self.checkpointing.origin()
        stored = self.snapshots.catalog.best() if source is Source.SNAPSHOT else None
        grow = not set(world.numbers) <= set(state.members)
        if not is_connected:
            if stored and state.members:
                holdings = self.snapshots.catalog.holdings(stored)
                await self._arrange(world, [one.layouts for one in holdings])
            await self._connect(world)
        if context.options.scripted:
            await self._recall(world, (await self._origin(world))[1])
            world.spawn(watch.watch_calls(context, world))
        choice = await self._choose_mesh(world, grow=grow)
        sharded, world.mesh = choice.sharded, choice.sharded.mesh
        pause.spent("world_s")

        ready = schedule.catalog.ready(world, world.mesh, idle=True)
        if world.memory:
            # A state that does not fit is better refused than tried.
            await pause.wait("compile_s", ready)
        seconds = context.deadlines.moving(sharded.bytes_on_devices)
        source, crossed = await self._give_state(world, seconds)
        cost = {"bytes_moved": sharded.bytes_on_devices, "bytes_between_hosts": crossed}
        if source is Source.SNAPSHOT:
            cost["bytes_in_rank_order"] = world.bytes_in_rank_order.get(world.mesh, crossed)
        world.holds_state = True
        self.snapshots.catalog.forget_passed_over(world.step)
        self.checkpointing.inputs.go_back(world.step, source)
        if context.options.scripted:
            pause.spent("move_s")
            await pause.wait("compile_s", ready)
            # The script goes on from `self.state` to its loop.
            await world.advance(world.step, bool, lambda: context.deadlines.move)
            pause.spent("world_s")
        # At once: what is left of the last snapshot would not outlive another loss.
        if source is Source.SNAPSHOT and self.snapshots.every != 0:
            self.snapshots.renew(world, sharded)
        elif self.snapshots.every == 0 or await self.snapshots.take(world, sharded):
            for host in self.roster.having(HostPhase.LEAVING):
                if host not in world.hosts:
                    self.roster.drop(host, host.departure)
        pause.spent("move_s")
        await pause.wait("compile_s", ready)
        if not state.members:
            await world.call(world.on(world.mesh), messages.Prefetch(), seconds)
        pause.spent("compile_s")

        if state.members and source is not Source.SNAPSHOT and state.reached > world.step:
            back = f"the checkpoint of step {world.step}" if world.step else "step 0"
            lost = counted(state.reached - world.step, "step")
            context.warn(
                f"No whole snapshot is left, so the job goes back to {back}, with {lost} lost."
            )
        context.log(
            WorldFormed(
                generation=world.generation,
                step=world.step,
                hosts=world.numbers,
                mesh=world.mesh,
                devices=sum(world.devices),
                platform=world.platform,
                source=source,
            )
        )
        step, mesh = world.step, world.mesh

        def end_pause() -> None:
            pause.spent("world_s")
            context.log(event := pause.event(step, mesh, len(world.hosts), source, **cost))
            pause.on_end(event)

        world.on_work = end_pause if state.pause else None
        # A script may have much to do before its first step gets to work, and tells when it has.
        if not context.options.scripted:
            world.end_pause()
        state.reached, state.members, state.platform = world.step, world.numbers, world.platform
        state.pause, state.too_few = None, 0
        schedule.arrive(world, choice)

    def _pass_over_unchecked(self) -> None:
        """A recovery cannot be checked from a snapshot whose next step never got its input."""
        newest, inputs = self.snapshots.catalog.best(), self.checkpointing.inputs
        if not newest or newest is self.snapshots.catalog.pinned or inputs.of(newest.step):
            return
        earlier = self.snapshots.catalog.best(before=newest.step)
        # One that is older than the checkpoint would not be used.
        if earlier and earlier.step >= (self.checkpointing.last or 0) and inputs.of(earlier.step):
            newest.is_passed_over = True

    async def _recall(self, world: World, origin: messages.Origin) -> None:
        expected, state = self.checkpointing.inputs.of(world.step), self.state
        recall = messages.RestoreTracked(origin, expected, state.furthest, state.once_done)
        await world.call(world.workers, recall, self.context.deadlines.move)

    @property
    def works_beside(self) -> bool:
        """Whether standbys can form a world beside the one that trains.

        A TPU takes one process, and a script shows its functions only by running them.
        """
        return self.state.platform != "tpu" and not self.context.options.scripted

    def _devices(self, hosts: Sequence[Host]) -> int:
        usual = max(host.devices or 0 for host in hosts)
        usual = usual or self.state.devices // len(self.state.members)
        return sum(host.devices or usual for host in hosts)

    def ready_hosts(self, hosts: list[Host]) -> list[Host]:
        """After a loss: without newcomers whose imports or compile would lengthen the pause.

        Those join later, while the job trains. So do any that follow one which failed to join, as
        it may be the same machine again.
        """
        members = set(self.state.members)
        staying = [host for host in hosts if host.number in members]
        least = least_hosts(self.context, self.roster, self.state)
        if self.state.join_failed and len(staying) >= least:
            return staying
        if len(staying) in (0, len(members)):
            return hosts
        ready = [host for host in hosts if host.number not in members and not host.is_importing]
        choices = [staying + ready[:count] for count in range(len(ready), -1, -1)]
        choices = [one for one in choices if len(one) >= least]
        has_step = self.schedule.catalog.has_step_for
        compiled = [one for one in choices if self.works_beside and has_step(self._devices(one))]
        return sorted([*compiled, *choices, hosts][0], key=lambda host: host.number)

    async def compile_for(self, world: World, hosts: list[Host]) -> None:
        """Compiles the step that these hosts are about to need, while the world trains.

        A step can be compiled only in a world that has its devices. So for a larger size, the
        standbys form one, and are then thrown away.
        """
        roster, schedule, devices = self.roster, self.schedule, self._devices(hosts)
        if schedule.catalog.has_step_for(devices):
            return
        if devices <= sum(world.devices):
            return await schedule.compile_for(world, devices, grow=not {*hosts} <= {*world.hosts})
        if not self.works_beside:
            return
        trial = World(self.context, -2 - world.generation)
        trial.hosts, trial.step = hosts, self.state.reached

        async def compile_() -> None:
            await self._enlist(trial)
            for host in trial.hosts:
                roster.standby(host)
            await self._connect(trial, is_trial=True)
            choice = await schedule.after_change(trial, sum(trial.devices), grow=True)
            await schedule.catalog.compiled(trial, choice.sharded.mesh)

        try:
            # Whatever goes wrong shows again, and is dealt with, when the real world forms.
            with contextlib.suppress(Failed):
                await trial.live(compile_())
        finally:
            roster.discard(trial.workers)

    async def connect_beside(self, world: World, hosts: list[Host]) -> World | None:
        """The next world, connected while this one trains, or None if that fails.

        JAX takes a GPU's memory for its first array, and these workers make none yet.
        """
        successor, parts = world.next(hosts), self.schedule.catalog.sharded(world.mesh).parts
        sources = [part.layouts(world.numbers, world.devices) for part in parts.values()]

        async def connect() -> None:
            await self._enlist(successor)
            await self._arrange(successor, sources)
            await self._connect(successor)

        try:
            await successor.live(connect())
        except BaseException as error:
            self.roster.discard(successor.workers)
            if not isinstance(error, Failed):
                raise
            return None
        return successor

    async def _enlist(self, world: World) -> None:
        workers = await asyncio.gather(
            *map(self.roster.worker, world.hosts), return_exceptions=True
        )
        for worker in workers:
            if isinstance(worker, Failed):
                world.note(worker.failure)
        for worker in workers:
            if isinstance(worker, BaseException):
                raise worker
            worker.host.standby = None
            world.enlist(worker, self.hear)

    async def _arrange(self, world: World, sources: Sequence[Sequence[Layout]]) -> None:
        """Ranks the hosts so that the fewest bytes cross the network, before there is a world.

        `sources` has the present layouts of each part's leaves.
        """
        grow = not set(world.numbers) <= set(self.state.members)
        count, known = len(world.hosts), {host.devices for host in world.hosts if host.devices}
        if len(known) != 1:
            # Hosts with more devices come first, so a mesh that leaves some idle spans fewer.
            world.rank([h.number for h in sorted(world.hosts, key=lambda h: -(h.devices or 0))])
            return
        (each,) = known
        # Shardings that need real devices leave the hosts in their order.
        with contextlib.suppress(Failed):
            choice = await self.schedule.after_change(
                world, count * each, grow=grow, depth=Depth.ABSTRACT, warns=False
            )
            sharded = choice.sharded
            leaves = (
                (leaf.shape, leaf.itemsize, held, target)
                for part, layouts in zip(sharded.parts.values(), sources, strict=False)
                for leaf, held, target in zip(
                    part.leaves,
                    layouts,
                    part.layouts(range(count), [each] * count),
                    strict=False,
                )
            )
            placement = place(leaves, world.numbers)
            world.rank(placement.hosts)
            world.bytes_in_rank_order[sharded.mesh] = placement.bytes_in_rank_order

    async def _connect(self, world: World, *, is_trial: bool = False) -> None:
        context, share = self.context, None
        seconds, known = context.deadlines.connect, [h.devices for h in world.hosts if h.devices]
        if self.state.evens_out and len(set(known)) > 1:
            share = decide.even_share(known)
        if self.roster.cluster.replaces_workers:
            (port,) = await world.call(world.workers[:1], messages.FindPort(), seconds)
            name, count = world.hosts[0].address[0], len(world.workers)
            where = f"[{name}]:{port.number}" if ":" in name else f"{name}:{port.number}"
            same = (share, is_trial, self.state.platform if self.state.members else "")
            requests = [messages.Connect(where, count, rank, *same) for rank in range(count)]
            await world.call(world.workers, requests, seconds)
        found = await world.call(world.workers, messages.Describe(), seconds)
        for host, devices in zip(world.hosts, found, strict=True):
            host.devices = host.devices if share and host.devices else devices.count
        # A TPU slice numbers its processes by where their chips are.
        ranked = sorted(zip(found, world.numbers, strict=True), key=lambda pair: pair[0].rank)
        world.rank([number for _, number in ranked])
        world.devices, world.platform = [one.count for one, _ in ranked], found[0].platform
        limits = [one.memory for one in found if one.memory]
        world.memory = context.options.hbm or min(limits, default=None)

    async def _choose_mesh(self, world: World, *, grow: bool) -> Choice:
        schedule = self.schedule
        if not schedule.current:
            return await schedule.first(world)
        if set(world.numbers) == set(self.state.members):
            return await schedule.nearest(world, schedule.current)
        return await schedule.after_change(world, sum(world.devices), grow=grow)

    async def _origin(self, world: World) -> tuple[Source, messages.Origin]:
        source, world.step = await self.checkpointing.origin()
        if source is Source.SNAPSHOT and (stored := self.snapshots.catalog.best()):
            members = (world.numbers, tuple(world.devices), self.roster.keepers())
            return source, messages.FromSnapshot(
                world.mesh, self.snapshots.catalog.holdings(stored), *members
            )
        if source is Source.CHECKPOINT:
            location = self.checkpointing.checkpoints.location(world.step)
            return source, messages.FromCheckpoint(world.mesh, world.step, location)
        return source, messages.FromInit(world.mesh)

    async def _give_state(self, world: World, seconds: float) -> tuple[Source, int]:
        """From the newest source that is sound. With it, the bytes that crossed the network."""
        checkpointing, (source, request) = self.checkpointing, await self._origin(world)
        if self.context.options.scripted:
            # Again, as what the script was told of may since have been lost or found damaged.
            await self._recall(world, request)
        if source is Source.INIT:
            seconds += self.context.deadlines.compile
        try:
            moved = await world.call(world.workers, request, seconds)
        except Failed as error:
            if error.failure.cause is not Cause.DAMAGED:
                raise
            if (
                earlier := await checkpointing.before(world.step)
            ) is None and not self.state.members:
                raise InputError(damaged_text(str(error))) from None
            stored = self.snapshots.catalog.best(before=world.step)
            back = decide.origin(stored.step if stored else None, earlier).step
            await checkpointing.set_aside(world.step, going_back_text(str(error), world.step, back))
            return await self._give_state(world, seconds)
        return source, sum(one.bytes_between_hosts for one in moved)


def going_back_text(why: str, step: int, earlier: int) -> str:
    lost = counted(step - earlier, "step")
    return f"It is damaged: {why} The job goes back to step {earlier}, with {lost} lost."


def damaged_text(why: str) -> str:
    return (
        f"Cannot resume: no checkpoint is sound. {why} Put back a sound copy, or start a run in a"
        " new folder."
    )
