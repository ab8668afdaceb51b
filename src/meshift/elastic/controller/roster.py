"""The controller's knowledge of its hosts: who is there, who left, and their workers."""

import asyncio
import contextlib
import enum
import math
import signal
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from meshift.elastic.controller.state import Context
from meshift.elastic.job import Stopped, TrainingError
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.callbacks import do_nothing
from meshift.elastic.protocol.failure import Cause, Failed, Failure
from meshift.elastic.protocol.futures import ignore_errors, shielded
from meshift.elastic.protocol.link import Peer
from meshift.elastic.protocol.messages import Envelope, Message, Request, WorkerExit
from meshift.notation import counted
from meshift.runs.events import Departure, HostLost, HostUp
from meshift.transfer.wire import Address

T = TypeVar("T")
# A host that has not yet spoken is still importing, maybe from a cold network disk.
_STARTUP_PATIENCE = 3
_DISMISSALS = {
    Departure.NOTICE: (Stopped, "has left the job, and no step is lost."),
    Departure.UNFIT: (TrainingError, "cannot run the job. The job's log says why."),
    Departure.DEVICE: (TrainingError, "has a faulty device. The job's log says more."),
}


class Cluster(Protocol):
    """Somewhere to start keepers. Its methods return at once."""

    finds_hosts: bool
    """Whether hosts come by themselves, as `vacancies`."""
    replaces_workers: bool
    """False in a world that someone else started, where the caller's processes are the workers."""

    def vacancies(self) -> int: ...
    def launch(self, host: int) -> None: ...
    def is_up(self, host: int) -> bool: ...
    def end(self, host: int, cause: Departure) -> None: ...

    def check_room(self, platform: str) -> None:
        """Raises an InputError unless the user can add a host."""


class HostPhase(enum.Enum):
    STARTING = enum.auto()
    PRESENT = enum.auto()
    LEAVING = enum.auto()
    """It joins no further world, but its keeper still gives what it holds."""
    GONE = enum.auto()


@dataclass(eq=False)
class Host:
    """A host, from its launch on.

    Attributes:
        patience: The silence after which it is given up.
        is_inherited: Whether an earlier leader had it.
        devices: How many it has, once a world has shown that.
        steps: The compiled steps that its keeper holds for the next leader.
        is_reclaimed: Whether its machine is about to go, so that it cannot wait for the job.
        stays_until: While it leaves, the time until which it may train on.
        costs_steps: Whether steps may have to run again now that it leaves.
    """

    number: int
    patience: float
    is_inherited: bool = False
    phase: HostPhase = HostPhase.STARTING
    departure: Departure = Departure.NOTICE
    keeper: Peer | None = None
    address: Address = ("", 0)
    domain: str = ""
    devices: int | None = None
    is_reclaimed: bool = False
    stays_until: float = -math.inf
    costs_steps: bool = False
    silence: float = 0.0
    beat: messages.Beat = field(default_factory=messages.Beat)
    standby: "asyncio.Future[Worker] | None" = None
    steps: tuple[messages.CompiledStep, ...] = ()
    workers: dict[int, "Worker"] = field(default_factory=dict)

    @property
    def has_notice(self) -> bool:
        return self.phase is HostPhase.LEAVING and self.departure is Departure.NOTICE

    @property
    def is_importing(self) -> bool:
        return bool(self.standby and not self.standby.done())

    def call(self, request: Request[T], worker: int | None = None) -> "asyncio.Future[T]":
        assert self.keeper, "Only a host that has said hello is called."
        return ignore_errors(self.keeper.call(request, worker))


@dataclass(eq=False)
class Worker:
    """`hear` gets what it says unasked, and at last the Failure with which it `ended`."""

    host: Host
    number: int
    ended: Failure | None = None
    hear: Callable[[Message | Failure], object] = do_nothing

    def end(self, failure: Failure) -> None:
        if not self.ended:
            self.ended = failure
            self.hear(failure)


