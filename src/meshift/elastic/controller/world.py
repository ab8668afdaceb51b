"""One generation of workers, as the controller drives it."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from meshift.elastic.controller.decide import devices_of
from meshift.elastic.controller.divergence import find_divergence
from meshift.elastic.controller.roster import Host, Worker, hosts_text
from meshift.elastic.controller.state import Context
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.callbacks import do_nothing, never
from meshift.elastic.protocol.failure import Cause, Failed, Failure
from meshift.elastic.protocol.futures import ignore_errors, shielded
from meshift.elastic.protocol.messages import Message, Request, Stop, UserCode

T = TypeVar("T")


class World:
    """The workers of one JAX world, by rank, and the work that ends with them.

    Attributes:
        devices: How many devices each rank has.
        memory: The bytes that a step may use on each, if that is known.
        mesh: The mesh that holds the state.
        step: The state is the one before this step, whenever it `holds_state`.
        holds_state: Whether every worker has that state, and has not lent it to a step or a move.
        is_advancing: Whether they have been told to run steps, and have not all stopped.
        stop: Where in the user's code the workers last came to wait.
        calls: How many different calls of compiled functions a script has made.
        donates: Whether the state is ever donated, so that nothing holds on to its old arrays.
        wants_checkpoint: Whether a script waits for one of this step.
        saved: Gives the step of the newest checkpoint.
        faults: What hosts have reported of their devices.
        on_work: Called once, when the pause before this world is over.
        successor: The world that is to follow, once it is ready. It may have no workers yet.
        bytes_in_rank_order: By mesh, what would cross the network had the hosts not been ranked.
    """

    def __init__(self, context: Context, generation: int) -> None:
        self.generation, self._context = generation, context
        self.hosts: list[Host] = []
        self.workers: list[Worker] = []
        self.devices: list[int] = []
        self.memory: int | None = None
        self.platform, self.mesh, self.step, self.holds_state = "", "", 0, False
        self.stop, self.calls = Stop.BETWEEN_STEPS, 0
        self.donates, self.wants_checkpoint = not context.options.scripted, False
        self.saved: Callable[[], int] = lambda: 0
        self.on_call: Callable[[], object] = do_nothing
        self.on_work: Callable[[], object] | None = None
        self.faults: dict[int, Failure] = {}
        self.adopted: dict[str, asyncio.Task[None]] = {}
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._failure: asyncio.Future[BaseException] = asyncio.Future()
        self.is_advancing = False
        self._interruption: Failure | None = None
        self.has_stepped, self._times_heard = False, 0
        self.successor: World | None = None
        self.bytes_in_rank_order: dict[str, int] = {}

    def next(self, hosts: Sequence[Host]) -> "World":
        world = World(self._context, self.generation + 1)
        world.hosts, world.step = list(hosts), self.step
        return world

    def enlist(
        self, worker: Worker, on_news: Callable[[messages.Progress | messages.InputGiven], object]
    ) -> None:
        def hear(message: Message | Failure) -> None:
            if isinstance(message, messages.Progress):
                self._times_heard += 1
                self.has_stepped |= any(isinstance(r, messages.StepDone) for r in message.reports)
                if self.has_stepped:
                    self.end_pause()
                on_news(message)
            elif isinstance(message, messages.InputGiven):
                on_news(message)
            elif isinstance(message, messages.Working):
                self.end_pause()
            elif isinstance(message, messages.NewCall):
                self.calls += 1
                self.donates |= message.donates
                self.on_call()
            elif isinstance(message, Failure):
                self.note(message)
                self.fail(Failed(message))

        self.workers.append(worker)
        worker.hear = hear
        if worker.ended:
            hear(worker.ended)

    def end_pause(self) -> None:
        on_work, self.on_work = self.on_work, None
        if on_work:
            on_work()

    def rank(self, order: Sequence[int]) -> None:
        workers = {worker.host.number: worker for worker in self.workers}
        self.workers = [workers[number] for number in order]
        self.hosts = [worker.host for worker in self.workers]

    @property
    def numbers(self) -> tuple[int, ...]:
        return tuple(host.number for host in self.hosts)

    @property
    def has_ended(self) -> bool:
        return self._failure.done()

    def used(self, mesh: str) -> tuple[int, ...]:
        """How many devices a mesh takes from each rank, up to the last that gives it any."""
        firsts, size = itertools.accumulate(self.devices, initial=0), devices_of(mesh)
        pairs = zip(self.devices, firsts, strict=False)
        return tuple(min(count, size - first) for count, first in pairs if first < size)

    def on(self, mesh: str) -> list[Worker]:
        return self.workers[: len(self.used(mesh))]

    def at_work(self, by_host: Mapping[int, T]) -> dict[int, T]:
        """Without the hosts that the mesh leaves idle."""
        numbers = (worker.host.number for worker in (self.on(self.mesh) if self.mesh else ()))
        return {number: by_host[number] for number in numbers if number in by_host}

    def in_a_function(self) -> bool:
        return any(host.beat.busy for host in self.hosts)

    def is_outside_steps(self) -> bool:
        """Whether a script compiles, or runs the code around its loop."""
        busy = {one.function for host in self.hosts for one in host.beat.busy}
        return bool(busy & {UserCode.SCRIPT, UserCode.COMPILE})

    def ask(self, worker: Worker, request: Request[T]) -> "asyncio.Future[T]":
        """A call without a deadline. What makes the worker useless ends the generation."""

        def ended(answer: "asyncio.Future[T]") -> None:
            if not answer.cancelled() and isinstance(error := answer.exception(), Failed):
                self.note(error.failure)

        answer = worker.host.call(request, worker.number)
        answer.add_done_callback(ended)
        # Giving up on the call must not hide a fault that comes a moment later.
        return ignore_errors(shielded(answer))

    def note(self, failure: Failure) -> None:
        if failure.cause in (Cause.DEVICE, Cause.BACKEND) and failure.host is not None:
            self.faults.setdefault(failure.host, failure)
        if failure.cause in (Cause.DEVICE, Cause.BACKEND, Cause.CRASH, Cause.HOST_LOST):
            self.fail(Failed(failure))

    async def call(
        self, workers: Sequence[Worker], request: Request[T] | Sequence[Request[T]], seconds: float
    ) -> list[T]:
        """The answers. Time in the user's functions is not counted, as it has its own limit."""
        each = [request] * len(workers) if isinstance(request, Request) else request
        answers = list(map(self.ask, workers, each))
        together = ignore_errors(asyncio.gather(*answers))
        if await self._context.timer.ends_within(seconds, together, self.in_a_function):
            return together.result()
        late = hosts_text(
            w.host.number for w, a in zip(workers, answers, strict=True) if not a.done()
        )
        message = f"No answer to {type(each[0]).__name__} came from {late} within {seconds:.0f} s"
        self.fail(stuck := Failed(Failure(Cause.STUCK, message)))
        raise stuck

    def fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_result(error)

    def interrupt(self, failure: Failure) -> None:
        """Ends the generation, after the steps that are under way."""
        self._interruption = self._interruption or failure
        self._context.changed.set()
        if not self.is_advancing:
            self.fail(Failed(self._interruption))

    def spawn(self, work: Coroutine[Any, Any, T], *, vital: bool = True) -> "asyncio.Task[T]":
        """Starts work that ends with the generation. If vital work fails, so does that."""

        def ended(task: "asyncio.Task[T]") -> None:
            del self._tasks[task]
            if not task.cancelled() and (error := task.exception()) and vital:
                self.fail(error)

        self._tasks[task := asyncio.create_task(work)] = None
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

    async def advance(
        self,
        until: int,
        enough: Callable[[], bool],
        patience: Callable[[], float],
        stop: Stop = Stop.BETWEEN_STEPS,
    ) -> None:
        """Runs steps up to `until`, or fewer: once `enough()` holds, or a batch is not ready.

        Workers never confer between steps. To stop, each names the first step that it has not
        begun, and all then run up to the furthest of those.
        """
        workers, context, changed = self.on(self.mesh), self._context, self._context.changed

        def ask_all(request: Request[T]) -> "asyncio.Future[list[T]]":
            answers = ignore_errors(
                asyncio.gather(*(self.ask(worker, request) for worker in workers))
            )
            answers.add_done_callback(lambda _: changed.set())
            return answers

        async def wait(answers: "asyncio.Future[Any]", early: Callable[[], object] = never) -> None:
            async def progress_or_end() -> None:
                heard = self._times_heard
                while heard == self._times_heard and not answers.done() and not early():
                    changed.clear()
                    await changed.wait()

            while not answers.done() and not early():
                news, seconds = self.spawn(progress_or_end()), patience()
                if not await context.timer.ends_within(seconds, news, self._is_excused):
                    raise self._stuck("No step ended", seconds)

        await wait(fetched := ask_all(messages.Prefetch()), enough)
        if not fetched.done():
            return
        fetched.result()
        self.is_advancing, self.holds_state = True, False
        running = ask_all(messages.Advance(until, stop, saved=(saved := self.saved())))
        calls: asyncio.Future[Any] = running
        await wait(calls, lambda: enough() or self._interruption)
        if not calls.done():
            halted, seconds = ask_all(messages.Halt()), patience()
            if not await context.timer.ends_within(seconds, halted, self._is_excused):
                raise self._stuck("The workers did not halt", seconds)
            furthest = max(reached.step for reached in halted.result())
            running = ask_all(messages.Advance(furthest, leaves_loop=False, saved=saved))
            # A step that fails would leave the first call with the reason, and the second stuck.
            calls = ignore_errors(asyncio.gather(calls, running))
            calls.add_done_callback(lambda _: changed.set())
            await wait(calls)
        calls.result()
        first, answers = running.result()[0], zip(workers, running.result(), strict=True)
        tallies = {worker.host.number: one.tally for worker, one in answers if one.tally}
        if divergence := find_divergence(tallies, at_rest=True):
            raise Failed(divergence)
        self.step, self.stop, self.is_advancing = first.step, first.stop, False
        self.holds_state = first.stop is not Stop.IN_COMMIT
        self.wants_checkpoint = first.wants_checkpoint
        if self._interruption:
            raise Failed(self._interruption)

    async def run_to_input(self, seconds: float) -> None:
        """Has a script tell of the next step's input. Its workers are of no use afterwards."""
        self.holds_state, request = False, messages.Advance(self.step + 1, Stop.AT_INPUT)
        answers = [self.ask(worker, request) for worker in self.on(self.mesh)]
        await self._context.timer.ends_within(seconds, answers[0])

    def _is_excused(self) -> bool:
        """Whether the time of a wait for steps is being spent in the user's functions."""
        is_strict = self._context.options.step_timeout or self._interruption
        is_no_step = not self._interruption and self.is_outside_steps()
        return is_no_step or (self.in_a_function() and not is_strict)

    def _stuck(self, what: str, seconds: float) -> Failed:
        return Failed(self._interruption or Failure(Cause.STUCK, f"{what} within {seconds:g} s"))
