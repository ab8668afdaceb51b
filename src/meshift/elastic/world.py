"""One generation of workers, as the controller drives it."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from meshift.elastic.decide import devices_of
from meshift.elastic.link import Message
from meshift.elastic.roster import Broken, Host, Peer

T = TypeVar("T")


class World:
    """The workers of one JAX world, by rank, and the work that ends with them.

    Attributes:
        devices: How many devices each rank has.
        mesh: The mesh that holds the state.
        step: The state is the one before this step, whenever the workers stand still.
    """

    def __init__(self, generation: int) -> None:
        self.generation = generation
        self.hosts: list[Host] = []
        self.workers: list[Peer] = []
        self.devices: list[int] = []
        self.platform, self.mesh, self.step = "", "", 0
        self.adopted: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failure: asyncio.Future[BaseException] = asyncio.Future()

    def enlist(self, host: Host, worker: Peer, hear: Callable[[Message], object]) -> None:
        def on_message(message: Message) -> None:
            if message["kind"] == "closed":
                self.fail(worker.gone())
            else:
                hear(message)

        self.hosts.append(host)
        self.workers.append(worker)
        worker.on_message = on_message
        if worker.closed:
            self.fail(worker.gone())

    def rank(self, order: Sequence[int]) -> None:
        pairs = {host.number: (host, w) for host, w in zip(self.hosts, self.workers, strict=True)}
        self.hosts = [pairs[number][0] for number in order]
        self.workers = [pairs[number][1] for number in order]

    @property
    def numbers(self) -> tuple[int, ...]:
        return tuple(host.number for host in self.hosts)

    def on(self, mesh: str) -> list[Peer]:
        """The workers that have devices in a mesh."""
        firsts = itertools.accumulate(self.devices, initial=0)
        return [
            w for w, first in zip(self.workers, firsts, strict=False) if first < devices_of(mesh)
        ]

    async def call(self, workers: Sequence[Peer], kind: str, /, **fields: Any) -> list[Any]:
        return await asyncio.gather(*(worker.call(kind, **fields) for worker in workers))

    def fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_result(error)

    def spawn(self, work: Coroutine[Any, Any, T], *, vital: bool = True) -> "asyncio.Task[T]":
        """Starts work that ends with the generation. If vital work fails, so does that."""

        def ended(task: "asyncio.Task[T]") -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) and vital:
                self.fail(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)
        return task

    async def live(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs the generation's main work, until it ends or anything fails."""
        main = self.spawn(work)
        try:
            ends: list[asyncio.Future[Any]] = [main, self._failure]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if self._failure.done() and not (main.done() and not main.exception()):
                raise self._failure.result()
            return main.result()
        finally:
            for task in self._tasks:
                task.cancel()
            for worker in self.workers:
                worker.on_message = lambda message: None

    async def advance(
        self, until: int, stirred: asyncio.Event, enough: Callable[[], bool], patience: float | None
    ) -> None:
        """Runs steps up to `until`, or up to the first boundary after `enough()` holds.

        Workers never confer between steps. To stop, each names the first step that it has not
        begun, and all then run up to the furthest of those.
        """
        workers = self.on(self.mesh)
        running = self.spawn(self.call(workers, "advance", until=until))
        running.add_done_callback(lambda _: stirred.set())
        halted = False
        while not running.done():
            if not halted and enough():
                halted, until = True, max(await self.call(workers, "halt"))
                running = self.spawn(self.call(workers, "advance", until=until))
                running.add_done_callback(lambda _: stirred.set())
            stirred.clear()
            try:
                async with asyncio.timeout(patience):
                    await stirred.wait()
            except TimeoutError:
                raise Broken(f"No step ended within {patience:g} s") from None
        running.result()
        self.step = until
