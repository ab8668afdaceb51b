"""Hosts and workers that exist in name alone. None may be safer than what it stands for."""

import asyncio
import errno
import functools

from meshift.checkpoint.arrays import Written
from meshift.elastic.controller.decide import devices_of
from meshift.elastic.keeper.keeper import Keeper
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.failure import Cause, Failed, Failure
from meshift.elastic.protocol.futures import ignore_errors
from meshift.elastic.protocol.link import Peer
from meshift.elastic.protocol.snapshot import Part, ShardedState
from meshift.errors import LayoutError, PeerError
from meshift.transfer.layout import Layout
from meshift.transfer.scheduler import moves
from tests.elastic.simulation.clock import NEVER, Process, VirtualClock, now, sleep
from tests.elastic.simulation.judge import Rule
from tests.elastic.simulation.network import Cable, line
from tests.elastic.simulation.state import BASE, EMPTY, LEAVES, sharded

TIMEOUT = 8
IN_BACKGROUND = (
    messages.Survey,
    messages.Compile,
    messages.Adopt,
    messages.Pack,
    messages.TakeSnapshot,
    messages.AwaitStaged,
)


class Machine:
    """A host. `slots` has each slot's snapshot, and the values of the shards in it.

    Under an owner's number, a slot also has its piece of that share: the values that it codes.
    """

    def __init__(self, cluster, port, own_job=None):
        self.cluster, self.judge, self.port = cluster, cluster.judge, port
        self.cable, self.slots, self.workers, self.links = Cable(cluster.chance), {}, [], []
        self.is_dead = self.is_full = self.is_unfit = False
        self.rotten = set()
        self.process, self.slowness, self.forgotten = Process(self), 1.0, set()
        self.number, self.apart_until = None if own_job else port, 0.0
        self.domain, times = f"rack {port % cluster.racks}", (TIMEOUT, TIMEOUT / 4)
        hello = messages.Hello(self.number, port, ("", port), domain=self.domain)
        self.keeper = Keeper(
            hello, self, VirtualClock(), timeout=times[0], beat=times[1], own_job=own_job
        )
        cluster.machines[port] = self

    def run(self, work):
        self.running = ignore_errors(self.process.run(asyncio.create_task, work))
        self.running.add_done_callback(lambda _: self.die())

    def become(self, host):
        self.number = host
        self.forgotten = {snapshot.serial for snapshot, _ in self.slots.values()}

    def holds(self, snapshot):
        """The shards and pieces that its keeper knows of. With a new number, it forgets all."""
        there, shards = self.slots.get(snapshot.slot, (None, {}))
        return shards.keys() if there is snapshot and there.serial not in self.forgotten else set()

    def die(self):
        if self.is_dead:
            return
        self.is_dead = True
        self.process.kill()
        for link in self.links:
            link.close()
        for worker in self.workers:
            worker.crash()

    def freeze(self, seconds):
        for one in (self, *self.workers):
            one.process.freeze(seconds)

    def give_notice(self, seconds=0.0):
        self.process.soon(self.keeper.give_notice, "SIGTERM", seconds)

    def is_connected(self):
        return self.cable.down_until <= now() >= self.apart_until

    def is_reachable(self):
        return self.is_connected() and (self.is_dead or not self.process.is_still)

    async def reaches(self, keeper, seconds):
        other = self._at(keeper)
        await sleep(0.01)
        return self.is_connected() and other.is_reachable() and not other.is_dead

    def start_worker(self, job):
        alive = (worker for worker in self.workers if not worker.ended)
        self.workers = [*alive, self.cluster.worker_class(self)]
        return self.workers[-1]

    async def claim(self, snapshot):
        await self.free(snapshot.slot)
        self.slots[snapshot.slot] = snapshot, {}

    async def free(self, slot):
        if slot in self.slots:
            self.judge.erasing(self, self.slots[slot][0])
            del self.slots[slot]

    def shards(self, snapshot):
        held, shards = self.slots.get(snapshot.slot, (None, {}))
        if held is None or held.serial != snapshot.serial:
            raise PeerError("That snapshot is not held any more.")
        return shards

    def memory(self, slot):
        """As a worker and a write see it: nothing tells them that the slot has been reused."""
        return self.slots.get(slot, (None, {}))[1]

    async def _reach(self, host, keepers):
        peer = self if host == self.number else self._at(keepers[host])
        if peer is not self and peer.process.still_until < now() + TIMEOUT:
            while peer.process.is_still and not peer.is_dead:
                await sleep(max(0.001, min(TIMEOUT, peer.process.still_until - now())))
        if peer is not self and not (peer.is_reachable() and self.is_reachable()):
            await sleep(3 * TIMEOUT)
            raise PeerError(f"Host {host} is silent.")
        if peer.is_dead:
            raise PeerError(f"Host {host} is gone.")
        return peer

    async def _rebuild(self, holding, owner, keepers):
        """The values of a lost share, from as many sound pieces as it takes."""
        snapshot, sound = holding.snapshot, []
        for host in holding.holders(owner):
            peer = await self._reach(host, keepers)
            piece = peer.shards(snapshot).get(owner)
            self.judge.check(piece is not None, Rule.SHARD_IS_RIGHT, "A host lacks its piece.")
            sound += [piece or {}] * ((snapshot.serial, owner) not in peer.rotten)
            if len(sound) == snapshot.shares[owner].needed:
                return sound[0]
        self.judge.found_damaged.add(snapshot.serial)
        raise Failed(Failure(Cause.PEER, "A snapshot is damaged.", damaged=snapshot.serial))

    async def pull(self, holding, targets, wanted, keepers, *, by_worker=False):
        """The values of the `wanted` shards of `targets`."""
        snapshot, got, rebuilt, truth = holding.snapshot, {}, {}, self.judge.truth
        await self.cluster.pause(0.5)
        for at in sorted({at for at, _ in wanted}):
            leaf, source, target = snapshot.sharded.leaves[at], holding.layouts[at], targets[at]
            for move in moves(leaf.shape, leaf.itemsize, source, target, self.number, relay=False):
                if move.receiver != self.number or (at, move.target) not in wanted:
                    continue
                if move.sender not in holding.hosts:
                    if move.sender not in rebuilt:
                        rebuilt[move.sender] = await self._rebuild(holding, move.sender, keepers)
                    held = rebuilt[move.sender]
                elif by_worker and move.sender == self.number:
                    if snapshot.slot not in self.slots:
                        raise OSError(errno.ENODATA, f"Host {self.number} does not hold that")
                    held = self.memory(snapshot.slot)
                else:
                    held = (await self._reach(move.sender, keepers)).shards(snapshot)
                got[at, move.target] = found = held.get((at, move.source))
                is_right = truth.is_right(leaf, snapshot.step, found)
                self.judge.check(is_right, Rule.SHARD_IS_RIGHT, "A host gave a wrong shard.")
        return got

    async def _pull_whole(self, holding, snapshot, targets, keys, keepers):
        got = await self.pull(holding, targets, keys, keepers)
        leaves = snapshot.sharded.leaves
        return got | {(at, n): EMPTY for at, n in keys if not leaves[at].bytes_in(targets[at], n)}

    def _at(self, address):
        return self.cluster.machines[address[1]]

    def pieces(self, snapshot):
        return frozenset(key for key in self.shards(snapshot) if isinstance(key, int))

    async def respread(self, asked):
        new, source = asked.snapshot, asked.source
        is_same = source.snapshot.step == new.step
        self.judge.check(is_same, Rule.COPY_KEEPS_ITS_STEP, "Another step is copied.")
        wanted = new.segment(self.number).offsets
        if wanted and self.is_full:
            raise OSError(errno.ENOMEM, "No room")
        got = await self._pull_whole(source, new, new.own, wanted, asked.keepers)
        self.shards(new).update(got)
        return messages.Copied(0.05, 1, 0)

    async def disperse(self, asked):
        snapshot, owner = asked.snapshot, self.number
        holders = snapshot.shares[owner].holders if owner in snapshot.shares else ()
        keys = snapshot.segment(owner).offsets
        keys = [(at, n) for at, n in keys if snapshot.owners[snapshot.own[at]].get(n) == owner]
        # In two goes, so that an owner can die with only some of its pieces out.
        for some in (holders[::2], holders[1::2]):
            await self.cluster.pause(0.25)
            values = {key: self.shards(snapshot).get(key) for key in keys}
            sent = ((snapshot.sharded.leaves[at], x) for (at, _), x in values.items())
            truth, step = self.judge.truth, snapshot.step
            is_right = all(x is EMPTY or truth.is_right(leaf, step, x) for leaf, x in sent)
            self.judge.check(is_right, Rule.SHARD_IS_RIGHT, "A host disperses a wrong shard.")
            for host in some:
                if (peer := await self._reach(host, asked.keepers)).is_full:
                    raise PeerError(f"There is no room for a piece on host {host}.")
                peer.shards(snapshot)[owner] = values
        if snapshot.part is Part.FROZEN:
            self.judge.bases[snapshot.serial] = snapshot
        else:
            self.judge.copied[snapshot.serial >> 32] = snapshot
        return messages.Copied(0.1, 1, 0)

    async def reach_disk(self):
        disk = self.cluster.disk
        while now() < (until := max(disk.away_until, self.cable.down_until)):
            await sleep(until - now())
        return disk

    async def write(self, asked, shards):
        snapshot, got = asked.holding.snapshot, {}
        own = snapshot.segment(self.number).offsets
        for at, shard in (key for key in shards if key not in own):
            targets = [Layout(x.grid, (shard,), (self.number,)) for x in snapshot.own]
            lost = {(at, shard)}
            got |= await self._pull_whole(asked.holding, snapshot, targets, lost, asked.keepers)
        await self.cluster.pause(3)
        (disk := await self.reach_disk()).check_room()
        if asked.location in disk.partial:
            got |= {key: self.memory(snapshot.slot).get(key) for key in shards if key in own}
            disk.partial[asked.location] |= got
        return (Written("", {}, (), True),)


