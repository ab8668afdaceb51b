"""The simulator's hosts, with the times that a large job on GPUs is assumed to take."""

import contextlib
from unittest import mock

from meshift.elastic.controller.forming import Forming
from meshift.elastic.protocol import messages
from tests.elastic.simulation import machines
from tests.elastic.simulation.clock import sleep

PARAMETERS, BYTES_A_PARAMETER, TOKENS_A_STEP, GPUS_A_HOST, FLOPS_A_GPU = 8e9, 12, 2**22, 8, 400e12
MEMORY, NETWORK, STORAGE, CODING = 50e9, 12.5e9, 2e9, 3e9
IMPORTS_S, FORK_S, WORLD_S, COMPILE_S, TIMEOUT_S, NOTICE_S = 30, 1, 10, 120, 20, 120
# Real keepers and controllers look more often, which would only make the replay slower.
VOUCHED_TIMEOUT_S, BEAT_S, TICK_S = 5, 1.25, 0.5
COSTS = {"imports": "IMPORTS_S", "world": "WORLD_S", "compiling": "COMPILE_S"}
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
    """What may go on beside training waits by the cluster's `trace_clock`."""

    is_tuned = False

    async def _Describe(self, request):
        return messages.Devices(1, "gpu", self.rank, None)

    async def _Prepare(self, request):
        await self.cluster.trace_clock.sleep(FORK_S if self.machine.has_imported else IMPORTS_S)
        self.machine.has_imported = True
        return messages.Done()

    async def _Connect(self, request):
        await self.cluster.trace_clock.sleep(WORLD_S)
        return await super()._Connect(request)

    async def _Compile(self, request):
        """Only a step that is compiled while nothing trains is tuned, and that only once."""
        if not (self.is_tuned and request.mesh == self.mesh):
            await self.cluster.trace_clock.sleep(COMPILE_S)
        return messages.CompiledStep({"step": b"tuned" if request.idle else b"untuned"})

    async def _Adopt(self, request):
        self.is_tuned = request.compiled.code["step"] == b"tuned"
        return await super()._Adopt(request)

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
