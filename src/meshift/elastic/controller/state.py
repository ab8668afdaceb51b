"""What every part of the controller is given, and what outlives a generation."""

import asyncio
import enum
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from meshift.elastic.controller.pause import Pause
from meshift.elastic.controller.timer import Deadlines, Timer
from meshift.elastic.job import Options
from meshift.elastic.protocol.callbacks import do_nothing
from meshift.elastic.protocol.clock import Clock
from meshift.elastic.protocol.failure import Cause, Failure
from meshift.runs.events import CalledOnce, Event, Warned


class Context:
    """The options, the clock and the log, which every part of the controller needs.

    Attributes:
        changed: Set whenever something happens that a wait may be for.
        serials: Numbers that no controller of another term gives.
        share_handover: Gives the keepers what the next leader would need.
    """

    def __init__(
        self,
        options: Options,
        clock: Clock,
        log: Callable[[Event], object],
        deadlines: Deadlines,
        term: int = 0,
    ) -> None:
        self.options, self.clock, self.log, self.deadlines = options, clock, log, deadlines
        self.timer = Timer(clock, deadlines.tick)
        self.changed = asyncio.Event()
        self.serials = itertools.count(term << 32)
        self.share_handover: Callable[[], object] = do_nothing
        self._said: set[str] = set()

    def warn(self, message: str) -> None:
        self.log(Warned(message=message))

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.warn(message)

    async def changes_within(self, seconds: float) -> bool:
        stirred = asyncio.ensure_future(self.changed.wait())
        try:
            return await self.timer.ends_within(seconds, stirred)
        finally:
            stirred.cancel()

    async def until(self, holds: Callable[[], object]) -> None:
        """For what has no deadline of its own, as it ends with the generation or the job."""
        while not holds():
            await self.clock.sleep(self.deadlines.tick / 2)


class JobPhase(enum.Enum):
    GATHERING = enum.auto()
    """Seeing which hosts there are."""
    WAITING = enum.auto()
    """There are too few, and the state is saved."""
    FORMING = enum.auto()
    """Making a world of them, and giving it the state."""
    TRAINING = enum.auto()
    RECOVERING = enum.auto()
    """Finding out why the world ended."""
    ENDING = enum.auto()
    """Saving the state, before an error."""


@dataclass
class JobState:
    """Where a job stands.

    Attributes:
        reached: The step after the last one that was logged.
        furthest: The same before any recovery went back.
        once_done: The step and number of the last call under `job.once` that has run.
        evaluated: The steps that have an `eval` event.
        members: The hosts that training last ran on.
        platform: That of their devices.
        devices: How many devices the world of the last step had.
        longest_step_s: The longest that any step took.
        stopping: What asked the job to stop, such as the name of a signal.
        error: What ended the watch over the hosts, and so ends the job.
        pause: Since training last ran, if it is to go on.
        aborts: How generations have ended since the job last got past the end of one.
        aborted_at: The step at which the last of those ended.
        suspects: When hosts last had a fault of a device for which they were not blamed.
        too_few: A number of hosts that could not hold the job.
        evens_out: Whether the back end has failed on hosts with different numbers of devices.
        takes_fewer: Whether the first world no longer waits for more than `min_hosts`.
        join_failed: Whether newcomers have failed to join since the last step.
        intact: Whether the last world ended with no worker missing or stuck.
        divergence: How the hosts parted ways, while the job runs up to that step again to save it.
    """

    reached: int
    evaluated: set[int]
    phase: JobPhase = JobPhase.GATHERING
    furthest: int = 0
    once_done: tuple[int, int] = (0, 0)
    losses: dict[int, float] = field(default_factory=dict)
    members: tuple[int, ...] = ()
    platform: str = ""
    devices: int = 0
    longest_step_s: float = 0.0
    stopping: str = ""
    error: BaseException | None = None
    pause: Pause | None = None
    aborts: list[Cause] = field(default_factory=list)
    aborted_at: int = 0
    suspects: dict[int, float] = field(default_factory=dict)
    too_few: int = 0
    evens_out: bool = False
    takes_fewer: bool = False
    join_failed: bool = False
    intact: bool = False
    divergence: Failure | None = None

    def inherit(self, past: Iterable[Event]) -> None:
        """Takes from the log what stays done even if the job goes back."""
        for event in past:
            if isinstance(event, CalledOnce):
                self.once_done = event.step, event.number
