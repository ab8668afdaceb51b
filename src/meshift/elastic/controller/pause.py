"""The time for which training stands still, and what it went on."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from meshift.elastic.protocol.callbacks import do_nothing
from meshift.elastic.protocol.clock import Clock
from meshift.runs.events import Reason, Remesh, Source

Part = Literal["detect_s", "world_s", "move_s", "compile_s"]


class Pause:
    """Each `spent` gives the time since the one before to a part, so the parts add up.

    Args:
        mesh: The mesh that training last ran on.
        reached: The step that would have been next.
        ago: How long training has stood still already.

    Attributes:
        on_end: Gets its event.
    """

    def __init__(
        self, clock: Clock, reason: Reason, mesh: str, reached: int, ago: float = 0.0
    ) -> None:
        self.reason, self._clock, self._mesh, self._reached = reason, clock, mesh, reached
        self._since = clock.now() - ago
        self._parts: dict[str, Any] = {}
        self._awaited: Part = "world_s"
        self.on_end: Callable[[Remesh], object] = do_nothing

    def spent(self, part: Part, ago: float = 0.0) -> None:
        until = max(self._since, self._clock.now() - ago)
        self._parts[part] = self._parts.get(part, 0.0) + until - self._since
        self._since, self._awaited = until, "world_s"

    async def wait(self, part: Part, work: Awaitable[object]) -> None:
        self._awaited = part
        await work
        self.spent(part)

    def cut_short(self, ago: float) -> None:
        """A world failed as it formed, through a host that has been silent for so long."""
        self.spent(self._awaited, ago)

    def event(self, step: int, mesh: str, hosts: int, source: Source, **cost: Any) -> Remesh:
        return Remesh(
            step=step,
            from_=self._mesh,
            to=mesh,
            reason=self.reason,
            hosts=hosts,
            source=source,
            steps_lost=max(0, self._reached - step),
            pause_s=sum(self._parts.values()),
            **self._parts,
            **cost,
        )
