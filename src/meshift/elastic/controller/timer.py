"""The controller's deadlines."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from meshift.elastic.protocol.callbacks import never
from meshift.elastic.protocol.clock import Clock
from meshift.elastic.protocol.failure import Cause, Failed, Failure
from meshift.elastic.protocol.futures import ignore_errors

T = TypeVar("T")


@dataclass(frozen=True)
class Deadlines:
    """In seconds. docs/failures.md says what follows when each one passes."""

    tick: float = 0.1
    start: float = 600.0
    connect: float = 330.0
    compile: float = 3600.0
    move: float = 600.0
    slowest_bytes_per_s: float = 5e6
    step: float = 600.0
    step_factor: float = 20.0
    other_faults: float = 2.0
    late_notice: float = 1.0
    last_write: float = 5.0
    save_again: float = 60.0
    after_notice: float = 10.0
    exposed: float = 2.0
    secure: float = 5.0
    after_stop: float = 30.0
    farewell: float = 5.0

    def moving(self, size: int) -> float:
        return self.move + size / self.slowest_bytes_per_s


@dataclass(eq=False)
class _Wait:
    seconds: float
    excused: Callable[[], bool]
    passed: float = 0.0


class Timer:
    """Counts time in its own ticks, so none passes while the controller is starved or suspended."""

    def __init__(self, clock: Clock, tick: float) -> None:
        self._clock, self._tick = clock, tick
        self._waits: dict[asyncio.Future[None], _Wait] = {}

    async def run(self) -> None:
        while True:
            await self._clock.sleep(self._tick)
            for alarm, wait in self._waits.items():
                wait.passed = 0.0 if wait.excused() else wait.passed + self._tick
                if wait.passed > wait.seconds and not alarm.done():
                    alarm.set_result(None)

    async def ends_within(
        self, seconds: float, work: "asyncio.Future[T]", excused: Callable[[], bool] = never
    ) -> bool:
        """Waits for work, and leaves it running. Time starts over whenever `excused()` holds."""
        alarm: asyncio.Future[None] = work.get_loop().create_future()

        def ring(_: object) -> None:
            if not alarm.done():
                alarm.set_result(None)

        self._waits[alarm] = _Wait(seconds, excused)
        work.add_done_callback(ring)
        try:
            await alarm
        finally:
            work.remove_done_callback(ring)
            del self._waits[alarm]
        return work.done()

    async def within(
        self, seconds: float, work: Awaitable[T], what: str, excused: Callable[[], bool] = never
    ) -> T:
        """What the work gives, or else Failed with the words "`what` within so many seconds"."""
        future = ignore_errors(asyncio.ensure_future(work))
        try:
            if await self.ends_within(seconds, future, excused):
                return future.result()
        finally:
            future.cancel()
        raise Failed(Failure(Cause.STUCK, f"{what} within {seconds:g} s"))
