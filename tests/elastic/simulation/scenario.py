"""One seed: a job, the faults that befall it, and its resumption whenever it ends."""

import asyncio
import dataclasses
import gc
import random

from msgspec.structs import replace

from meshift.elastic.controller.controller import Controller
from meshift.elastic.controller.decide import MOST_CRASHES
from meshift.elastic.controller.roster import HostPhase
from meshift.elastic.controller.state import Context
from meshift.elastic.controller.timer import Deadlines
from meshift.elastic.election.fixed_term import FixedTerm
from meshift.elastic.job import UNBOUNDED, Options
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.failure import Cause, Failure
from meshift.elastic.protocol.futures import ignore_errors
from meshift.elastic.protocol.link import Peer
from meshift.errors import MeshiftError
from meshift.runs import events
from tests.elastic.simulation.attached import SLIPPED, ScriptWorker
from tests.elastic.simulation.clock import NEVER, VirtualClock, VirtualLoop, now
from tests.elastic.simulation.disk import Disk
from tests.elastic.simulation.judge import Judge, Rule
from tests.elastic.simulation.machines import TIMEOUT, Cluster
from tests.elastic.simulation.network import Cable, End, line
from tests.elastic.simulation.scripts import Script, Slip

DEADLINES = Deadlines(tick=2, start=40, connect=40, compile=40, move=40, step=40, after_stop=20)
RECOVERY_SECONDS = 1000
JOB = messages.Prepare("", 0)


