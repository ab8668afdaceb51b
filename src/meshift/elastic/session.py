"""Runs a controller beside the calling thread, which keeps the signals and the callback."""

import asyncio
import contextlib
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from meshift.elastic import causes
from meshift.elastic.controller import Controller
from meshift.elastic.folder import VERSION, Folder
from meshift.elastic.job import Options, Result, Stopped, tidy_mesh
from meshift.elastic.link import Message, next_item
from meshift.elastic.roster import Roster
from meshift.errors import InputError, MeshiftError
from meshift.transfer import wire

# Launchers pass a terminal's Ctrl-C on to a process that has had it already.
_ECHO_SECONDS = 1.0


@contextlib.contextmanager
def signals(handle: Callable[[str], object]) -> Iterator[None]:
    """Hands SIGTERM and Ctrl-C to `handle`, if this thread is the one that can get them."""
    numbers = (signal.SIGTERM, signal.SIGINT)
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = [signal.signal(n, lambda n, _: handle(signal.Signals(n).name)) for n in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler or signal.SIG_DFL)


class Session:
    """Listens at `server.address` from the start. `run` is the job, and closes the folder."""

    def __init__(self, options: Options, folder: Folder, address: str, secret: bytes) -> None:
        self._options, self._folder = options, folder
        self._loop = asyncio.new_event_loop()
        self._events: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._controller: Controller
        self._main: asyncio.Task[Result]
        self._stop_time = 0.0
        self.server = wire.Server(address, secret, self._admit)
        folder.publish(self.server.address, secret)

    def log(self, event: str, **fields: Any) -> None:
        self._events.put(self._folder.log(event, **fields))

    def first_host(self) -> int:
        """The first number that no host of this run has had."""
        events = self._folder.past
        return 1 + max((e["host"] for e in events if e["event"] == "host_up"), default=-1)

    def run(self, roster: Roster, on_event: Callable[[Message], object] | None) -> Result:
        outcome: Future[Result] = Future()
        thread = threading.Thread(target=self._conduct, args=(roster, outcome), name="meshift")
        with signals(lambda name: self._soon(self._on_signal, name)):
            thread.start()
            try:
                while (event := next_item(self._events)) is not None:
                    if on_event:
                        on_event(event)
            except BaseException as error:
                self._soon(self._stop, f"{type(error).__name__} in on_event")
                raise
            finally:
                thread.join()
        return outcome.result()

    def _soon(self, function: Callable[..., object], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # The job is over, and its loop closed.
            self._loop.call_soon_threadsafe(function, *args)

    def _stop(self, cause: str) -> None:
        if not self._controller.stopping:
            self._stop_time = time.monotonic()
            self._controller.stop(cause)

    def _on_signal(self, name: str) -> None:
        """The first signal saves a checkpoint, and a second one skips that."""
        if self._controller.stopping and time.monotonic() - self._stop_time > _ECHO_SECONDS:
            self._controller.stopping = f"a second {name}"
            self._main.cancel()
        self._stop(name)

    def _conduct(self, roster: Roster, outcome: "Future[Result]") -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                asyncio.set_event_loop(self._loop)
                self._controller = Controller(self._options, self._folder, roster, self.log)
                self._begin()
                self._main = self._loop.create_task(self._controller.run())
                outcome.set_result(runner.run(self._job(roster)))
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            self._events.put(None)

    def _begin(self) -> None:
        options, step = self._options, self._controller.reached
        fields = {
            "steps": options.steps,
            "hosts": options.hosts,
            "mesh": options.mesh,
            "resumed": not self._folder.is_new,
        }
        self.log("start", version=VERSION, step=step, **fields)

    async def _job(self, roster: Roster) -> Result:
        job, ending = self._controller, {}
        status, refused = "finished", False
        try:
            try:
                return await self._main
            except asyncio.CancelledError:
                raise job.stopped() from None
        except BaseException as error:
            status = "stopped" if isinstance(error, Stopped) else "failed"
            refused = status == "failed" and not job.members
            ending = causes.failure_report(error)
            raise
        finally:
            self.server.close()
            roster.close({"error": ending, "mesh": job.course.current})
            self.log("end", step=job.reached, status=status, message=ending.get("message", ""))
            self._folder.close(refused=refused)

    def _admit(self, channel: wire.Channel) -> None:
        hello = channel.receive()
        if hello["role"] != "client":
            return self._soon(lambda: self._controller.roster.admit(hello, channel))
        with contextlib.closing(channel):
            answer: Future[Message] = Future()
            self._soon(lambda: self._loop.create_task(self._answer(hello, answer)))
            while not self._loop.is_closed():
                with contextlib.suppress(TimeoutError):
                    return channel.send(answer.result(timeout=0.2))

    async def _answer(self, request: Message, answer: "Future[Message]") -> None:
        try:
            answer.set_result({"value": await self._serve(request)})
        except MeshiftError as error:
            answer.set_result({"error": causes.failure_report(error)})

    async def _serve(self, request: Message) -> Any:
        job = self._controller
        if request["ask"] == "stop":
            self._stop(request["signal"])
        elif request["ask"] == "remesh":
            job.requests.append((tidy_mesh(request["mesh"]), done := self._loop.create_future()))
            return await done
        elif request["ask"] == "join":
            host = job.roster.add_host(job.world.platform)
            while request["wait"] and host.number not in job.members:
                if host.lost:
                    raise InputError(f"Host {host.number} was lost before it joined.")
                if host.keeper and len(job.roster.hosts) < self._options.min_hosts:
                    break  # The job waits for more.
                await asyncio.sleep(0.05)
            return host.number
        return None