class JaxWorld:
    """Collectives, which pair up by their order alone. Each ends once all have come to it.

    When a member dies they fail, as Gloo's do, or if `collectives_hang`, wait on, as NCCL's do.
    """

    def __init__(self, number, cluster):
        self.number, self._cluster, self.broken, self._open = number, cluster, False, {}
        self.members = []

    async def meet(self, name, count, vote=0):
        """Every member's vote."""
        if self.broken:
            raise RuntimeError("Gloo: Connection closed by peer")
        if count not in self._open:
            self._open[count] = name, [], []
        first, votes, waiting = self._open[count]
        if first != name:
            await self._mismatch(first, name)
        votes.append(vote)
        if len(votes) < count:
            waiting.append(end := asyncio.get_running_loop().create_future())
            return await end
        for end in self._open.pop(count)[2]:
            if not end.done():
                end.set_result(votes)
        return votes

    async def _mismatch(self, first, name):
        """Gloo aborts the process that gets a message of another size."""
        complaint = f"Hosts meet in collectives {first} and {name}."
        self._cluster.judge.check("sample" in (first, name), Rule.COLLECTIVES_MATCH, complaint)
        if not self._cluster.collectives_hang:
            worker = self._cluster.chance.choice(self.members)
            worker.ending = messages.WorkerExit(-6)
            worker.crash()
        await sleep(NEVER)

    def lose_member(self):
        self.broken = not self._cluster.collectives_hang
        while self.broken and self._open:
            for end in self._open.popitem()[1][2]:
                if not end.done():
                    end.set_exception(RuntimeError("Gloo: Connection closed by peer"))