class Faults:
    """Each public method is a fault, and gets a machine that is up."""

    def __init__(self, run):
        self._run, self._chance, self._loop = run, run.chance, asyncio.get_running_loop()

    def _for_a_while(self, thing, name):
        setattr(thing, name, True)
        self._loop.call_later(self._chance.uniform(1, 30), setattr, thing, name, False)

    def _worker(self, machine):
        self._run.judge.trouble += 1
        return next((worker for worker in machine.workers if not worker.ended), machine)

    def death(self, machine):
        machine.die()

    def death_of_a_rack(self, machine):
        for port in range(machine.port, machine.port + self._chance.randint(2, 3)):
            self._run.cluster.machines.get(port, machine).die()

    def burst(self, machine):
        """A third of the hosts, at once or within a second, with or without a word."""
        up = [one for one in self._run.cluster.machines.values() if not one.is_dead]
        within, end = (
            self._chance.choice([0, 1]),
            self._chance.choice([self.death, self.silent_death]),
        )
        for one in self._chance.sample(up, max(1, len(up) // 3)):
            self._loop.call_later(self._chance.uniform(0, within), end, one)

    def death_of_a_domain(self, machine):
        for one in list(self._run.cluster.machines.values()):
            if one is machine or (one.domain == machine.domain and self._run.racks > 1):
                one.die()

    def damaged_pieces(self, machine):
        self._run.judge.trouble += 2
        for snapshot, _ in machine.slots.values():
            machine.rotten |= {(snapshot.serial, owner) for owner in machine.pieces(snapshot)}

    def silent_death(self, machine):
        machine.cable.down_until = NEVER

    def partition(self, machine):
        self._cut(machine, self._chance.uniform(TIMEOUT, 4 * TIMEOUT))

    def late_messages(self, machine):
        self._cut(machine, self._chance.uniform(0, TIMEOUT))

    def _cut(self, machine, seconds):
        self._run.judge.trouble += 1
        machine.cable.down_until = max(machine.cable.down_until, self._loop.time() + seconds)

    def partition_from_peers(self, machine):
        self._run.judge.trouble += 1
        machine.apart_until = self._loop.time() + self._chance.uniform(1, 3 * TIMEOUT)

    def lost_message(self, machine):
        self._run.judge.trouble += 1
        machine.cable.loses += 1

    def last_words_lost(self, machine):
        machine.cable.resets = True

    def freeze(self, machine):
        self._run.judge.trouble += 1
        machine.freeze(self._chance.uniform(0, 4 * TIMEOUT))

    def worker_freeze(self, machine):
        if (worker := self._worker(machine)) is not machine:
            worker.process.freeze(self._chance.uniform(0, 2 * TIMEOUT))

    def worker_crash(self, machine):
        if (worker := self._worker(machine)) is not machine:
            worker.crash()

    def worker_hang(self, machine):
        self._worker(machine).fate_in_step = "hang"

    def device_fault(self, machine):
        worker = self._worker(machine)
        worker.fate_in_step, worker.immortal = "device", self._chance.random() < 0.5

    def notice(self, machine):
        machine.give_notice()
        self._loop.call_later(self._chance.uniform(0, 30), machine.die)

    def notice_with_time_left(self, machine):
        """The cloud does not always keep its word."""
        machine.give_notice(seconds := self._chance.uniform(0, 120))
        self._loop.call_later(seconds * self._chance.choice([0.3, 1, 1]), machine.die)

    def wave_of_notices(self, machine):
        up = [one for one in self._run.cluster.machines.values() if not one.is_dead]
        apart = self._chance.uniform(0, 4)
        notice = self._chance.choice([self.notice, self.notice_with_time_left])
        for turn, one in enumerate(self._chance.sample(up, self._chance.randint(1, len(up)))):
            self._loop.call_later(turn % 8 * apart, notice, one)

    def death_of_the_fleet(self, machine):
        for one in list(self._run.cluster.machines.values()):
            one.die()

    def leave(self, machine):
        self._run.command(messages.RemoveHost(machine.number or 0))

    def unfit_newcomer(self, machine):
        self._run.add_machine().is_unfit = True

    def full_memory(self, machine):
        self._for_a_while(machine, "is_full")

    def full_disk(self, machine):
        self._for_a_while(self._run.disk, "is_full")

    def store_away(self, machine):
        self._run.judge.trouble += 1
        self._run.disk.away_until = now() + self._chance.uniform(1, 30)

    def damaged_checkpoint(self, machine):
        if len(sound := sorted({*self._run.disk.steps()} - self._run.disk.rotten)) > 1:
            self._run.disk.rotten.add(sound[-1])

    def failing_batch(self, machine):
        self._run.cluster.bad_batch = self._run.judge.furthest + 4


def names_of(faults):
    return [name for name in dir(faults) if not name.startswith("_")]


def past_of(log):
    return [event for event in log if not isinstance(event, events.Step | events.SnapshotTaken)]


class Run:
    """A job with one controller, which never dies."""

    faults_class, leadership = Faults, "one leader"

    def __init__(self, seed, program=None, **options):
        self.chance = chance = random.Random(seed)
        # Most runs are small, where faults meet each other more often. Each 500th is the largest.
        most = 9 if chance.random() < 0.01 else 4 if chance.random() < 0.2 else 2.6
        hosts = 512 if seed % 500 == 499 else round(2 ** chance.uniform(1, most))
        self.options = Options(
            steps=10**9,
            hosts=hosts,
            devices_per_host=chance.choice([1, 1, 2]),
            min_hosts=chance.choice([1, 1, 2]),
            host_timeout=TIMEOUT,
            vouched_timeout=5 if seed % 5 in (1, 3, 4) else None,
            snapshot_every=chance.choice([None, 0, 1, 3, 3, 7]),
            snapshot_copies=chance.choice([1, None, None, None, 3]),
            checkpoint_every=chance.choice([None, 0, 5, 20]),
            keep_checkpoints=3,
        )
        self.racks = options.pop("racks", random.Random(f"racks {seed}").choice([1, 1, 2, 3, 999]))
        self.judge, self.faults, self._told = Judge(), [], []
        self.script, self.is_done, self.refusals = None, False, 0
        if options.get("scripted", bool(program) or seed % 7 % 2 == 1):
            self._take_script(random.Random(f"script {seed}"), program, options)
        self.options = dataclasses.replace(self.options, **options)
        # Some jobs need over half of their devices, and must wait when fewer are left.
        is_large, given = seed % 11 == 10 and not self.script, self.options
        self.least_devices = 1 + (is_large and given.hosts * given.devices_per_host // 2)
        self.judge.checkpoints = self.options.checkpoint_every != 0
        self.disk, self.fault_count = (
            Disk(self.judge, freezes=seed % 3 == 2),
            40 if hosts < 64 else 8,
        )
        self.kinds_of_fault, self.collectives_hang = names_of(self.faults_class), seed % 4 == 3

    def _take_script(self, chance, script, options):
        self.script = self.judge.truth = script or Script.drawn(chance)
        hosts, planned = options.get("hosts", self.options.hosts), 0 if script else 3
        steps = {chance.randint(1, self.script.steps) for _ in range(chance.randint(0, planned))}
        remesh = tuple((step, f"fsdp={chance.randint(1, hosts)}") for step in sorted(steps))
        self.options = dataclasses.replace(
            self.options, steps=UNBOUNDED, scripted=True, function_timeout=60, remesh=remesh
        )

    def _tell(self, what):
        if not self.judge.is_over:
            self._told.append((now(), what))

    @property
    def story(self):
        return [f"{time:9.3f} {what}" for time, what in self._told]

    def _log(self, event):
        self._tell(event)
        self.judge.log(replace(event, time=now()))

    def _new_cluster(self, hosts):
        devices = self.options.devices_per_host
        self.cluster = Cluster(self.chance, self.judge, self.disk, hosts, devices)
        self.cluster.collectives_hang, self.cluster.racks = self.collectives_hang, self.racks
        self.cluster.least_devices = self.least_devices
        if self.script:
            self.cluster.worker_class, self.cluster.script = ScriptWorker, self.script
        self.judge.cluster, self.judge.trouble = self.cluster, 0

    def start(self):
        self._new_cluster(self.options.hosts)
        context = Context(self.options, VirtualClock(), self._log, DEADLINES)
        past = past_of(self.judge.events) or None
        self.controller = Controller(
            context, self.cluster, JOB, self.disk, past, lambda job: FixedTerm(job.roster)
        )
        self.cluster.controller = self.controller
        self.job = asyncio.create_task(self.controller.run())

    def command(self, request):
        ours, theirs = line(Cable(self.chance))
        self._accept(theirs)
        ignore_errors(Peer(ours, id, lambda: None, Failure(Cause.PEER, "")).call(request))

    def _accept(self, link):
        self.controller.accept(link)

    def add_machine(self):
        return self.cluster.machines[self.controller.roster.launch().number]

    def _top_up(self):
        coming = self.controller.roster.having(HostPhase.STARTING, HostPhase.PRESENT)
        for _ in range(self.options.hosts - len(coming)):
            self.command(messages.AddHost(wait=False))

    def _ended(self):
        if not isinstance(error := self.job.exception(), MeshiftError | None):
            raise error
        self.is_done = error is None
        self._judge_end(str(error or ""), self.controller)
        for machine in self.cluster.machines.values():
            machine.die()

    def _judge_end(self, said, controller):
        """A job may end only for what new workers cannot mend, and with its best state saved."""
        judge, cluster, world = self.judge, self.cluster, controller.world
        if not said:
            return self._judge_finish()
        at_work = world.numbers[: len(world.used(world.mesh))] if world.mesh else ()
        excuses = [
            said.startswith("Stopped by"),
            "no such shard" in said and cluster.bad_batch is not None,
            # Newcomers may have come while it was ending.
            "Every host is gone" in said
            and not any(host.devices for host in controller.roster.hosts.values()),
            "times in a row" in said and judge.trouble >= MOST_CRASHES,
            "could not start" in said and judge.trouble >= 2,
            "CUDA_ERROR" in said
            and set(world.faults) >= set((at_work[1:] and at_work) or world.numbers),
            "initialize backend" in said
            and all(cluster.machines[h.address[1]].is_unfit for h in world.hosts),
            "no checkpoint is sound" in said and not self.disk.saved - self.disk.rotten,
            "its state is not saved" in said and "could not be written" in said,
            "disk did not answer" in said and (judge.trouble or now() < self.disk.away_until),
            "function_timeout" in said and judge.trouble,
            self._judge_slip(said, controller),
        ]
        judge.check(any(excuses), Rule.JOB_ENDS_FOR_A_REASON, said)
        if "could not be written" not in said and "no checkpoint is sound" not in said:
            saved = max(self.disk.saved, default=0)
            complaint = f"Only step {saved} is saved: {said}"
            judge.check(saved >= judge.best_step(), Rule.END_SAVES_THE_NEWEST_STATE, complaint)
        if "no checkpoint is sound" in said:
            self.disk.saved.clear()
        cluster.bad_batch = None

    def _judge_finish(self):
        steps, saved = self.script.steps, max(self.disk.saved, default=0)
        is_whole = self.judge.furthest == steps and (saved == steps or not self.judge.checkpoints)
        complaint = f"Of {steps} steps, {self.judge.furthest} ran and {saved} are saved."
        self.judge.check(is_whole, Rule.FINISHED_JOB_IS_WHOLE, complaint)

    def _judge_slip(self, said, controller):
        """Whether the script's slip explains the end. Its user mends it after the second."""
        script, judge = self.script, self.judge
        if script is None or script.slip is None:
            return False
        if ("got other input" if script.slip is Slip.UNTRACKED else "same calls") not in said:
            return False
        if script.slip is not Slip.UNTRACKED:
            world, step = controller.world, script.slips_at
            firsts = {e.hosts[0] for e in judge.events if isinstance(e, events.WorldFormed)}
            hosts = firsts | {*world.numbers[:1]}
            is_named = any(f"{SLIPPED} called sample on host {host}, and" in said for host in hosts)
            judge.check(is_named, Rule.PARTING_IS_NAMED, said)
            is_saved = max(self.disk.saved, default=0) >= step or "could not be written" in said
            judge.check(is_saved or self.faults, Rule.PARTING_COSTS_NO_STEP, said)
        self.refusals += 1
        if self.refusals == 2:
            script.slip = None
        return True

    async def go_on(self, seconds):
        """Lets time pass, and resumes the job if it ends."""
        await asyncio.wait([self.job], timeout=seconds)
        if self.job.done() and not self.is_done:
            self._ended()
            if not self.is_done:
                self.start()
                await asyncio.sleep(0.001)

    @property
    def _is_over(self):
        return self.is_done or bool(self.judge.violations)

    async def trains_on(self):
        """With no further fault, the job must get further than ever, or finish."""
        goal, loop = self.judge.furthest + 2, asyncio.get_running_loop()
        end = loop.time() + RECOVERY_SECONDS + 4 * goal
        while self.judge.furthest < goal and loop.time() < end and not self._is_over:
            self._top_up()
            await self.go_on(4)
        self.judge.check(
            self.judge.furthest >= goal or self._is_over, Rule.JOB_GOES_ON, "It does not."
        )

    async def play(self):
        chance, faults = self.chance, self.faults_class(self)
        self.start()
        await self.go_on(chance.uniform(0, 15))
        while len(self.faults) < self.fault_count and not self._is_over:
            if up := [one for one in self.cluster.machines.values() if not one.is_dead]:
                name, machine = chance.choice(self.kinds_of_fault), chance.choice(up)
                self._tell(f"FAULT {name}, host {machine.number} at {machine.port}")
                self.faults.append(name)
                getattr(faults, name)(machine)
            if chance.random() < 0.1:
                self.command(messages.ChangeMesh(f"fsdp={chance.randint(1, self.options.hosts)}"))
            await self.go_on(chance.expovariate(1 / chance.choice([0.2, 2, 9])))
            if chance.random() < 0.6 and not self.is_done:
                self._top_up()
            if chance.random() < 0.04:
                await self.trains_on()
        await self.trains_on()
        if not self.judge.violations:
            await self._stop()

    async def _stop(self):
        if self.is_done:
            return
        self.controller.stop("SIGTERM")
        await asyncio.wait([self.job], timeout=RECOVERY_SECONDS)
        self.judge.check(self.job.done(), Rule.JOB_STOPS, "It does not.")
        if self.job.done():
            self._ended()


def play(seed, script=Run.play, kind=Run, faults=(), count=None, **options):
    """Runs `script(run)`. The kinds and count of faults, and options, replace the seed's."""
    run = kind(seed, **options)
    run.kinds_of_fault = faults or run.kinds_of_fault
    run.fault_count = run.fault_count if count is None else count
    loop = VirtualLoop()
    loop.set_exception_handler(
        lambda _, about: run.judge.check(False, Rule.EVERY_ERROR_IS_HANDLED, about)
    )
    End.encoded.clear()

    async def whole():
        await script(run)
        gc.collect(0)  # An error that nobody asked for shows when its future is freed.

    # Looking for cycles during a run is slow, and would make it differ from its replay.
    gc.disable()
    try:
        loop.run_until_complete(whole())
    finally:
        run.judge.is_over = True
        loop.clear()
        loop.close()
        gc.enable()
    return run
