"""A job under rendezvous, at its default settings, on the modelled hosts of a trace."""

import collections
import copy
import gc
from typing import NamedTuple
from unittest import mock

from benchmarks.elastic import modelled_fleet as model
from benchmarks.elastic.spot_trace import Change
from benchmarks.elastic.trace_clock import TraceClock
from meshift.elastic.controller import snapshot_interval, training
from meshift.elastic.controller.state import JobPhase
from meshift.elastic.controller.timer import Deadlines
from meshift.elastic.controller.tuning import Tuning
from meshift.runs import events
from meshift.runs.goodput import goodput
from tests.elastic.simulation import machines, network, rendezvous
from tests.elastic.simulation.clock import NEVER, sleep
from tests.elastic.simulation.scenario import play

_JOIN_S, _CALM_S, _LOOK_S, _QUIET_S = 1.0, 1.0, 0.25, 350
_CHANGES_A_SWEEP = 100


class Replayed(NamedTuple):
    """`skipped` is in host-seconds of training."""

    log: list
    violations: list
    has_notices: bool
    skipped: float

    @property
    def kept(self):
        """The host-seconds of the steps that were simulated."""
        steps = (one.step + 1 for one in reversed(self.log) if isinstance(one, events.Step))
        return next(steps, 0) * model.HOST_SECONDS_A_STEP

    @property
    def fall_backs(self):
        worlds = [one for one in self.log if isinstance(one, events.WorldFormed)][1:]
        return sum(world.source is not events.Source.SNAPSHOT for world in worlds)

    def shares(self, possible, quiet):
        """Each part's share of the `possible` host-seconds. `quiet` has those of a skipped one."""
        found = goodput(self.log)
        parts = collections.Counter(found.parts if found else {})
        parts["kept"] = self.kept
        parts.update({part: share * self.skipped for part, share in quiet.items()})
        # The log lacks the skipped waits, and a machine's time after it has left the job.
        parts["idle"] += possible - parts.total()
        if self.has_notices:  # A loss then undoes no step.
            spared = quiet.get("undone", 0.0) * self.skipped
            parts.update(kept=spared, undone=-spared)
        return collections.Counter({part: spent / possible for part, spent in parts.items()})


def _timeline(changes, end, notices):
    came, found = {}, []
    for seconds, arrives, machine in changes:
        if arrives:
            came[machine] = seconds
        elif notices:
            joined = min(came[machine] + _JOIN_S, seconds)
            found.append((max(joined, seconds - model.NOTICE_S), "notice", machine, seconds))
        found.append((seconds, "arrives" if arrives else "dies", machine, seconds))
    early = (one for one in found if one[0] < end)
    return [*sorted(early, key=lambda one: one[0]), (end, "ends", "", end)]


class _Tuning(Tuning):
    def __init__(self, context, clock, *rest):
        (context := copy.copy(context)).clock = clock
        super().__init__(context, *rest)
        self.is_under_way = False

    async def tune(self, is_ending):
        self.is_under_way = True
        await super().tune(is_ending)
        self.is_under_way = False