class Roster:
    """Hosts that have keepers.

    Attributes:
        losses: How many hosts have been lost.
        silence: The longest that a lost host had been silent, until someone resets it.
        on_notice: Gets a host that had a notice, and that notice.
    """

    def __init__(
        self, context: Context, cluster: Cluster, job: messages.Prepare, first_number: int
    ) -> None:
        self.cluster, self._context, self._job = cluster, context, job
        self.hosts: dict[int, Host] = {}
        self.losses, self.silence, self.is_closed = 0, 0.0, False
        self.on_notice: Callable[[Host, messages.Notice], object] = do_nothing
        self.next_number = first_number

    def having(self, *phases: HostPhase) -> list[Host]:
        return [host for host in self.hosts.values() if host.phase in phases]

    def usable(self) -> list[Host]:
        return self.having(HostPhase.PRESENT)

    def next_world(self, members: Collection[int]) -> list[Host]:
        """The usable hosts, up to `max_hosts`. The rest are spares."""
        by_standing = sorted(
            self.usable(), key=lambda host: (host.number not in members, host.number)
        )
        return sorted(by_standing[: self._context.options.max_hosts], key=lambda host: host.number)

    def keepers(self) -> dict[int, Address]:
        return {h.number: h.address for h in self.having(HostPhase.PRESENT, HostPhase.LEAVING)}

    def _patience(self, seconds: float) -> float:
        # Where keepers are threads, the user's code shares their interpreter, and may hold it.
        return seconds if self.cluster.replaces_workers else self._context.deadlines.start

    def expect(self, number: int | None = None) -> Host:
        """A host that is yet to say hello: a new one, or one that an earlier leader had."""
        timeout, is_inherited = self._context.options.host_timeout, number is not None
        if number is None:
            number, timeout = self.next_number, _STARTUP_PATIENCE * (timeout + 10)
        self.next_number = max(self.next_number, number + 1)
        self.hosts[number] = Host(number, self._patience(timeout), is_inherited)
        return self.hosts[number]

    def launch(self) -> Host:
        self.cluster.launch((host := self.expect()).number)
        return host

    def admit(self, hello: messages.Hello, keeper: Peer) -> None:
        """Takes in a keeper that is expected, and turns any other away."""
        host = self.hosts.get(-1 if hello.host is None else hello.host)
        if not host or host.phase is not HostPhase.STARTING or self.is_closed:
            return keeper.close()
        host.phase, host.keeper, host.address = HostPhase.PRESENT, keeper, hello.address
        host.domain = hello.domain
        keeper.hear = lambda envelope: self._hear(host, envelope)
        keeper.on_closed = lambda: self.drop(host, Departure.DIED)
        keeper.gone = Failure(Cause.HOST_LOST, f"Host {host.number} is gone", host.number)
        host.silence, host.patience = 0.0, self._patience(self._context.options.host_timeout)
        self._context.log(HostUp(host=host.number, pgid=hello.pgid, address=hello.address[0]))
        host.standby = ignore_errors(asyncio.create_task(self._start_worker(host, hello.standby)))
        if hello.notice:
            self.on_notice(host, messages.Notice(hello.notice))
        self._context.changed.set()

    def _hear(self, host: Host, envelope: Envelope) -> None:
        host.silence = 0.0
        worker = host.workers.get(-1 if envelope.worker is None else envelope.worker)
        match envelope.body:
            case messages.Beat() as beat:
                host.beat = beat
            case messages.Notice() as notice:
                self.on_notice(host, notice)
            case messages.WorkerEnded() if worker:
                worker.end(
                    Failure(Cause.CRASH, f"The worker of host {host.number} ended", host.number)
                )
            case messages.Raised(failure) if worker:
                worker.hear(failure.but(host=host.number))
            case messages.WorkerWarning(message):
                self._context.warn_once(message)
            case Message() if worker and envelope.call is None:
                worker.hear(envelope.body)

    def standby(self, host: Host) -> "asyncio.Future[Worker]":
        """The host's next worker, once it has imported the job; started now if need be."""
        if host.standby is None:
            host.standby = ignore_errors(asyncio.create_task(self._start_worker(host)))
        return host.standby

    async def worker(self, host: Host) -> Worker:
        """The host's standby, or a second one if that has failed or died in waiting."""
        with contextlib.suppress(Failed):
            if not (worker := await shielded(self.standby(host))).ended:
                return worker
            await self.retire(worker)
        host.standby = None
        return await shielded(self.standby(host))

    async def _start_worker(self, host: Host, number: int | None = None) -> Worker:
        worker = Worker(host, next(self._context.serials) if number is None else number)
        host.workers[worker.number] = worker
        late = f"The worker of host {host.number} was not ready"
        # A script may prepare its data before it attaches.
        context, deadlines = self._context, self._context.deadlines
        seconds = deadlines.compile if context.options.scripted else deadlines.start
        try:
            prepared = host.call(self._job, worker.number)
            await context.timer.within(seconds, prepared, late)
        except Failed as error:
            if (ending := await self.retire(worker)) is None:
                raise Failed(host.keeper.gone if host.keeper else error.failure) from None
            message = f"A worker could not start. {ending_text(error.failure, ending)}"
            message += f" Its last output:\n{ending.tail}" if ending.tail else ""
            raise Failed(Failure(Cause.BACKEND, message, host.number)) from None
        return worker

    async def retire(self, worker: Worker) -> WorkerExit | None:
        """Ends a worker. Returns how it ended, or None once its host is known to be lost."""
        host = worker.host
        host.workers.pop(worker.number, None)
        ending = await self._ask(host, messages.Retire(worker.number))
        if ending and ending.code is None:
            self._context.warn(f"The worker of host {host.number} outlives SIGKILL.")
            self.send_off(host, Departure.DEVICE)
        return ending

    def discard(self, workers: Iterable[Worker]) -> None:
        """Ends workers that never held the state, and does not wait for that."""
        for worker in workers:
            worker.hear = do_nothing
            ignore_errors(asyncio.create_task(self.retire(worker)))

    async def roll_call(self, hosts: Iterable[Host]) -> bool:
        """Whether all of these are still there. Each either answers or is dropped."""
        return all(await asyncio.gather(*(self._ask(host, messages.Ping()) for host in hosts)))

    async def _ask(self, host: Host, request: Request[T]) -> T | None:
        patience = 3 * self._context.options.host_timeout
        try:
            return await self._context.timer.within(patience, host.call(request), "No answer")
        except Failed:
            self.drop(host, Departure.SILENT)
            return None

    def send_off(self, host: Host, cause: Departure = Departure.NOTICE) -> None:
        """Has a host leave, once the job needs nothing that only it holds."""
        if host.phase is HostPhase.PRESENT:
            host.phase, host.departure = HostPhase.LEAVING, cause
            self._context.changed.set()

    def drop(self, host: Host, cause: Departure) -> None:
        if host.phase is HostPhase.GONE or self.is_closed:
            return
        host.phase, host.departure, self.losses = HostPhase.GONE, cause, self.losses + 1
        del self.hosts[host.number]
        if cause is Departure.SILENT:
            self.silence = max(self.silence, host.silence)
        if host.keeper or host.is_inherited:
            self._context.log(HostLost(host=host.number, cause=cause))
        elif not host.address[1]:
            self._context.warn(f"Host {host.number} did not start.")
        if host.keeper:
            for worker in list(host.workers.values()):
                worker.end(host.keeper.gone)
            if cause in _DISMISSALS:
                kind, words = _DISMISSALS[cause]
                if cause is Departure.NOTICE and host.costs_steps:
                    words = "has left the job, which goes on from its last snapshot or checkpoint."
                why = Failure(Cause.STOP, f"Host {host.number} {words}", kind=kind.__name__)
                host.keeper.send(messages.Dismiss(why))
            host.keeper.close()
        self.cluster.end(host.number, cause)
        self._context.changed.set()

    async def watch(self) -> None:
        """Fills vacancies and drops hosts that are gone. Silence is counted as the Timer counts."""
        context, tick = self._context, self._context.deadlines.tick
        while True:
            for _ in range(self.cluster.vacancies()):
                self.launch()
            await context.clock.sleep(tick)
            for host in list(self.hosts.values()):
                host.silence += tick
                if not self.cluster.is_up(host.number):
                    self.drop(host, Departure.DIED)
                elif host.silence > host.patience:
                    self.drop(host, Departure.SILENT)

    def tell_all(self, message: Message) -> None:
        for host in self.hosts.values():
            if host.keeper:
                host.keeper.send(message)

    async def close(self, ending: messages.EndJob | None) -> None:
        """Tells every keeper how the job ended, if it did, and hangs up."""
        hosts = self.having(HostPhase.PRESENT, HostPhase.LEAVING)
        self.is_closed = True
        if ending:
            told = asyncio.gather(*(host.call(ending) for host in hosts), return_exceptions=True)
            await self._context.timer.ends_within(self._context.deadlines.farewell, told)
        for host in hosts:
            if host.keeper:
                host.keeper.close()


def ending_text(failure: Failure, ending: WorkerExit | None) -> str:
    """A sentence on a failure, with the worker's exit code if it ended by itself."""
    if failure.cause is not Cause.CRASH or not ending or (code := ending.code) is None:
        return f"{failure.message.rstrip('.')}."
    how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
    return f"{failure.message} with {how}."


def hosts_text(numbers: Iterable[int]) -> str:
    """`host 1`, `hosts 1, 2`, or the first few of many."""
    numbers = sorted(numbers)
    more = f" and {counted(len(numbers) - 8, 'other')}" if len(numbers) > 8 else ""
    return f"host{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:8]))}{more}"
