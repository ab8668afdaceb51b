"""The simulator's hosts, with the times that a large job on GPUs is assumed to take."""

import contextlib
import math
import random
from typing import NamedTuple
from unittest import mock

from benchmarks.elastic.spot_trace import Change
from meshift.elastic.controller import snapshot_interval
from meshift.elastic.controller.forming import Forming
from meshift.elastic.controller.state import JobPhase
from meshift.elastic.controller.timer import Deadlines
from meshift.elastic.protocol import messages
from meshift.runs import events
from tests.elastic.simulation import machines, network, rendezvous
from tests.elastic.simulation.clock import NEVER, now, sleep
from tests.elastic.simulation.scenario import play

PARAMETERS, BYTES_A_PARAMETER, TOKENS_A_STEP, GPUS_A_HOST, FLOPS_A_GPU = 8e9, 12, 2**22, 8, 400e12
MEMORY, NETWORK, STORAGE, CODING = 50e9, 12.5e9, 2e9, 3e9
IMPORTS_S, FORK_S, WORLD_S, COMPILE_S, TIMEOUT_S, NOTICE_S = 30, 1, 10, 120, 20, 120
# Real keepers and controllers look more often, which would only make the replay slower.
VOUCHED_TIMEOUT_S, BEAT_S, TICK_S = 5, 1.25, 0.5
COSTS = {"imports": "IMPORTS_S", "world": "WORLD_S", "compiling": "COMPILE_S"}
_CALM_S, _QUIET_S = (5, 20), 350
# A large fleet skips on while it still compiles ahead, and pays for that at a later loss.
_COMPILING_HOST_SECONDS = 5000
STATE_BYTES = PARAMETERS * BYTES_A_PARAMETER
HOST_SECONDS_A_STEP = 6 * PARAMETERS * TOKENS_A_STEP / (GPUS_A_HOST * FLOPS_A_GPU)
ASSUMED = f"""\
job: {PARAMETERS / 1e9:g} billion parameters, {BYTES_A_PARAMETER} bytes each; \
{TOKENS_A_STEP:,} tokens a step; {GPUS_A_HOST} GPUs a host at {FLOPS_A_GPU / 1e12:g} TFLOP/s
a host's GB/s: {MEMORY / 1e9:g} to its memory, {NETWORK / 1e9:g} to the network, \
{STORAGE / 1e9:g} to storage, {CODING / 1e9:g} through the coder
seconds: {IMPORTS_S} for a new host's imports, {FORK_S} for a further worker, {WORLD_S} for a new \
world, {COMPILE_S} to compile for a new size, {NOTICE_S} of notice
a message between two processes takes 1 ms
a lost machine falls silent, and closes no connection"""


def _share(snapshot):
    return STATE_BYTES / len(snapshot.hosts)


class Machine(machines.Machine):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.has_imported, self.keeper._beat = False, BEAT_S

    async def respread(self, asked):
        await sleep(_share(asked.snapshot) / min(NETWORK, CODING))
        return await super().respread(asked)

    async def disperse(self, asked):
        # The coder and the network take turns.
        snapshot, share = asked.snapshot, asked.snapshot.shares.get(self.number)
        sent = _share(snapshot) * len(share.holders) / share.needed if share and share.size else 0
        coding_s = _share(snapshot) / CODING if share and share.is_coded else 0
        await sleep(seconds := coding_s + sent / NETWORK)
        await super().disperse(asked)
        return messages.Copied(seconds, 1, 0)

    async def write(self, asked, shards):
        await sleep(STATE_BYTES / len(asked.holding.hosts) / STORAGE)
        return await super().write(asked, shards)


class Worker(machines.Worker):
    async def _Describe(self, request):
        return messages.Devices(1, "gpu", self.rank, None)

    async def _Prepare(self, request):
        await sleep(FORK_S if self.machine.has_imported else IMPORTS_S)
        self.machine.has_imported = True
        return messages.Done()

    async def _Connect(self, request):
        await sleep(WORLD_S)
        return await super()._Connect(request)

    async def _Compile(self, request):
        """Only a step that is compiled while nothing trains is tuned."""
        if "tuned" not in request.known:
            await sleep(COMPILE_S)
        return messages.CompiledStep({"tuned" if request.idle else "step": b"code"})

    async def _FromCheckpoint(self, request):
        await sleep(STATE_BYTES / self.count * (1 / STORAGE + 1 / MEMORY))
        return await super()._FromCheckpoint(request)

    async def _FromSnapshot(self, request):
        has_lost = len(request.holdings[-1].hosts) < len(request.holdings[-1].snapshot.hosts)
        speed = min(NETWORK, CODING) if has_lost else NETWORK
        await sleep(STATE_BYTES / self.count * (1 / speed + 1 / MEMORY))
        return await super()._FromSnapshot(request)

    def has_room_to_stage(self):
        """A GPU holds 12 GB of the state at most."""
        return True

    async def _store(self, snapshot, values, seconds):
        await sleep(_share(snapshot) / MEMORY)
        return await super()._store(snapshot, values, seconds)

    async def _collective(self, name, vote=0):
        if self.rank == 0:  # The others wait for it.
            await sleep(HOST_SECONDS_A_STEP / self._active())
        return await self.world.meet(name, self._active(), vote)

    def _report(self, step, loss):
        if self.rank == 0:
            seconds, world = HOST_SECONDS_A_STEP / self._active(), {"world": self.world.number}
            self._peer.send(messages.Progress((messages.StepDone(step, loss, seconds, world),)))


