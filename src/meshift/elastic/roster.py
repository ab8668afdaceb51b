"""The controller's knowledge of its hosts: who is there, who left, and their standby workers."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from meshift.elastic.link import Link, Message
from meshift.errors import InputError
from meshift.transfer import wire

_TICK_SECONDS = 0.1
# A host that has not yet spoken is still importing, maybe from a cold network disk.
_STARTUP_PATIENCE = 3


class Broken(Exception):
    """The generation cannot go on. `closed` says that the worker itself is gone."""

    def __init__(self, cause: str, peer: "Peer | None" = None, *, closed: bool = False) -> None:
        super().__init__(cause)
        self.peer, self.closed, self.time = peer, closed, time.monotonic()


class Failed(Broken):
    """A keeper or worker answered with an error, which `report` describes."""

    def __init__(self, report: dict[str, Any], peer: "Peer") -> None:
        super().__init__(report["message"], peer)
        self.report = report


class Peer:
    """The controller's end of a link. All of it runs in the controller's event loop."""

    def __init__(self, host: int, number: int, channel: wire.Channel) -> None:
        self.host, self.number, self.closed = host, number, False
        self.on_message: Callable[[Message], object] = lambda message: None
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()
        self.link, loop = Link(channel), asyncio.get_running_loop()

        def hand_over(message: Message) -> None:
            with contextlib.suppress(RuntimeError):  # The job is over, and its loop closed.
                loop.call_soon_threadsafe(self._deliver, message)

        self.link.listen(hand_over)

    async def call(self, kind: str, **fields: Any) -> Any:
        if self.closed:
            raise self.gone()
        call = next(self._numbers)
        self._calls[call] = answer = asyncio.get_running_loop().create_future()
        self.link.send(kind, call=call, **fields)
        return await answer

    def gone(self) -> Broken:
        return Broken(f"The worker of host {self.host} ended", self, closed=True)

    def close(self) -> None:
        self._deliver({"kind": "closed"})

    def _deliver(self, message: Message) -> None:
        if self.closed:
            return
        if message["kind"] == "closed":
            self.closed = True
            self.link.close()
            for answer in self._calls.values():
                if not answer.done():
                    answer.set_exception(self.gone())
        if message["kind"] != "reply":
            self.on_message(message)
        elif not (answer := self._calls.pop(message["call"])).done():
            if "error" in message:
                answer.set_exception(Failed(message["error"], self))
            else:
                answer.set_result(message.get("blob", message.get("value")))


class Cluster(Protocol):
    """Somewhere to start keepers. Its methods return at once."""

    address: str
    """Where hosts can reach the controller."""
    finds_hosts: bool
    """Whether hosts come by themselves, as `vacancies`."""

    def vacancies(self) -> int: ...
    def launch(self, settings: dict[str, Any]) -> None: ...
    def is_up(self, host: int) -> bool: ...
    def end(self, host: int, cause: str) -> None: ...
    def close(self) -> None: ...


@dataclass(eq=False)
class Host:
    number: int
    keeper: Peer | None = None
    address: wire.Address = ("", 0)
    leaving: bool = False
    lost: bool = False
    silence: float = 0.0
    standby: "asyncio.Task[Peer] | None" = None
    workers: dict[int, "asyncio.Future[Peer]"] = field(default_factory=dict)


class Roster:
    """Hosts that have keepers.

    Attributes:
        changed: Set whenever a host comes, gives notice or goes.
        losses: How many hosts have been lost.
        silence: The longest that a lost host had been silent, until someone resets it.
    """

    elastic = True

    def __init__(
        self,
        cluster: Cluster,
        settings: dict[str, Any],
        job: dict[str, Any],
        log: Callable[..., object],
        first_number: int,
    ) -> None:
        self.cluster, self._settings, self._job, self._log = cluster, settings, job, log
        self.hosts: dict[int, Host] = {}
        self.changed = asyncio.Event()
        self.losses, self.silence = 0, 0.0
        self._host_numbers, self._worker_numbers = itertools.count(first_number), itertools.count()

    def present(self) -> list[Host]:
        return [host for host in self.hosts.values() if host.keeper]

    def usable(self) -> list[Host]:
        return [host for host in self.present() if not host.leaving]

    def addresses(self) -> dict[int, wire.Address]:
        return {host.number: host.address for host in self.present()}

    def launch(self) -> Host:
        host = Host(next(self._host_numbers))
        self.hosts[host.number] = host
        self.cluster.launch({**self._settings, "host": host.number})
        return host

    def add_host(self, platform: str) -> Host:
        """Starts a host because the user asked for one."""
        if self.cluster.finds_hosts:
            raise InputError("This job runs on Ray. Add a node to the cluster, and it will join.")
        if platform not in ("", "cpu") and not self._job["shares_machine"]:
            raise InputError(f"The job's one host has every {platform} of this machine already.")
        return self.launch()

    def admit(self, hello: Message, channel: wire.Channel) -> None:
        """Takes in a keeper or worker that is expected, and turns any other away."""
        host = self.hosts.get(hello["host"])
        if host and hello["role"] == "keeper" and not host.keeper:
            host.keeper, host.silence = Peer(host.number, -1, channel), 0.0
            host.keeper.on_message = lambda message: self._hear(host, message)
            host.address = tuple(hello["address"])
            self._log("host_up", host=host.number, pgid=hello["pgid"], address=host.address[0])
            self.standby(host)
            self.changed.set()
        elif host and (awaited := host.workers.get(hello.get("worker", -1))) and not awaited.done():
            awaited.set_result(Peer(host.number, hello["worker"], channel))
        else:
            channel.close()

    def standby(self, host: Host) -> "asyncio.Task[Peer]":
        """The host's next worker, once it has imported the job; started now if need be."""
        if host.standby is None:
            host.standby = asyncio.create_task(self._start_worker(host))
            host.standby.add_done_callback(lambda task: task.cancelled() or task.exception())
        return host.standby

    async def worker(self, host: Host) -> Peer:
        """The host's standby, or a new one if that has died in waiting."""
        if host.standby and host.standby.done() and not host.standby.exception():
            worker = host.standby.result()
            if worker.closed:
                host.standby = None
                await self.retire(worker.host, worker.number)
        return await asyncio.shield(self.standby(host))

    async def _start_worker(self, host: Host) -> Peer:
        number = next(self._worker_numbers)
        try:
            if host.lost or not host.keeper:
                raise Broken(f"Host {host.number} is gone")
            host.workers[number] = asyncio.get_running_loop().create_future()
            host.keeper.link.send("spawn", worker=number)
            worker = await host.workers[number]
            await worker.call("prepare", **self._job)
        except Broken as error:
            host.standby = None
            tail = (await self.retire(host.number, number) or {}).get("tail", "")
            cause = f"A worker of host {host.number} ended as it started"
            raise Broken(f"{cause}. Its last output:\n{tail}" if tail else cause) from error
        return worker

    async def retire(
        self, number: int, worker: int, *, live: bool = False
    ) -> dict[str, Any] | None:
        """Ends a worker. Returns its fate, or None once it is clear that its host is lost."""
        host = self.hosts.get(number)
        if not host or not host.keeper:
            return None
        _disown(host.workers.pop(worker, None))
        try:
            return dict(await host.keeper.call("retire", worker=worker, live=live))
        except Broken:
            return None

    def drop(self, host: Host, cause: str) -> None:
        if host.lost:
            return
        host.lost, self.losses = True, self.losses + 1
        del self.hosts[host.number]
        if cause == "silent":
            self.silence = max(self.silence, host.silence)
        if host.keeper:
            self._log("host_lost", host=host.number, cause=cause)
            host.keeper.close()
        else:
            self._log("warning", message=f"Host {host.number} did not start.")
        for worker in host.workers.values():
            _disown(worker)
        self.cluster.end(host.number, cause)
        self.changed.set()

    def _hear(self, host: Host, message: Message) -> None:
        host.silence = 0.0
        if message["kind"] == "closed":
            self.drop(host, "died")
        elif message["kind"] == "notice":
            host.leaving = True
            self.changed.set()
        else:
            for number in message["ended"]:
                if (worker := host.workers.get(number)) and not worker.done():
                    _disown(worker)

    async def watch(self) -> None:
        """Fills vacancies and drops hosts that are gone.

        Silence is counted in the controller's own turns, so time in which the controller was
        itself starved or suspended is not held against anyone.
        """
        while True:
            for _ in range(self.cluster.vacancies()):
                self.launch()
            await asyncio.sleep(_TICK_SECONDS)
            for host in list(self.hosts.values()):
                host.silence += _TICK_SECONDS
                patience = self._settings["timeout"]
                if not self.cluster.is_up(host.number):
                    self.drop(host, "died")
                elif host.silence > (
                    patience if host.keeper else _STARTUP_PATIENCE * (patience + 10)
                ):
                    self.drop(host, "silent")

    def close(self, ending: Message) -> None:
        for host in self.hosts.values():
            host.lost = True
            if host.keeper:
                host.keeper.close()
            for worker in host.workers.values():
                _disown(worker)
        self.cluster.close()


def _disown(worker: "asyncio.Future[Peer] | None") -> None:
    if worker is None or worker.cancelled():
        return
    if not worker.done():
        worker.set_exception(Broken("The worker never arrived"))
    elif not worker.exception():
        worker.result().close()
