"""What must hold in every run, judged by the events and by what the machines really hold."""

import collections
import enum
import re

from meshift.elastic.protocol.snapshot import Part
from meshift.runs import events
from tests.elastic.simulation.clock import now
from tests.elastic.simulation.state import Counting, every_shard


class Rule(enum.Enum):
    """Every check has one. test_planted_bugs.py breaks each, and sees that noticed."""

    SNAPSHOT_OUTLIVES_THE_NEXT = enum.auto()
    FROZEN_PART_OUTLIVES_THE_NEXT = enum.auto()
    ANNOUNCED_COPIES_EXIST = enum.auto()
    SHARD_IS_RIGHT = enum.auto()
    COPY_KEEPS_ITS_STEP = enum.auto()
    EVERY_PART_IS_RESTORED = enum.auto()
    CHECKPOINT_IS_RIGHT = enum.auto()
    FROZEN_PART_IS_RIGHT = enum.auto()
    CHECKPOINT_HAS_FROZEN_PART = enum.auto()
    WORLD_SKIPS_NO_STEP = enum.auto()
    WORLD_HAS_THE_NEWEST_STATE = enum.auto()
    STEPS_COME_IN_ORDER = enum.auto()
    STEP_IS_THE_LAST_WORLDS = enum.auto()
    LOSS_IS_THE_UNDISTURBED_ONE = enum.auto()
    COLLECTIVES_MATCH = enum.auto()
    LOOP_END_IS_SAVED_FIRST = enum.auto()
    RECOVERY_IS_CHECKED = enum.auto()
    PARTING_IS_NAMED = enum.auto()
    PARTING_COSTS_NO_STEP = enum.auto()
    FINISHED_JOB_IS_WHOLE = enum.auto()
    JOB_GOES_ON = enum.auto()
    JOB_ENDS_FOR_A_REASON = enum.auto()
    END_SAVES_THE_NEWEST_STATE = enum.auto()
    JOB_STOPS = enum.auto()
    NOTICE_COSTS_NO_STEP = enum.auto()
    LOG_HAS_EVERY_STEP = enum.auto()
    TERMS_RISE = enum.auto()
    COMMAND_RAISES_NOTHING = enum.auto()
    EVERY_ERROR_IS_HANDLED = enum.auto()