async def _no_pause(*_):
    pass


@contextlib.contextmanager
def assuming(free=None, *, in_pause=False):
    """With one of the `COSTS` at zero, or for hosts that hold only one world at a time."""

    async def refuse(*_):
        return None

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(globals(), {COSTS[free]: 0} if free else {}))
        if in_pause:
            stack.enter_context(mock.patch.object(Forming, "connect_beside", refuse))
        yield


class Replayed(NamedTuple):
    """A trace up to its second `end`, of which so many host-seconds were `skipped`."""

    log: list
    violations: list
    end: float
    skipped: float

    @property
    def kept(self):
        """In host-seconds."""
        steps = (one.step + 1 for one in reversed(self.log) if isinstance(one, events.Step))
        return next(steps, 0) * HOST_SECONDS_A_STEP

    @property
    def fall_backs(self):
        worlds = [one for one in self.log if isinstance(one, events.WorldFormed)][1:]
        return sum(world.source is not events.Source.SNAPSHOT for world in worlds)


def _timeline(changes, notices):
    came = {}
    for seconds, arrives, machine in changes:
        if arrives:
            came[machine] = seconds
        elif notices:
            yield max(came[machine], seconds - NOTICE_S), "notice", machine, seconds
        yield seconds, "arrives" if arrives else "dies", machine, seconds


def _is_settled(run, up, waited):
    """Whether the job trains on all the machines, is safe, and has nothing left to compile."""
    job = run.leader.controller if run.leader else None
    if not up or not job or job.state.phase is not JobPhase.TRAINING:
        return not up
    world, at_work = job.world, {machine.number for machine in up.values()}
    is_safe = len(up) == 1 or job.snapshots.catalog.protected_at(world) is not None
    is_busy = job.schedule.catalog.is_compiling and waited * len(up) < _COMPILING_HOST_SECONDS
    return is_safe and world.has_stepped and not is_busy and at_work == set(world.numbers)


def replay(changes, end, *, notices, skips=False, most=math.inf):
    """A job under rendezvous, at its default settings.

    If it `skips`, the next change comes soon after the job has settled. It ends early, once the
    `most` host-seconds have been simulated.
    """
    timeline = sorted(_timeline(changes, notices), key=lambda one: one[0])
    timeline = [*(one for one in timeline if one[0] < end), (end, "ends", "", end)]
    first = sum(change.arrives and not change.seconds for change in changes)
    chance, skipped = random.Random(0), 0.0

    async def script(run):
        nonlocal end, skipped
        with mock.patch.object(run, "_top_up"):
            run.start()
        run.cluster.worker_class, run.cluster.collectives_hang = Worker, True
        up, ahead, spent = {}, 0.0, 0.0
        for seconds, what, name, dies_at in timeline:
            began, calm = now(), 0.0
            # By chance, or each loss would find a snapshot of the same age.
            enough = chance.uniform(*_CALM_S)
            while skips and calm < enough and now() + 1 < seconds - ahead:
                await sleep(1)
                calm = calm + 1 if _is_settled(run, up, now() - began) else 0.0
            if calm >= enough:
                skipped, ahead = skipped + (seconds - ahead - now()) * len(up), seconds - now()
            await sleep(seconds - ahead - now())
            if (spent := spent + (now() - began) * len(up)) > most:
                end = seconds
                break
            if what == "arrives":
                up[name] = run.add_machine()
            elif what == "dies":
                up[name].cable.down_until = NEVER
                up.pop(name).die()
            elif what == "notice":
                up[name].give_notice(dies_at - seconds)

    options = dict.fromkeys(["snapshot_every", "snapshot_copies", "checkpoint_every"])
    options |= {"hosts": first, "min_hosts": 1, "devices_per_host": 1, "racks": 1}
    options["vouched_timeout"] = VOUCHED_TIMEOUT_S
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(machines, "TIMEOUT", TIMEOUT_S))
        stack.enter_context(mock.patch.object(network, "JITTER_S", 0))
        stack.enter_context(mock.patch.object(machines.Cluster, "pause", _no_pause))
        real = {"TIMEOUT": TIMEOUT_S, "DEADLINES": Deadlines(tick=TICK_S), "Machine": Machine}
        stack.enter_context(mock.patch.multiple(rendezvous, **real))
        kind = rendezvous.Rendezvous
        judge = play(0, script, kind, scripted=False, host_timeout=TIMEOUT_S, **options).judge
    return Replayed(judge.events, judge.violations, end, skipped)


def quiet_goodput(hosts, between_losses_s):
    """Of an undisturbed job that has come to expect a loss every so many seconds.

    It takes fewer snapshots than one whose quiet time is skipped. So the steps that each loss would
    undo are taken off.
    """
    changes = [Change(0.0, True, number) for number in range(hosts)]
    with mock.patch.object(snapshot_interval, "_FIRST_GUESS_SECONDS", between_losses_s):
        log = replay(changes, _QUIET_S + 50 * HOST_SECONDS_A_STEP / hosts, notices=False).log
    ends = {one.step + 1: one.time for one in log if isinstance(one, events.Step)}
    first, *_, last = (one.step for one in log if isinstance(one, events.CheckpointSaved))
    snapshots = sum(first < e.step <= last for e in log if isinstance(e, events.SnapshotTaken))
    seconds = ends[last] - ends[first]
    undone = seconds / max(1, snapshots) / 2 / between_losses_s
    return (last - first) * HOST_SECONDS_A_STEP / (hosts * seconds) - undone
