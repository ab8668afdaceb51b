"""What a keeper does, on any Machine."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import msgspec

from meshift.checkpoint.arrays import Written
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.clock import Clock
from meshift.elastic.protocol.failure import Cause, Failed, Failure
from meshift.elastic.protocol.futures import shielded
from meshift.elastic.protocol.link import Link, Peer
from meshift.elastic.protocol.messages import Busy, Envelope, Message, Request, UserCode, WorkerExit
from meshift.elastic.protocol.snapshot import ShardKey, Snapshot
from meshift.transfer.wire import Address


class Call(NamedTuple):
    """A call of one of the user's functions, with a number that tells it from the next."""

    function: UserCode
    number: int
    what: str = ""


class WorkerProcess(Protocol):
    link: Link

    def calls(self) -> Iterable[Call]:
        """Those that it is in now."""

    def waited_s(self) -> float:
        """How long its steps have waited for its batches, in all."""

    def tally(self) -> messages.Tally | None: ...
    def has_ended(self) -> bool: ...
    def is_frozen(self) -> bool: ...
    def kill(self) -> None: ...
    def exit_status(self) -> WorkerExit: ...


class Machine(Protocol):
    """A host's processes, memory, network and disk."""

    def become(self, host: int) -> None:
        """Takes the number that a leader has given it."""

    def start_worker(self, job: messages.Prepare) -> WorkerProcess: ...

    async def reaches(self, keeper: Address, seconds: float) -> bool: ...

    async def claim(self, snapshot: Snapshot) -> None:
        """Gives the snapshot its slot, once nothing touches what that held before."""

    async def free(self, slot: int) -> None: ...
    async def respread(self, asked: messages.Respread) -> messages.Copied: ...
    async def disperse(self, asked: messages.Disperse) -> messages.Copied: ...

    def pieces(self, snapshot: Snapshot) -> frozenset[int]:
        """The owners whose pieces have arrived in full."""

    async def write(
        self, asked: messages.WriteShards, shards: list[ShardKey]
    ) -> tuple[Written, ...]: ...


@dataclass
class _Worker:
    process: WorkerProcess
    peer: Peer
    prepared: "asyncio.Future[messages.Done]"
    is_used: bool = False
    frozen_s: float = 0.0


