"""A job that any host may lead: real candidates, and a store that is slow, away or out of reach."""

import asyncio
import contextlib
import sys

from msgspec.structs import replace

from meshift.elastic.controller.controller import Controller
from meshift.elastic.controller.state import Context
from meshift.elastic.election.candidate import Candidate
from meshift.elastic.election.site import Reach, TermOver
from meshift.elastic.launch.rendezvous import RendezvousCluster
from meshift.elastic.protocol.futures import ignore_errors
from meshift.errors import MeshiftError
from meshift.runs import events
from meshift.runs.files import still_running
from meshift.runs.terms import Terms
from meshift.storage.versions import Fenced
from tests.elastic.simulation.clock import NEVER, Away, VirtualClock, now, sleep
from tests.elastic.simulation.judge import Rule
from tests.elastic.simulation.machines import TIMEOUT, Machine
from tests.elastic.simulation.network import line
from tests.elastic.simulation.scenario import (
    DEADLINES,
    JOB,
    RECOVERY_SECONDS,
    Faults,
    Run,
    past_of,
)


class Site:
    """A machine's view of the store, which is its Storage, and of the other machines."""

    def __init__(self, run, machine):
        self.run, self.machine, self.terms = run, machine, Terms(self)

    def reach_store(self):
        """For what waits until the store is back."""
        if now() < (until := max(self.machine.cable.down_until, self.run.disk.away_until)):
            raise Away(until)
        self.run.requests += 1

    def files(self):
        """A store that is away may refuse at once, or keep its caller waiting."""
        try:
            self.reach_store()
        except Away as away:
            if away.until - now() > TIMEOUT or self.run.chance.random() < 0.5:
                raise ConnectionError("The store is away.") from None
            raise
        return self.run.files

    def read(self, name):
        return self.files().get(name)

    def write(self, name, data):
        self.files()[name] = data

    def create(self, name, data):
        is_first = self.files().setdefault(name, data) is data
        if self.run.traps.pop("create", None):
            raise ConnectionError("The file was made, and the answer is lost.")
        return is_first

    def trap(self, place):
        """Freezes the host, if a fault has been waiting for one to come here."""
        if seconds := self.run.traps.pop(place, None):
            self.run.judge.trouble += 1
            self.machine.freeze(seconds)
        return seconds

    def names(self, folder):
        return [name.rpartition("/")[2] for name in self.files()]

    def _cut_until(self, other):
        if other is (own := self.machine):
            return 0
        return max(own.cable.down_until, own.apart_until, other.cable.down_until, other.apart_until)

    async def _reach(self, other):
        await sleep(0.01)
        if now() < self._cut_until(other) or (other.process.is_still and not other.is_dead):
            await sleep(TIMEOUT / 4)
            return Reach.SILENT
        return Reach.REFUSED if other.is_dead else Reach.ANSWERS

    async def probe(self, address):
        return await self._reach(self.run.cluster.machines[address[1]])

    async def dial(self, address):
        leader = self.run.leaders[address[1]]
        if (reach := await self._reach(other := leader.site.machine)) is not Reach.ANSWERS:
            return reach
        if leader.is_closed:
            return Reach.REFUSED
        ours, theirs = line(self.machine.cable, lambda: self._cut_until(other))
        for machine, end in ((self.machine, ours), (other, theirs)):
            machine.links = [*(link for link in machine.links if not link.is_closed), end]
        leader.admit(theirs)
        return ours

    @contextlib.asynccontextmanager
    async def leader(self):
        self.run.leaders.append(leader := Leader(self, len(self.run.leaders)))
        try:
            yield leader
        finally:
            await leader.close()