class Judge:
    """`trouble` is how much has befallen the workers since the job last got further than ever."""

    def __init__(self):
        self.events, self.violations = [], []
        self.furthest = self.trouble = 0
        self.cluster = self._announced = self._next = self._world = None
        self._hosts, self.copied, self.term = {}, {}, 0
        self.bases, self._base, self._earlier, self._is_proven = {}, None, None, False
        self.truth, self.is_over = Counting(), False
        self._ran, self.unchecked = set(), 0
        self.found_damaged = set()
        self.checkpoints, self._unwritten, self._loop_ends = True, set(), 0

    def check(self, holds, rule, complaint):
        if not holds and not self.is_over:
            self.violations.append(f"{rule.name}: {complaint} (at {now():.3f})")

    def _is_whole(self, snapshot):
        """Whether hosts that the job has not given up hold every shard, or enough pieces of it."""
        if snapshot is None or snapshot.serial in self.found_damaged:
            return False
        there = [self._hosts[host] for host in self._hosts.keys() & snapshot.hosts]
        counts = collections.Counter(key for one in there for key in one.holds(snapshot))
        held = {key for key in counts if not isinstance(key, int)}
        for at, own in enumerate(snapshot.own):
            for shard, owner in snapshot.owners[own].items():
                if there and counts[owner] >= snapshot.shares[owner].needed:
                    held.add((at, shard))
        is_based = snapshot.part is not Part.CHANGING or self._is_whole(self._base)
        return is_based and held == every_shard(layout.grid for layout in snapshot.own)

    def new_term(self, number, log):
        """The job has the hosts that the log gives it, and not those of lines that were lost."""
        self.check(number > self.term, Rule.TERMS_RISE, f"Term {number} follows {self.term}.")
        self.term, self._hosts, self._world, self._ran = number, {}, None, set()
        for event in log:
            self.follow(event)

    def follow(self, event):
        """Takes in a line of the log, which may be an earlier leader's."""
        match event:
            case events.Start():
                self._hosts = {}
            case events.HostUp(host=host, pgid=port):
                self._hosts[host] = self.cluster.machines[port]
            case events.HostLost(host=host):
                self._hosts.pop(host, None)
            case events.WorldFormed(step=step):
                self._ran = {one for one in self._ran if one <= step}
            case events.Step(step=step):
                self._ran.add(step)

    def restored(self, event):
        """A line that its leader never published. That one may have led only itself by then."""
        self.follow(event)
        if isinstance(event, events.Step):
            is_right = event.loss == self.truth.loss(event.step)
            self.check(is_right, Rule.LOSS_IS_THE_UNDISTURBED_ONE, f"Step {event.step} differs.")
            self.furthest = max(self.furthest, event.step + 1)

    def erasing(self, machine, snapshot):
        # A host that still obeys a deposed leader is as good as lost to the new one.
        handover = machine.keeper.handover
        is_astray = self.term and handover and handover.serial >> 32 < self.term
        if is_astray or self._hosts.get(machine.number) is not machine:
            return
        if snapshot is self._base and self._announced:
            # An earlier one will do too, as a job may shrink back to the hosts that have it.
            others = (one for one in self.bases.values() if one is not snapshot)
            sound = [one for one in others if self._replaces(one, snapshot)]
            is_spare = sound or not self._is_whole(snapshot)
            if not is_spare and self._lacking(snapshot):
                # A deposed leader has overwritten its own part, so it is no safer than a later one.
                is_spare = any(map(self._is_whole, self._held_after(snapshot)))
            self.check(is_spare, Rule.FROZEN_PART_OUTLIVES_THE_NEXT, "It is dropped too soon.")
            # Of one that its owner's death cut short, the controller may not know that it is whole.
            self._base = sound[-1] if sound and self._is_whole(snapshot) else snapshot
        needed = snapshot is self._announced and self._is_whole(snapshot)
        if needed and self.term:
            # A leader may have died between the last copy of a later one and its event.
            needed = not any(self._replaces(one, snapshot) for one in self._held_after(snapshot))
        complaint = f"Snapshot {snapshot.step} is dropped before a later one is whole."
        self.check(not needed, Rule.SNAPSHOT_OUTLIVES_THE_NEXT, complaint)

    def _held_after(self, snapshot):
        held = (one for host in self._hosts.values() for one, _ in host.slots.values())
        return (x for x in held if x.serial > snapshot.serial and x.part is snapshot.part)

    def _replaces(self, later, snapshot):
        """A host that was given up and came back has forgotten both."""
        return self._is_whole(later) and {*self._lacking(later)} <= {*self._lacking(snapshot)}

    def log(self, event):
        if self.is_over:
            return
        self.events.append(event)
        self.follow(event)
        match event:
            case events.Start():
                self._announced, self._next = None, None
                self.bases.clear()
                self.found_damaged.clear()
            case events.SnapshotTaken(step=step) if self._next is not None and step > self._next:
                pass  # Its copies came after the job had gone back past it.
            case events.SnapshotTaken():
                self._announce(self.copied[self.term])
                lacking = self._lacking(self._announced)
                if self._announced.part is Part.CHANGING:
                    bases = [x for x in self.bases.values() if x.serial < self._announced.serial]
                    # A job that shrinks back to its earlier hosts may still have their copy.
                    sound = [x for x in bases if self._is_whole(x) and not self._lacking(x)]
                    self._base = max(sound or bases, key=lambda base: base.serial)
                    lacking += self._lacking(self._base)
                self.check(not lacking, Rule.ANNOUNCED_COPIES_EXIST, f"Hosts {lacking} lack them.")
            case events.WorldFormed(step=step):
                self._next, self._world = step, self._hosts[event.hosts[0]].last_world
                self._loop_ends, self._unwritten = 0, set()
                self._allow_for_the_input_check(event)
                where = f"A world starts at step {step}."
                self.check(step <= self.furthest, Rule.WORLD_SKIPS_NO_STEP, where)
                self.check(step >= self.best_step(), Rule.WORLD_HAS_THE_NEWEST_STATE, where)
                if self._announced and self._announced.step > step:
                    self._announced = None
            case events.Step():
                self._step(event)
            case events.Warned(message=said) if "could not be written" in said:
                self._unwritten.add(int(re.findall(r"\d+", said)[0]))

    def _announce(self, snapshot):
        if not self._announced or self._announced.step != snapshot.step:
            self._earlier, self._is_proven = self._announced, (self._next or 0) > snapshot.step
        self._announced = snapshot

    def _allow_for_the_input_check(self, world):
        """A script may go one snapshot further back, if the newest one's next step never ended."""
        newest, earlier = self._announced, self._earlier
        is_unproven = self.cluster.script and newest and not self._is_proven
        is_next_best = world.source is events.Source.SNAPSHOT and (
            not earlier or not self._is_whole(earlier) or world.step >= earlier.step
        )
        if is_unproven and world.step < newest.step and is_next_best:
            self._announced, self._earlier = earlier, None

    def steps_unchecked(self, worker):
        """There is nothing to compare the input with only if no worker ever got that far.

        Or if the checkpoint came after a later leader had gone back past it, and dropped its input.
        """
        if worker.world.number == self._world:
            self.unchecked += 1
            complaint = f"That to step {worker.step} is not, though the step has run before."
            has_run = worker.step in self._ran - self.cluster.disk.late
            self.check(not has_run, Rule.RECOVERY_IS_CHECKED, complaint)

    def leaves_loop(self, worker):
        """The first end of a loop in a world is on disk. A later one may be only in memory."""
        step, disk = worker.step, self.cluster.disk
        if worker.world.number == self._world and self.checkpoints:
            in_memory = any(held.step == step for held, _ in worker.machine.slots.values())
            is_saved = step in disk.saved | self._unwritten or (self._loop_ends and in_memory)
            self.check(is_saved, Rule.LOOP_END_IS_SAVED_FIRST, f"That of step {step} is not.")
            self._loop_ends += 1

    def _step(self, event):
        step, which = event.step, f"Step {event.step} comes, with loss {event.loss}."
        self.check(step == self._next, Rule.STEPS_COME_IN_ORDER, which)
        self.check(event.metrics["world"] == self._world, Rule.STEP_IS_THE_LAST_WORLDS, which)
        self.check(event.loss == self.truth.loss(step), Rule.LOSS_IS_THE_UNDISTURBED_ONE, which)
        self._next = step + 1
        self._is_proven |= bool(self._announced and step >= self._announced.step)
        if step >= self.furthest:
            self.furthest, self.trouble = step + 1, self.cluster.lurking()

    def _lacking(self, snapshot):
        return [
            host
            for host in self._hosts.keys() & snapshot.hosts
            if self._hosts[host].holds(snapshot)
            != {*snapshot.segment(host).offsets, *snapshot.pieces(host)}
        ]

    def best_step(self):
        """The newest state that the job has told its user of, and that is still there."""
        disk, snapshot = self.cluster.disk, self._announced
        in_memory = snapshot.step if snapshot and self._is_whole(snapshot) else 0
        return max([in_memory, *(disk.saved - disk.rotten - disk.unlisted)])