class _Player:
    """Deals out the changes of a trace, and if it `skips`, jumps over what lies between them.

    The controller keeps the simulator's time, but for its two choices that look back over hours:
    how often to take snapshots, and when to tune a step.
    """

    def __init__(self, timeline, skips, report):
        self._timeline, self._skips, self._report = timeline, skips, report
        self._clock, self._up, self._tuning = TraceClock(), {}, None
        self.skipped = 0.0

    def tuning(self, context, *rest):
        self._tuning = _Tuning(context, self._clock, *rest)
        return self._tuning

    async def play(self, run):
        with mock.patch.object(run, "_top_up"):
            run.start()
        cluster, up = run.cluster, self._up
        cluster.worker_class, cluster.collectives_hang = model.Worker, True
        cluster.trace_clock = self._clock
        for count, (seconds, what, name, dies_at) in enumerate(self._timeline):
            if self._skips:
                await self._skip_towards(run, seconds)
            await sleep(max(0.0, seconds - self._clock.now()))
            if what == "arrives":
                up[name] = run.add_machine()
            elif what == "dies":
                up[name].cable.down_until = NEVER
                up.pop(name).die()
            elif what == "notice":
                up[name].give_notice(dies_at - seconds)
            if seconds and not count % _CHANGES_A_SWEEP:
                for world in cluster.worlds[:-_CHANGES_A_SWEEP]:
                    world.members.clear()
                gc.collect()  # The simulator turns the collector off.
                self._report(seconds)

    async def _skip_towards(self, run, seconds):
        calm = 0.0
        while self._clock.now() + _CALM_S < seconds:
            await sleep(_LOOK_S)
            at_work = self._at_work(run)
            calm = 0.0 if at_work is None else calm + _LOOK_S
            if calm >= _CALM_S:
                tunes_at = self._tuning.due_time() if at_work else seconds
                is_held_up = tunes_at < self._clock.now()  # By a compile, which has its own end.
                jump = self._clock.jump_towards(seconds if is_held_up else min(seconds, tunes_at))
                self.skipped += jump * at_work
                snapshot_interval._FIRST_GUESS_SECONDS += jump
                calm = 0.0

    def _at_work(self, run):
        """How many machines train, or None unless that would go on until a sleep or a change."""
        if not self._up:
            return 0
        job = run.leader.controller if run.leader else None
        if not job or job.state.phase is not JobPhase.TRAINING or job.state.pause:
            return None
        world, machines = job.world, self._up.values()
        numbers = {machine.number for machine in machines}
        is_waiting = self._clock.next_end() < NEVER
        is_steady = (
            world.has_stepped
            and not world.successor
            and not (self._tuning.is_under_way or self._tuning.overdue())
            and (numbers >= set(world.numbers) if is_waiting else numbers == set(world.numbers))
            and all(one.workers and not one.keeper.hello.notice for one in machines)
            and (len(world.hosts) == 1 or job.snapshots.catalog.protected_at(world) is not None)
        )
        return len(world.hosts) if is_steady else None


def replay(changes, end, *, notices, skips=False, report=bool):
    """The trace up to its second `end`. Now and then, `report` is told the second it is at."""
    player = _Player(timeline := _timeline(changes, end, notices), skips, report)
    first = {name for seconds, _, name, _ in timeline if not seconds}
    # One that is taken back before it has joined would be waited for in vain.
    first -= {name for at, what, name, _ in timeline if at < _JOIN_S and what != "arrives"}
    options = dict.fromkeys(["snapshot_every", "snapshot_copies", "checkpoint_every"])
    options["hosts"] = max(1, len(first))
    options |= {"min_hosts": 1, "devices_per_host": 1, "racks": 1, "scripted": False}
    options |= {"host_timeout": model.TIMEOUT_S, "vouched_timeout": model.VOUCHED_TIMEOUT_S}
    real = {"DEADLINES": Deadlines(tick=model.TICK_S), "Machine": model.Machine}
    with (
        mock.patch.object(machines, "TIMEOUT", model.TIMEOUT_S),
        mock.patch.multiple(rendezvous, TIMEOUT=model.TIMEOUT_S, **real),
        mock.patch.object(network, "JITTER_S", 0),
        mock.patch.object(machines.Cluster, "pause", _no_pause),
        mock.patch.object(training, "Tuning", player.tuning),
        _first_guess(snapshot_interval._FIRST_GUESS_SECONDS),
    ):
        judge = play(0, player.play, rendezvous.Rendezvous, **options).judge
    return Replayed(judge.events, judge.violations, notices, player.skipped)


async def _no_pause(*_):
    pass


def _first_guess(seconds):
    """The time without a loss that a job counts in, beyond what its clock shows."""
    return mock.patch.object(snapshot_interval, "_FIRST_GUESS_SECONDS", seconds)


def quiet_parts(hosts, between_losses_s):
    """The shares of an undisturbed job's time, once it expects a loss every so many seconds.

    A loss that follows a jump finds a fresh snapshot. So the steps that it would have undone count
    here, as half the time between two snapshots.
    """
    changes = [Change(0.0, True, number) for number in range(hosts)]
    with _first_guess(between_losses_s):
        log = replay(changes, _QUIET_S + 50 * model.HOST_SECONDS_A_STEP / hosts, notices=False).log
    ends = {one.step + 1: one.time for one in log if isinstance(one, events.Step)}
    first, *_, last = (one.step for one in log if isinstance(one, events.CheckpointSaved))
    snapshots = sum(first < e.step <= last for e in log if isinstance(e, events.SnapshotTaken))
    seconds = ends[last] - ends[first]
    stepping = (last - first) * model.HOST_SECONDS_A_STEP / (hosts * seconds)
    undone = seconds / max(1, snapshots) / 2 / between_losses_s
    return {"kept": stepping - undone, "undone": undone, "snapshots": 1 - stepping}