class Leader:
    """Also the log, whose lines are the numbers of events, and the fence around the checkpoints.

    As a real one, it learns that it is fenced only when it next reaches the store.
    """

    def __init__(self, site, number):
        self.site, self.address, self.log, self.run = site, ("", number), self, site.run
        self.controller, self.is_closed, self._callers = None, False, []
        self.frozen, self.is_fenced, self.reached = self, False, 0
        self._pending, self._confirmed = [], set()

    def __getattr__(self, name):
        return getattr(self.run.disk, name)

    def begin(self, step, leaves):
        self._flush()
        return self.run.disk.begin(step, leaves)

    def set_aside(self, step):
        self._flush()
        self.run.disk.set_aside(step)

    def commit(self, location, step, leaves, written, keep, *rest):
        """Another may come to lead between the last look at the log and the commit itself."""
        disk = self.run.disk
        if location not in self._confirmed:
            self._flush()
            self._confirmed.add(location)
            if seconds := self.site.trap("commit"):
                raise Away(now() + seconds)
        self.site.reach_store()
        listed, is_late = disk.steps(), self.run.leader is not self
        disk.commit(location, step, leaves, written, sys.maxsize if is_late else keep, *rest)
        disk.unlisted |= set(disk.steps()).difference(listed) if is_late else set()
        disk.late |= disk.unlisted

    def admit(self, link):
        self._callers.append(link)
        if self.controller:
            self.site.machine.process.soon(self._accept)

    def _accept(self):
        while self._callers:
            self.controller.accept(self._callers.pop())

    async def close(self):
        self.is_closed = True
        while self._callers:
            self._callers.pop().close()
        if self.controller:
            await self.confirm()
        self.run.is_log_open &= self.run.leader is not self

    def _take_log(self, number, takes_over):
        self.site.reach_store()
        run = self.run
        if f"terms/{number + 1}" in run.files:
            raise Fenced("the store")
        if run.is_log_open and not takes_over and not run.leader.site.machine.process.is_still:
            raise still_running("the store")
        run.leader, run.is_log_open = self, True
        run.disk.unlisted.clear()
        run.judge.new_term(number, run.published)
        self._inherited = self._durable = run.last_line
        self._past = past_of(run.published)
        for event in run.published:
            self._count(event)

    async def open(self, number, term, *, takes_over):
        self.site.trap("open")
        await sleep(0.1)
        try:
            await VirtualClock().in_thread(lambda: self._take_log(number, takes_over))
        except Fenced:
            raise TermOver from None
        context = Context(self.run.options, VirtualClock(), self._note, DEADLINES, number)
        self.controller = Controller(
            context, RendezvousCluster(), JOB, self, self._past or None, term
        )
        self._flushing = ignore_errors(asyncio.create_task(self._keep_flushing()))
        self._accept()
        return self.controller

    def _count(self, event):
        if isinstance(event, events.Step | events.WorldFormed):
            self.reached = event.step + isinstance(event, events.Step)

    def _note(self, event):
        if not self.is_fenced:
            self.run.lines[text := b"%d" % len(self.run.lines)] = replace(event, time=now())
            self._pending.append(text)
            self._count(event)
        if self.run.leader is self:
            self.run.note(event)

    def _flush(self):
        if not self.is_fenced:
            self.site.reach_store()
            self.is_fenced = self.run.leader is not self
        if self.is_fenced:
            raise Fenced("the store")
        if self._pending:
            self.run.published += map(self.run.lines.get, self._pending)
            self._durable = self.run.last_line = self._pending[-1]
            self._pending = []

    async def _keep_flushing(self):
        while not self.is_closed and not self.is_fenced:
            await sleep(2)
            with contextlib.suppress(OSError, Fenced):
                self._flush()

    def unsure(self):
        return [self._durable, *self._pending] if self._durable else self._pending

    def restore(self, lines):
        if self._inherited:
            lines = lines[lines.index(self._inherited) + 1 :] if self._inherited in lines else ()
        for text in lines:
            self._inherited, event = text, self.run.lines[text]
            self._pending.append(text)
            self._past += past_of([event])
            self._count(event)
            if self.run.leader is self:
                self.run.judge.restored(event)

    async def confirm(self):
        with contextlib.suppress(OSError, Fenced):
            await VirtualClock().in_thread(self._flush)
        return not self.is_fenced


