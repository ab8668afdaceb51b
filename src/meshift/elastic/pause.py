"""The time for which training stands still, and what it went on."""

import time
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Pause:
    """Each `spent` gives the time since the one before to a part, so the parts add up.

    Attributes:
        reason: As in a `remesh` event.
        mesh: The mesh that training last ran on.
        reached: The step that would have been next.
    """

    reason: str
    mesh: str
    reached: int
    since: float = field(default_factory=time.monotonic)
    parts: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("detect_s", "world_s", "move_s", "compile_s"), 0.0)
    )

    def spent(self, part: str) -> None:
        now = time.monotonic()
        self.parts[part] += now - self.since
        self.since = now

    def event(self, step: int, mesh: str, hosts: int, source: str) -> dict[str, Any]:
        return {
            "step": step,
            "from": self.mesh,
            "to": mesh,
            "reason": self.reason,
            "hosts": hosts,
            "source": source,
            "steps_lost": max(0, self.reached - step),
            "pause_s": sum(self.parts.values()),
            **self.parts,
        }