class Worker:
    """A WorkerProcess. `fate_in_step` is what will become of its next step."""

    def __init__(self, machine):
        self.machine, self.cluster, self.judge = machine, machine.cluster, machine.judge
        self.link, self._own_end = line(Cable(self.cluster.chance))
        self.process, gone = Process(self), Failure(Cause.PEER, "")
        self._peer = self.process.run(Peer, self._own_end, self._hear, lambda: None, gone)
        self._turn = asyncio.Lock()
        self.world = self.mesh = self.state = self.rests_at = self.fate_in_step = None
        self.ended = self.immortal = False
        self._storing = None
        self.next = self.limit = self.agreed = 0
        self.ending = messages.WorkerExit(-9)

    def calls(self):
        return []

    def tally(self):
        return None

    def waited_s(self):
        return 0.0

    def has_ended(self):
        return self.ended

    def is_frozen(self):
        return now() < self.process.still_until < NEVER

    def kill(self):
        self.process.kill()
        if not self.immortal:
            self.crash()

    def exit_status(self):
        return self.ending if self.ended else messages.WorkerExit(None)

    def crash(self):
        if not self.ended:
            self.ended = True
            self.process.kill()
            self._peer.close()
            if self.world and self.machine.is_connected():
                self.world.lose_member()

    def _hear(self, envelope):
        request = envelope.body
        if isinstance(request, messages.Advance):
            self.limit = request.until

        async def work():
            if isinstance(request, messages.Halt):
                self.limit = self.next
                return messages.Reached(self.next)
            method = getattr(self, f"_{type(request).__name__}")
            if isinstance(request, IN_BACKGROUND):
                return await method(request)
            async with self._turn:
                return await method(request)

        self._peer.answer(envelope, work)

    def _active(self):
        return -(-devices_of(self.mesh) // self.cluster.devices)

    def _hold(self, mesh, step, state):
        self.mesh, self.state = mesh, state
        self.rests_at = self.next = self.limit = self.agreed = step
        return messages.Moved()

    async def _Prepare(self, request):
        await self.cluster.pause(3)
        return messages.Done()

    async def _FindPort(self, request):
        worlds = self.cluster.worlds
        worlds.append(JaxWorld(len(worlds), self.cluster))
        return messages.Port(len(worlds) - 1)

    async def _Connect(self, request):
        if self.machine.is_unfit:
            raise Failed(Failure(Cause.BACKEND, "Unable to initialize backend 'cuda'"))
        self.world = self.cluster.worlds[int(request.coordinator.rpartition(":")[2])]
        self.world.members.append(self)
        self.machine.last_world = self.world.number
        self.rank, self.count = request.rank, request.count
        await self.world.meet("connect", self.count)
        return messages.Done()

    async def _Describe(self, request):
        return messages.Devices(self.cluster.devices, "cpu", self.rank, None)

    async def _Probe(self, request):
        return messages.Probed(self.machine.slowness)

    async def _Survey(self, request):
        if devices_of(request.mesh) < self.cluster.least_devices:
            raise LayoutError("The state does not fit.")
        return messages.Surveyed(sharded(request.mesh, self.cluster.disk.freezes), ())

    async def _Compile(self, request):
        await self.cluster.pause(2)
        return messages.CompiledStep({"step": b"code"})

    async def _Adopt(self, request):
        return messages.Adopted(True)

    async def _FromInit(self, request):
        return self._hold(request.mesh, 0, 0)

    async def _read(self, request):
        await self.cluster.pause(1)
        disk, step = await self.machine.reach_disk(), int(request.location)
        if step in disk.rotten or step not in disk.saved:
            raise Failed(Failure(Cause.DAMAGED, "A checksum is wrong.", step=request.step))
        return disk.contents[step]

    async def _FromCheckpoint(self, request):
        contents = await self._read(request)
        return self._hold(request.mesh, request.step, contents[LEAVES[0].path])

    async def _FromSnapshot(self, request):
        host, parts = self.machine.number, sharded(request.mesh, self.cluster.disk.freezes).parts
        has_all = [held.snapshot.part for held in request.holdings] == [*parts]
        self.judge.check(has_all, Rule.EVERY_PART_IS_RESTORED, "A part lacks.")
        for held, part in zip(request.holdings, parts.values(), strict=False):
            targets = self.cluster.layouts(part, request.hosts, request.devices)
            wanted = {(at, n) for at, x in enumerate(targets) for n in x.shards_of.get(host, ())}
            got = await self.machine.pull(held, targets, wanted, request.keepers, by_worker=True)
        return self._hold(request.mesh, held.snapshot.step, next(iter(got.values()), None))

    async def _Reshard(self, request):
        if self._storing:
            await asyncio.wait([self._storing])
        self.rests_at, has_state = None, self.rank < self._active()
        states = await self.world.meet("reshard", self.count, self.state if has_state else None)
        return self._hold(request.mesh, request.step, next(x for x in states if x is not None))

    def _value(self, leaf):
        return BASE if leaf.frozen else self.state

    async def _TakeSnapshot(self, request):
        snapshot = request.snapshot
        own, leaves = snapshot.segment(self.machine.number).offsets, snapshot.sharded.leaves
        if self._storing:
            await asyncio.wait([self._storing])
        await self.cluster.pause(0.1)
        if own and self.rests_at != snapshot.step:
            raise OSError(errno.ENODATA, "The state is gone")
        values = {key: self._value(leaves[key[0]]) for key in own}
        if request.may_stage and self.has_room_to_stage():
            self._storing = ignore_errors(asyncio.create_task(self._store(snapshot, values, 2)))
            return messages.Staged()
        return await self._store(snapshot, values, 0.1)

    def has_room_to_stage(self):
        """In some worlds no host has, in some all have, and in the others every second one."""
        return self.world.number % 3 > self.rank % 2

    async def _store(self, snapshot, values, seconds):
        await self.cluster.pause(seconds)
        if values and self.machine.is_full:
            raise OSError(errno.ENOMEM, "No room")
        self.machine.memory(snapshot.slot).update(values)
        return messages.Done()

    async def _AwaitStaged(self, request):
        return await self._storing

    def _has_batch(self, step):
        return not (self.rank == 0 and step == self.cluster.bad_batch)

    async def _Prefetch(self, request):
        if not self._has_batch(self.next):
            raise KeyError("no such shard")
        self.agreed = max(self.agreed, self.next + 1)
        return messages.Done()

    async def _collective(self, name, vote=0):
        await self.cluster.pause(3)
        if self.fate_in_step == "hang":
            await sleep(NEVER)
        if self.fate_in_step == "device":
            raise RuntimeError("INTERNAL: CUDA_ERROR_ECC_UNCORRECTABLE")
        while not self.machine.is_connected():
            await sleep(max(self.machine.cable.down_until, self.machine.apart_until) - now())
        return await self.world.meet(name, self._active(), vote)

    def _report(self, step, loss):
        if self.rank == 0:
            done = messages.StepDone(step, loss, 1.0, {"world": self.world.number})
            self._peer.send(messages.Progress((done,)))

    async def _Advance(self, request):
        while self.next < min(self.limit, self.agreed):
            step, self.next, self.rests_at = self.next, self.next + 1, None
            self.agreed = step + min(await self._collective(step, 1 + self._has_batch(step + 1)))
            self._report(step, float(self.state))
            self.state += 1
        self.rests_at = self.next
        return messages.Reached(self.next)


class Cluster:
    """The machines of one start of a job."""

    finds_hosts, replaces_workers = False, True
    worker_class, script, collectives_hang = Worker, None, False
    racks = least_devices = 1

    def __init__(self, chance, judge, disk, hosts, devices):
        self.chance, self.judge, self.disk, self.devices = chance, judge, disk, devices
        self.machines, self.worlds, self._vacancies = {}, [], hosts
        self.controller = self.bad_batch = None
        self.layouts = functools.lru_cache(4)(ShardedState.layouts)

    def pause(self, most):
        return sleep(most * (0.25 + 0.75 * self.chance.random()))

    def lurking(self):
        """How many faults have been dealt, and may strike yet."""
        up = [machine for machine in self.machines.values() if not machine.is_dead]
        doomed = (bool(w.fate_in_step or w.process.is_still) for one in up for w in one.workers)
        return sum(doomed) + sum(one.cable.loses + (not one.is_reachable()) for one in up)

    def vacancies(self):
        count, self._vacancies = self._vacancies, 0
        return count

    def launch(self, host):
        machine = Machine(self, host)
        machine.links[:], theirs = (ends := line(machine.cable))[:1], ends[1]
        self.controller.accept(theirs)
        machine.run(machine.keeper.serve_one(ends[0]))

    def is_up(self, host):
        return not (self.machines[host].is_dead and self.machines[host].is_connected())

    def end(self, host, cause):
        # One that cannot be reached lives on, and may come back with all that it has to say.
        if self.machines[host].is_connected():
            self.machines[host].die()

    def check_room(self, platform):
        pass