class LeaderFaults(Faults):
    def _leader(self, machine):
        return self._run.leader.site.machine if self._run.leader else machine

    def death_of_the_leader(self, machine):
        self._leader(machine).die()

    def silent_death_of_the_leader(self, machine):
        self.silent_death(self._leader(machine))

    def partition_of_the_leader(self, machine):
        self.partition(self._leader(machine))

    def leader_apart_from_its_peers(self, machine):
        self.partition_from_peers(self._leader(machine))

    def notice_to_the_leader(self, machine):
        self.notice(self._leader(machine))

    def freeze_of_the_leader(self, machine):
        self.freeze(self._leader(machine))

    def freeze_in_a_commit(self, machine):
        self._run.traps["commit"] = self._chance.uniform(TIMEOUT, 5 * TIMEOUT)

    def freeze_before_the_log_is_open(self, machine):
        """Of the next leader, which has just seen that there is no later term."""
        self._run.traps["open"] = self._chance.uniform(TIMEOUT, 5 * TIMEOUT)
        self.death_of_the_leader(machine)

    def claim_without_an_answer(self, machine):
        self._run.traps["create"] = True

    def silent_death(self, machine):
        machine.cable.down_until = NEVER
        machine.die()


class Rendezvous(Run):
    faults_class, leadership = LeaderFaults, "rendezvous"

    def start(self):
        self._new_cluster(0)
        self.leader, self.is_log_open, self.traps = None, False, {}
        self.files, self.published, self.leaders, self.requests = {}, [], [], 0
        self.lines, self.last_line = {}, b""
        self._top_up()

    def note(self, event):
        self._log(event)
        if isinstance(event, events.End):
            self._judge_end(event.message, self.leader.controller)

    def add_machine(self):
        machine = Machine(self.cluster, 1 + len(self.cluster.machines), JOB)
        member = Candidate(
            machine.keeper,
            Site(self, machine),
            VirtualClock(),
            TIMEOUT,
            "",
            self._tell,
            self.options.vouched_timeout,
        )

        async def command():
            try:
                await member.run()
                self.is_done = True
            except MeshiftError as error:
                self._tell(f"the command at {machine.port} ends: {error}")

        machine.run(command())
        machine.running.add_done_callback(self._check_exit)
        return machine

    def _check_exit(self, running):
        if not running.cancelled() and (error := running.exception()):
            self.judge.check(False, Rule.COMMAND_RAISES_NOTHING, repr(error))

    def _up(self):
        return [machine for machine in self.cluster.machines.values() if not machine.is_dead]

    def _top_up(self):
        for _ in range(self.options.hosts - sum(not one.keeper.hello.notice for one in self._up())):
            self.add_machine()

    def command(self, request):
        if self.leader and self.leader.controller and not self.leader.is_closed:
            super().command(request)

    def _accept(self, link):
        self.leader.admit(link)

    async def go_on(self, seconds):
        await sleep(seconds)
        if not self._up() and not self.is_done:
            self._top_up()

    async def _stop(self):
        """Notice to every machine at once must leave the last step on disk, and a whole log."""
        await self.disk.is_back()
        self.disk.is_full, judge, self.traps = False, self.judge, {}
        calm = all(
            one.is_reachable() and not one.is_full and not one.cable.loses for one in self._up()
        )
        calm = calm and not self.leader.is_closed and self.leader.controller.state.members
        calm = calm and not self.cluster.lurking() and self.cluster.bad_batch is None
        calm = calm and not (self.script and self.script.slip)
        # A message that was lost shows only at its deadline, and may then cost a host.
        calm = calm and all(one.cable.lost_at + DEADLINES.step < now() for one in self._up())
        for machine in self._up():
            machine.give_notice()
        end = now() + RECOVERY_SECONDS
        while self._up() and now() < end:
            await sleep(1)
        judge.check(not self._up(), Rule.JOB_STOPS, "It does not.")
        steps = [event.step + 1 for event in self.published if isinstance(event, events.Step)]
        saved, last = max(self.disk.saved, default=0), [0, *steps][-1]
        calm = calm and not self.is_done  # The end of a script is judged as that.
        judge.check(not calm or saved >= last, Rule.NOTICE_COSTS_NO_STEP, f"{saved} of {last}.")
        lacking = set(range(1, max(steps, default=0))).difference(steps)
        judge.check(not lacking, Rule.LOG_HAS_EVERY_STEP, f"It lacks those before {lacking}.")
