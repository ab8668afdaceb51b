"""Takes a job through its generations."""

import asyncio
import functools
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from meshift.checkpoint.checkpoints import Checkpoints
from meshift.elastic.controller import decide, watch
from meshift.elastic.controller.checkpointing import Checkpointing
from meshift.elastic.controller.commands import Commands
from meshift.elastic.controller.compile_ahead import CompileAhead
from meshift.elastic.controller.forming import Forming, damaged_text, going_back_text
from meshift.elastic.controller.gathering import gather, least_hosts
from meshift.elastic.controller.input_records import InputRecords
from meshift.elastic.controller.mesh_schedule import MeshSchedule
from meshift.elastic.controller.next_world import NextWorld
from meshift.elastic.controller.recovery import Recovery
from meshift.elastic.controller.remesh import MeshRequests
from meshift.elastic.controller.roster import Cluster, Host, HostPhase, Roster
from meshift.elastic.controller.saving import Saving
from meshift.elastic.controller.securing import Securing
from meshift.elastic.controller.silence import watch_silence
from meshift.elastic.controller.slow_hosts import SlowHosts
from meshift.elastic.controller.snapshot_interval import SnapshotInterval
from meshift.elastic.controller.snapshots import Snapshots
from meshift.elastic.controller.state import Context, JobPhase, JobState
from meshift.elastic.controller.term import Term
from meshift.elastic.controller.training import Training
from meshift.elastic.controller.world import World
from meshift.elastic.job import Result, Stopped
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.callbacks import do_nothing
from meshift.elastic.protocol.failure import Cause, Failed, Failure, failure_of
from meshift.elastic.protocol.link import Link, Peer
from meshift.errors import InputError, MeshiftError
from meshift.runs import events
from meshift.runs.events import (
    Event,
    Outcome,
)
from meshift.runs.scores import Scores


