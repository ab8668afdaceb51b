"""What follows the end of a world that failed."""

import asyncio
import contextlib
import signal
from collections.abc import Collection
from dataclasses import dataclass

from meshift.elastic.controller import decide
from meshift.elastic.controller.checkpointing import Checkpointing
from meshift.elastic.controller.decide import Action
from meshift.elastic.controller.divergence import find_divergence
from meshift.elastic.controller.mesh_schedule import MeshSchedule
from meshift.elastic.controller.pause import Pause
from meshift.elastic.controller.roster import Host, HostPhase, Roster, ending_text, hosts_text
from meshift.elastic.controller.snapshots import Snapshots
from meshift.elastic.controller.state import Context, JobPhase, JobState
from meshift.elastic.controller.world import World
from meshift.elastic.job import TrainingError
from meshift.elastic.protocol.callbacks import do_nothing
from meshift.elastic.protocol.failure import Cause, Failed, Failure
from meshift.elastic.protocol.messages import Describe, Prefetch, WorkerExit
from meshift.notation import counted
from meshift.runs.events import (
    Departure,
    Reason,
)

_SUSPECT_SECONDS = 3600.0


@dataclass
class Recovery:
    context: Context
    roster: Roster
    state: JobState
    schedule: MeshSchedule
    snapshots: Snapshots
    checkpointing: Checkpointing

    async def recover(self, world: World, failure: Failure) -> Failure | None:
        """Rescues what it can and prepares the next generation, or returns why there is none."""
        context, state, roster = self.context, self.state, self.roster
        forming, state.phase = state.phase is JobPhase.FORMING, JobPhase.RECOVERING
        self.snapshots.interval.failures += not forming
        is_damaged = self.snapshots.catalog.forget_damaged(failure)
        world.end_pause()
        if state.members:
            ago, mesh = roster.silence, self.schedule.current
            state.pause = state.pause or Pause(
                context.clock, Reason.HOST_LOST, mesh, state.reached, ago
            )
            state.pause.reason = Reason.HOST_LOST
            if forming:
                state.pause.cut_short(ago)
            state.pause.spent("detect_s")
        if world.faults:
            await self._hear_other_faults(world, forming=forming)
        if not forming:
            await self._rescue(world, failure)
        exits = await self.retire(world)
        roster.silence = 0.0
        failure = _first_to_fall(failure, exits)
        ending = exits.get(-1 if failure.host is None else failure.host)
        failure = await self._excused(world, _explained(world, failure, ending))
        lost = failure.cause is Cause.HOST_LOST or any(
            h.phase is HostPhase.GONE for h in world.hosts
        )
        if not lost and failure.cause in (Cause.CRASH, Cause.PEER, Cause.STUCK):
            # Collectives that do not match abort or hang.
            tallies = {
                host: ending.tally for host, ending in exits.items() if ending and ending.tally
            }
            failure = find_divergence(world.at_work(tallies)) or failure
        if failure.cause is Cause.DIVERGED:
            return await self._go_back_to(failure)
        # Neither a lost host nor a damaged snapshot can fail the next world too.
        if not lost and not is_damaged:
            state.aborts.append(failure.cause)
            state.aborted_at = state.aborted_at if forming and state.aborts[1:] else state.reached
        newcomers = [
            h for h in world.hosts if forming and state.members and h.number not in state.members
        ]
        counts = [host.devices for host in world.hosts if host.devices]
        blamed = self._blamed(world, lost=lost)
        abort = decide.Abort(
            failure.cause,
            repeats=decide.repeats(state.aborts),
            hosts=world.numbers,
            lost_hosts=lost,
            faulty=blamed,
            everywhere=_is_everywhere(world, blamed),
            newcomers=[host.number for host in newcomers],
            unequal=forming and len(set(counts)) > 1 and not state.evens_out,
            shrunk=self._has_shrunk(world) and not world.has_stepped,
            replaceable=roster.cluster.replaces_workers,
        )
        why = describe(failure)
        match decide.after_abort(abort):
            case Action.REPLACE_WORKERS:
                context.warn(f"{why} Workers are replaced.")
            case Action.DROP_FAULTY:
                for host in (host for host in world.hosts if host.number in blamed):
                    fault = world.faults[host.number]
                    context.warn(f"Host {host.number} is dropped. {fault.message}"[:1000])
                    roster.send_off(
                        host, Departure.DEVICE if fault.cause is Cause.DEVICE else Departure.UNFIT
                    )
            case Action.DROP_NEWCOMERS:
                for host in [
                    host for host in newcomers if host.number == failure.host
                ] or newcomers:
                    context.warn(f"Host {host.number} cannot join. {why}")
                    roster.send_off(host, Departure.UNFIT)
                state.aborts.clear()
            case Action.EVEN_OUT:
                state.evens_out, share = True, decide.even_share(counts)
                context.warn(
                    "Hosts with different numbers of devices formed no world, so each now uses"
                    f" {share} and a host with fewer leaves. {why}"
                )
                for host in (host for host in world.hosts if (host.devices or share) < share):
                    roster.send_off(host, Departure.UNFIT)
            case Action.WAIT:
                state.too_few = len(world.hosts)
                context.warn(f"The job cannot go on with {counted(state.too_few, 'host')}. {why}")
            case Action.END:
                return _final(failure, abort, ending)
        state.join_failed |= any(host.departure is Departure.UNFIT for host in newcomers)
        return None

    def _has_shrunk(self, world: World) -> bool:
        if not self.state.devices:  # A fleet that has vanished may come back a host at a time.
            at_hand = len(self.roster.next_world(world.numbers))
            return len(world.hosts) < max(self.context.options.hosts, at_hand)
        return 0 < sum(world.devices) < self.state.devices

    async def _hear_other_faults(self, world: World, *, forming: bool) -> None:
        """Gives the other hosts time to fail in the same way, which would clear the first."""
        context = self.context
        if not forming:
            # One host alone can meet the next batch, as it compiles ahead for another mesh.
            for worker in world.on(world.mesh):
                world.ask(worker, Prefetch())
        others = asyncio.ensure_future(context.until(lambda: _is_everywhere(world, world.faults)))
        await context.timer.ends_within(context.deadlines.other_faults, others)
        others.cancel()

    async def _excused(self, world: World, failure: Failure) -> Failure:
        """A failure while a host has notice counts as the loss of that host.

        The signal may have reached its other processes too, such as a data loader's. If the fault
        is the program's after all, it comes again without that host.
        """
        context, is_replaceable = self.context, self.roster.cluster.replaces_workers

        def warned() -> list[Host]:
            return [host for host in world.hosts if host.has_notice]

        def is_explained() -> bool:
            return bool(warned() if is_replaceable else self.state.stopping)

        if failure.cause in (Cause.STOP, Cause.NOT_FINITE, Cause.HOST_LOST):
            return failure
        if failure.cause in (Cause.PROGRAM, Cause.DIVERGED) and not is_explained():
            # The error can overtake the notice.
            with contextlib.suppress(Failed):
                await context.timer.within(
                    context.deadlines.late_notice, context.until(is_explained), ""
                )
        if not is_explained():
            return failure
        why = describe(failure)
        if not is_replaceable:
            return Failure(Cause.STOP, why)
        for host in warned():
            host.costs_steps = True
        who = hosts_text(host.number for host in warned())
        context.warn(f"This error is put down to the notice that {who} had. {why}"[:1000])
        return Failure(Cause.HOST_LOST, why)

    async def _go_back_to(self, divergence: Failure) -> Failure | None:
        """Hosts that diverged hold no common state. New workers can run up to their last one."""
        state, step = self.state, divergence.step or 0
        can_run = (
            self.roster.cluster.replaces_workers and not state.divergence and not state.stopping
        )
        if not can_run or (await self.checkpointing.origin()).step >= step:
            return divergence
        state.divergence = divergence
        self.context.warn(
            f"{divergence.message} The job first runs up to that step again, to save it."
        )
        return None

    async def retire(self, world: World) -> dict[int, WorkerExit | None]:
        """Ends a world's workers. Every host either answers or is found to be lost."""
        world.holds_state = False
        for worker in world.workers:
            worker.hear = do_nothing
        if not self.roster.cluster.replaces_workers:
            # These cannot be ended, but one that answers is stuck in nothing.
            answers = asyncio.gather(*(world.ask(worker, Describe()) for worker in world.workers))
            with contextlib.suppress(Failed):
                await self.context.timer.within(self.context.deadlines.other_faults, answers, "")
                self.state.intact = len(world.workers) == self.context.options.hosts
            return {}
        exits = await asyncio.gather(*map(self.roster.retire, world.workers))
        return {
            worker.host.number: ending for worker, ending in zip(world.workers, exits, strict=True)
        }

    def _blamed(self, world: World, *, lost: bool) -> Collection[int]:
        """The hosts at fault. If none is, those that reported a fault are suspects for a while."""
        state, now = self.state, self.context.clock.now()
        state.suspects = {h: at for h, at in state.suspects.items() if now - at < _SUSPECT_SECONDS}
        in_a_row = state.aborts[-2:] == [Cause.DEVICE] * 2
        # A host that is lost explains the faults of its peers.
        blamed = decide.blamed(world.faults, () if lost else state.suspects, in_a_row=in_a_row)
        if blamed:
            state.suspects.clear()
        elif not lost:
            state.suspects |= dict.fromkeys(world.faults, now)
        return blamed

    async def _rescue(self, world: World, failure: Failure) -> None:
        """Takes a last snapshot, if the workers may still hold the state."""
        if failure.cause in (Cause.HOST_LOST, Cause.CRASH, Cause.NOT_FINITE, Cause.DIVERGED):
            return
        if world.faults and not _is_everywhere(world, world.faults):
            return
        if failure.step is not None:
            world.step, world.holds_state = failure.step, True
        if world.holds_state and self.checkpointing.lacks(world.step):
            sharded, context = self.schedule.catalog.sharded(world.mesh), self.context
            # A function that hangs may hold its worker's interpreter.
            size = sharded.bytes_per_device * max(world.devices)
            seconds = context.deadlines.after_stop + size / context.deadlines.slowest_bytes_per_s
            await self.snapshots.settle()
            with contextlib.suppress(Failed):
                await context.timer.within(
                    seconds, self.snapshots.current(world, sharded, copy=False), ""
                )