class Keeper:
    """Carries out a controller's requests, and passes on those that are for a worker.

    Args:
        hello: Who it is.
        timeout: The seconds for which a worker may be frozen, or outlive SIGKILL.
        own_job: Where any host may lead, what its workers are told in place of the leader's.

    Attributes:
        handover, spare_steps: What the last leader left.
        naps: How many it takes between beats. Time by which they run over shows a stalled host.
        silence: For how long the controller has said nothing.
    """

    def __init__(
        self,
        hello: messages.Hello,
        machine: Machine,
        clock: Clock,
        *,
        timeout: float,
        beat: float,
        own_job: messages.Prepare | None = None,
    ) -> None:
        self.hello, self._machine, self._clock = hello, machine, clock
        self._timeout, self._beat, self._own_job = timeout, beat, own_job
        self._workers: dict[int, _Worker] = {}
        self._serials: dict[int, int] = {}
        self._held: dict[int, messages.HeldSnapshot] = {}
        self._slot_turn = asyncio.Lock()
        self._last_word: messages.EndJob | messages.Dismiss | None = None
        self._controller: Peer | None = None
        self.handover: messages.HandoverState | None = None
        self.spare_steps: dict[tuple[str, tuple[int, ...]], messages.SpareStep] = {}
        self.silence, self._stalled_s, self.naps = 0.0, 0.0, 1

    async def serve(self, link: Link) -> messages.EndJob | messages.Dismiss | None:
        """Works until the link closes, and returns the controller's last word, if any.

        Snapshots and a standby worker stay, for the next controller.
        """
        await self._keep_one_standby()  # The last call may have been cancelled.
        over, gone = asyncio.Event(), Failure(Cause.PEER, "The controller is gone.")
        self._controller = controller = Peer(link, self._hear, over.set, gone)
        self._last_word, self.silence = None, 0.0
        held = (h._replace(pieces=self._machine.pieces(h.snapshot)) for h in self._held.values())
        known = {"held": tuple(held), "handover": self.handover}
        standby = max(self._workers, default=None)
        controller.send(msgspec.structs.replace(self.hello, standby=standby, **known))
        beating = asyncio.create_task(self._keep_beating(controller))
        try:
            await over.wait()
        finally:
            beating.cancel()
            controller.close()
        await self._keep_one_standby()
        return self._last_word

    async def _keep_one_standby(self) -> None:
        fresh = [n for n, w in self._workers.items() if not w.is_used and not w.peer.is_closed]
        await asyncio.gather(*map(self._retire, sorted(self._workers.keys() - fresh[-1:])))

    async def serve_one(self, link: Link) -> messages.EndJob | messages.Dismiss | None:
        """For a job that ends with its controller."""
        try:
            return await self.serve(link)
        finally:
            await self.close()

    async def close(self) -> None:
        await asyncio.gather(*map(self._retire, list(self._workers)))

    def give_notice(self, signal: str, seconds: float = 0.0) -> None:
        self.hello = msgspec.structs.replace(self.hello, notice=signal)
        self._tell(messages.Notice(signal, seconds))

    def hang_up(self) -> None:
        if self._controller:
            self._controller.close()

    def _tell(self, message: Message, worker: int | None = None) -> None:
        if self._controller:
            self._controller.send(message, worker)

    def _hear(self, envelope: Envelope) -> None:
        (body, _, number), self.silence = envelope, 0.0
        work: Callable[[], Awaitable[Message]]
        match body:
            case messages.Prepare() if number is not None:
                work = functools.partial(self._prepare, body, number)
            case Request():
                work = functools.partial(self._carry_out, body, number)
            case _:
                return self._note(body)
        if self._controller:
            self._controller.answer(envelope, work, self.hello.host)

    def _note(self, message: Message | Failure) -> None:
        match message:
            case messages.HandoverState():
                self.handover = message
            case messages.SpareStep(mesh, used):
                self.spare_steps.pop((mesh, used), None)
                steps = [*self.spare_steps.items(), ((mesh, used), message)]
                self.spare_steps = dict(steps[-messages.MOST_STEPS :])
            case messages.Dismiss():
                self._last_word = message
            case messages.Welcome(host) if host != self.hello.host:
                self.hello = msgspec.structs.replace(self.hello, host=host)
                self._held.clear()
                self._machine.become(host)

    async def _carry_out(self, request: Request[Message], number: int | None) -> Message:
        match request:
            case messages.Retire(worker):
                return await self._retire(worker)
            case messages.TakeSnapshot(snapshot):
                await self._claim(snapshot)
                if isinstance(taken := await self._pass_on(request, number), messages.Staged):
                    return taken
                return self._holds(snapshot, False, taken)
            case messages.AwaitStaged(snapshot):
                return self._holds(snapshot, False, await self._pass_on(request, number))
            case messages.Respread(snapshot):
                await self._claim(snapshot)
                return self._holds(snapshot, False, await self._machine.respread(request))
            case messages.Disperse(snapshot):
                self._require(snapshot)
                return self._holds(snapshot, True, await self._machine.disperse(request))
            case messages.WriteShards(holding):
                if shards := holding.to_write(self.hello.host or 0):
                    self._require(holding.snapshot)
                return messages.ShardsWritten(await self._machine.write(request, shards))
            case messages.FreeSlot(slot):
                async with self._slot_turn:
                    self._serials.pop(slot, None)
                    self._held.pop(slot, None)
                    await self._machine.free(slot)
                return messages.Done()
            case messages.FindSilent(addresses, seconds):
                calls = (self._machine.reaches(address, seconds) for address in addresses)
                found, _ = await asyncio.gather(asyncio.gather(*calls), self._clock.sleep(seconds))
                pairs = zip(addresses, found, strict=True)
                return messages.SilentHosts(tuple(one for one, answers in pairs if not answers))
            case messages.Ping():
                return messages.Done()
            case messages.EndJob():
                self._last_word = request
                return messages.Done()
        return await self._pass_on(request, number)

    async def _pass_on(self, request: Request[Message], number: int | None) -> Message:
        if number not in self._workers:
            raise Failed(self._worker_gone())
        self._workers[number].is_used = True
        return await self._workers[number].peer.call(request)

    def _require(self, snapshot: Snapshot) -> None:
        if self._serials.get(snapshot.slot) != snapshot.serial:
            raise Failed(Failure(Cause.PEER, "The snapshot is not held any more."))

    def _holds(self, snapshot: Snapshot, has_dispersed: bool, answer: Message) -> Message:
        if self._serials.get(snapshot.slot) == snapshot.serial:
            self._held[snapshot.slot] = messages.HeldSnapshot(snapshot, has_dispersed)
        return answer

    async def _claim(self, snapshot: Snapshot) -> None:
        async with self._slot_turn:
            if self._serials.get(snapshot.slot) != snapshot.serial:
                self._serials[snapshot.slot] = snapshot.serial
                self._held.pop(snapshot.slot, None)
                await self._machine.claim(snapshot)

    async def _prepare(self, request: messages.Prepare, number: int) -> Message:
        def pass_on(envelope: Envelope) -> None:
            if envelope.call is None and isinstance(envelope.body, Message):
                self._tell(envelope.body, number)

        def ended() -> None:
            self._tell(messages.WorkerEnded(), number)

        if number not in self._workers:
            process = self._machine.start_worker(job := self._own_job or request)
            peer = Peer(process.link, pass_on, ended, self._worker_gone())
            self._workers[number] = _Worker(process, peer, peer.call(job))
        return await shielded(self._workers[number].prepared)

    def _worker_gone(self) -> Failure:
        return Failure(Cause.CRASH, f"The worker of host {self.hello.host} ended")

    async def _retire(self, number: int) -> WorkerExit:
        worker = self._workers.pop(number, None)
        if worker is None:
            return WorkerExit(0)
        worker.process.kill()
        worker.peer.close()
        # A process that waits inside the driver of a failed GPU can outlive SIGKILL.
        waited = 0.0
        while not worker.process.has_ended() and waited < self._timeout:
            await self._clock.sleep(pause := min(0.002 + waited / 20, self._beat))
            waited += pause
        return msgspec.structs.replace(worker.process.exit_status(), tally=worker.process.tally())

    async def _keep_beating(self, controller: Peer) -> None:
        """Beats for the host. A worker cannot: a long compile may hold its interpreter.

        Time is counted in beats, so none passes while the whole host is suspended.
        """
        ages: dict[tuple[int, Call], float] = {}
        while True:
            waited = 0.0
            for worker in list(self._workers.values()):
                worker.frozen_s = worker.frozen_s + self._beat if worker.process.is_frozen() else 0
                if worker.frozen_s > self._timeout:
                    worker.process.kill()
                # A child of its own may hold its link open.
                if worker.process.has_ended():
                    worker.peer.close()
                waited = max(waited, worker.process.waited_s())
            ages = {
                (number, call): ages.get((number, call), -self._beat) + self._beat
                for number, worker in self._workers.items()
                for call in worker.process.calls()
            }
            busy = tuple(Busy(call.function, age, call.what) for (_, call), age in ages.items())
            tallies = {n: t for n, w in self._workers.items() if (t := w.process.tally())}
            controller.send(messages.Beat(busy, waited, tallies, self._stalled_s))
            began = self._clock.now()
            for _ in range(self.naps):
                await self._clock.sleep(self._beat / self.naps)
            is_frozen = any(one.frozen_s for one in self._workers.values() if one.is_used)
            self._stalled_s += self._clock.now() - began - self._beat * (not is_frozen)
            self.silence += self._beat
            if self._own_job and self.silence > self._timeout:
                controller.close()