class Controller:
    """Touches no clock, socket or disk but through its arguments. Make it in its event loop.

    Args:
        job: What each new worker is told.
        past: The events of the run's earlier starts, or None if it is new.
        term: Gives its term as the leader, once its parts are there.
    """

    def __init__(
        self,
        context: Context,
        cluster: Cluster,
        job: messages.Prepare,
        checkpoints: Checkpoints,
        past: Sequence[Event] | None,
        term: Callable[["Controller"], Term],
    ) -> None:
        self.context, self._job, self._is_new = context, job, past is None
        self.past = past = () if past is None else past
        self.roster = Roster(context, cluster, job, events.next_host_number(past))
        self.snapshots = Snapshots(context, self.roster, SnapshotInterval(context.clock, past))
        inputs, scores = InputRecords(context, past), Scores(context.options.keep_best, past)
        self.checkpointing = Checkpointing(
            context, self.roster, self.snapshots, checkpoints, inputs, scores
        )
        step = self.checkpointing.last or 0
        self.state = JobState(step, {e.step for e in past if isinstance(e, events.Eval)})
        self.state.inherit(past)
        worlds = [event for event in past if isinstance(event, events.WorldFormed)]
        self.state.platform = worlds[-1].platform if worlds else ""
        self.schedule = MeshSchedule(context, step, past)
        self.world = World(context, -1)
        self._main: asyncio.Task[Result] | None = None
        self._term = term(self)
        shared = (context, self.roster, self.state, self.schedule)
        self._commands = Commands(*shared, self.checkpointing)
        self._forming = Forming(*shared, self.snapshots, self.checkpointing, self.hear)
        self._recovery = Recovery(*shared, self.snapshots, self.checkpointing)
        self._securing = Securing(
            context, self.roster, self.state, self.snapshots, self.checkpointing
        )
        self.roster.on_notice = self._take_notice

    def _take_notice(self, host: Host, notice: messages.Notice) -> None:
        if not self.roster.cluster.replaces_workers:
            return self.stop(notice.signal)
        context, checkpointing = self.context, self.checkpointing
        if notice.seconds and not host.is_reclaimed and context.options.checkpoint_every != 0:
            # The other half is for securing the steps that it goes on to run.
            host.stays_until = context.clock.now() + notice.seconds / 2
            checkpointing.wanted = max(checkpointing.wanted, self.state.reached)
        else:
            host.stays_until = -math.inf
        context.changed.set()
        # Notices come in waves, so the next checkpoint should not wait for its turn.
        checkpointing.interval.is_urgent |= not host.is_reclaimed
        host.is_reclaimed = True
        self.roster.send_off(host)
        # Without snapshots, a world that has got as far as a mesh may hold the only state.
        can_start_over = self.snapshots.every != 0 or not self.world.mesh
        if self.state.phase is JobPhase.FORMING and host in self.world.hosts and can_start_over:
            self.world.fail(Failed(Failure(Cause.HOST_LOST, f"Host {host.number} has notice")))

    def accept(self, link: Link) -> None:
        """Takes a connection, from a keeper or from a command."""

        def hear(envelope: messages.Envelope) -> None:
            if isinstance(envelope.body, messages.Hello):
                self._term.admit(envelope.body, peer)
            else:
                peer.answer(envelope, functools.partial(self._commands.carry_out, envelope.body))

        peer = Peer(link, hear, do_nothing, Failure(Cause.PEER, "The line is closed"))

    def stop(self, cause: str, seconds: float = 0.0) -> None:
        """Ends the job at the next step boundary, after a checkpoint, whatever time is left."""
        self.state.stopping = self.state.stopping or cause
        self.context.changed.set()
        if self.state.phase is JobPhase.FORMING:
            self.world.fail(Failed(Failure(Cause.STOP, "")))

    def abandon(self, cause: str) -> None:
        """Ends the job at once, or where another host can lead, this term."""
        self.state.stopping = cause
        if self._main:
            self._main.cancel()

    async def run(self) -> Result:
        """The job, from its `start` event to its `end`, or to the end of the term."""
        context, state, options = self.context, self.state, self.context.options
        if not self._term.continues:
            steps = 0 if options.scripted else options.steps
            sizes = {"step": state.reached, "steps": steps, "hosts": options.hosts}
            about: dict[str, Any] = {"mesh": options.mesh, "options": options.described(), **sizes}
            context.log(events.Start(resumed=not self._is_new, **about))
            for warning in options.warnings:
                context.warn(warning)
        chores = [context.timer.run(), self._watch_hosts(), self._term.begin(), self._watch_fence()]
        chores += [self._securing.watch(), watch_silence(context, self.roster)]
        running, ending = list(map(asyncio.create_task, chores)), None
        self._main = asyncio.create_task(self._generations())
        try:
            outcome = await self._outcome(self._main)
            failure = failure_of(outcome) if isinstance(outcome, Exception) else None
            status = Outcome.STOPPED if isinstance(outcome, Stopped) else Outcome.FAILED
            status, message = (status, failure.message) if failure else (Outcome.FINISHED, "")
            context.log(events.End(step=state.reached, status=status, message=message))
            await self._term.confirm()
            ending = messages.EndJob(failure, self.schedule.current, state.intact)
        finally:
            await self.roster.close(ending)
            for task in running:
                task.cancel()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _outcome(self, main: "asyncio.Task[Result]") -> Result | Exception:
        try:
            return await main
        except asyncio.CancelledError:
            self._term.abandon()
            return self._stopped()
        except Exception as error:
            return error

    async def _watch_fence(self) -> None:
        await self.context.until(lambda: self._term.is_fenced)
        self.abandon("another job, which has taken over its folder")

    async def _watch_hosts(self) -> None:
        try:
            await self.roster.watch()
        except Exception as error:
            self.state.error = error
            self.world.fail(error)
            self.context.changed.set()

    async def _generations(self) -> Result:
        context, state = self.context, self.state
        if each := self._job.devices_per_host:
            decide.check_sizes(self.schedule.named(), each * context.options.hosts)
        generation = await self._term.take_over()
        if not self._term.continues:
            try:
                await self._pass_over_damage()
            except Failed as error:
                raise error.failure.error() from None
        while True:
            try:
                world = self.world = await self._gather(generation := generation + 1)
            except Exception as error:
                raise await self._end(failure_of(error)) from None
            try:
                if (value := await world.live(self._generation(world))) is not None:
                    state.intact = True
                    return Result(state.losses, world.mesh, pickle.loads(value))
                await self._recovery.retire(world)
            except Exception as error:
                if failure := await self._recovery.recover(world, failure_of(error)):
                    raise await self._end(failure) from None

    async def _gather(self, generation: int) -> World:
        """The successor of the last world if that still will do, or else a new one."""
        context, roster, state, planned = (
            self.context,
            self.roster,
            self.state,
            self.world.successor,
        )
        world = self.world = World(context, generation)

        def choose() -> list[Host]:
            hosts = roster.next_world(state.members)
            is_whole = planned and all(host.phase is HostPhase.PRESENT for host in planned.hosts)
            if planned and is_whole and len(planned.hosts) >= least_hosts(context, roster, state):
                return planned.hosts
            return self._forming.ready_hosts(hosts)

        world.hosts = await gather(
            context, roster, state, self.checkpointing, self._securing, self._term, choose
        )
        if planned and planned.hosts is world.hosts and not planned.has_ended:
            return planned
        roster.discard(planned.workers if planned else ())
        return world

    async def _pass_over_damage(self) -> None:
        """Says so if a run does not go on from the checkpoint that its user expects."""
        last, damaged = self.checkpointing.last, await self.checkpointing.damaged()
        has_saved = any(isinstance(event, events.CheckpointSaved) for event in self.past)
        if damaged and last is None and has_saved:
            raise InputError(damaged_text(damaged[max(damaged)]))
        for step in (step for step in damaged if step > (last or 0)):
            await self.checkpointing.set_aside(
                step, going_back_text(damaged[step], step, last or 0)
            )
        if last is None and not self._is_new:
            self.context.warn("The run has no checkpoint, so it starts again at step 0.")

    async def _generation(self, world: World) -> bytes | None:
        """Returns what `finish` gave, pickled, or None if other hosts are to go on."""
        self.state.phase, recovered = JobPhase.FORMING, bool(self.state.members)
        world.spawn(watch.watch_functions(self.context, self.state, world))
        if self.state.stopping:
            raise Failed(Failure(Cause.STOP, ""))
        await self._forming.form(world)
        self.state.phase = JobPhase.TRAINING
        context, roster, state, schedule = self.context, self.roster, self.state, self.schedule
        ahead = CompileAhead(context, roster, state, schedule, self.snapshots, self._term, world)
        return await Training(
            context,
            state,
            schedule,
            self._term,
            world,
            Saving(context, state, schedule.catalog, self.snapshots, self.checkpointing, world),
            MeshRequests(context, roster, schedule, world),
            NextWorld(context, roster, state, self.checkpointing, self._forming, self._term, world),
            ahead,
            SlowHosts(context, roster, state, world, ahead),
        ).run(recovered=recovered)

    def hear(self, news: messages.Progress | messages.InputGiven) -> None:
        if isinstance(news, messages.InputGiven):
            return self.checkpointing.inputs.add(news.record)
        for report in news.reports:
            if isinstance(report, messages.StepDone):
                self._step_done(report)
            elif isinstance(report, messages.OnceDone):
                self.state.once_done = report.step, report.number
                self.context.log(events.CalledOnce(step=report.step, number=report.number))
                self.context.share_handover()
            else:
                self.context.log(events.Logged(step=report.step, values=report.values))
        self.context.changed.set()

    def _step_done(self, done: messages.StepDone) -> None:
        state, world = self.state, self.world
        if done.step >= state.aborted_at:
            state.aborts.clear()
        if done.loss is not None:
            state.losses[done.step] = done.loss
        state.reached, state.devices = done.step + 1, sum(world.devices)
        state.furthest, state.join_failed = max(state.furthest, state.reached), False
        state.longest_step_s = max(state.longest_step_s, done.seconds)
        self.snapshots.interval.step_s = done.seconds
        self.context.log(
            events.Step(
                step=done.step,
                loss=done.loss,
                mesh=world.mesh,
                seconds=done.seconds,
                metrics=done.metrics,
            )
        )

    async def _end(self, failure: Failure) -> MeshiftError:
        """Saves the last good state, and returns the error to raise."""
        self.state.phase = JobPhase.ENDING
        await self.checkpointing.save_good(
            failure.step if failure.cause is Cause.NOT_FINITE else None
        )
        if failure.cause is Cause.STOP:
            return self._stopped(failure.message)
        # A new job that fails before it has a state leaves no run to resume.
        resume_hint = self._resume_hint(failure.message) if self.state.members else ""
        return failure.but(message=f"{failure.message} {resume_hint}".strip()).error()

    def _resume_hint(self, said: str = "") -> str:
        unsaved = (
            why for step, why in self.checkpointing.failed.items() if self.checkpointing.lacks(step)
        )
        return " ".join(
            [
                *(why for why in list(unsaved)[-1:] if why not in said),
                self.checkpointing.resume_hint(),
            ]
        )

    def _stopped(self, remark: str = "") -> Stopped:
        cause = f"Stopped by {self.state.stopping} before step {self.state.reached}."
        return Stopped(" ".join(filter(None, [cause, remark, self._resume_hint()])))