def _is_everywhere(world: World, faulty: Collection[int]) -> bool:
    """A lone host at work says nothing of the idle ones."""
    at_work = [worker.host.number for worker in world.on(world.mesh)] if world.mesh else []
    return bool(faulty) and set(faulty) >= set((at_work[1:] and at_work) or world.numbers)


def _first_to_fall(failure: Failure, exits: dict[int, WorkerExit | None]) -> Failure:
    """Others may report a worker's end before its keeper does. One that was retired had SIGKILL."""
    for host, ending in exits.items() if failure.cause is Cause.PEER else ():
        if ending and (ending.out_of_memory or ending.code not in (None, 0, -signal.SIGKILL)):
            return Failure(Cause.CRASH, f"The worker of host {host} ended", host)
    return failure


def _explained(world: World, failure: Failure, ending: WorkerExit | None) -> Failure:
    """The failure, with what the worker's end and the other hosts add to it."""
    if failure.cause is Cause.CRASH and ending and failure.host is not None:
        failure = failure.but(message=ending_text(failure, ending))
        # XLA aborts the process on some faults, rather than raise.
        if words := failure.but(message=ending.tail).device_error:
            failure = failure.but(cause=Cause.DEVICE, message=f"{failure.message} It said {words}.")
            world.note(failure)
        elif ending.out_of_memory:
            message = f"Out of memory: {failure.message}"
            failure = failure.but(cause=Cause.MEMORY, message=message, kind=TrainingError.__name__)
    if world.faults and failure.cause not in (Cause.STOP, Cause.NOT_FINITE):
        return min(world.faults.values(), key=lambda fault: fault.may_be_a_peers)
    return failure


def describe(failure: Failure) -> str:
    own_words = failure.kind or failure.cause in (Cause.CRASH, Cause.HOST_LOST)
    who = "" if own_words or failure.host is None else f"Host {failure.host} failed: "
    return who + (failure.message if failure.kind else ending_text(failure, None))


def _final(failure: Failure, abort: decide.Abort, ending: WorkerExit | None) -> Failure:
    if failure.cause is Cause.STOP:
        return failure
    message = describe(failure)
    if abort.everywhere and len(abort.faulty) > 1 and failure.cause is Cause.DEVICE:
        message += f" That happened on {hosts_text(abort.faulty)}, so it is the program's."
    if abort.repeats >= decide.MOST_CRASHES:
        message += f" That is {abort.repeats} times in a row."
    if failure.cause is Cause.CRASH and ending and ending.tail:
        message += f"\nIts last output:\n{ending.tail}\n"
    return failure.but(message=message)
