"""How often to take snapshots, so that they and the steps that run again cost least together."""

import collections
import itertools
import math
import statistics
from collections.abc import Sequence

from meshift.elastic.protocol.clock import Clock
from meshift.runs.events import Departure, Event, HostLost, Start

# A job counts on one failure in this time, until its own record outweighs that.
_FIRST_GUESS_SECONDS = 300.0
# A snapshot without copies outlives no host, and only serves when a step fails.
_LONE_SHARE = 0.01
_UNPLANNED = (Departure.DIED, Departure.SILENT, Departure.DEVICE)


def best_period(cost_s: float, step_s: float, between_failures_s: float) -> float:
    """The first step to end after so many seconds of training is the best one for a snapshot.

    With n steps between snapshots, the share that is wasted is
    cost / (n * step) + (n + 1) * step / (2 * between_failures). One more step stops paying once
    n * (n + 1) * step**2 reaches 2 * cost * between_failures.
    """
    return math.sqrt(2 * cost_s * between_failures_s + step_s**2 / 4) - step_s / 2


class SnapshotInterval:
    """What snapshots cost and how often the job fails, since the start of its `past`.

    Attributes:
        failures: How many times a world has ended without notice.
        step_s: How long the last step took.
    """

    def __init__(self, clock: Clock, past: Sequence[Event]) -> None:
        pairs = itertools.pairwise(past)
        ran = sum(max(0.0, b.time - a.time) for a, b in pairs if not isinstance(b, Start))
        self._clock, self._began, self.step_s = clock, clock.now() - ran, 0.0
        self.failures = sum(isinstance(e, HostLost) and e.cause in _UNPLANNED for e in past)
        self._costs: collections.deque[float] = collections.deque(maxlen=3)

    def paid(self, cost_s: float) -> None:
        self._costs.append(cost_s)

    def period(self, *, copied: bool) -> float:
        """How long to train after a snapshot. Until a cost is known, that is one step."""
        cost_s = statistics.median_low(self._costs or [0.0])
        if not copied:
            return cost_s / _LONE_SHARE
        watched = self._clock.now() - self._began + _FIRST_GUESS_SECONDS
        return best_period(cost_s, self.step_s, watched / (self.failures + 1))
