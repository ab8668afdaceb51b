"""A trace's own time, which jumps ahead of the simulator's where the job only trains."""

import heapq
import math

from tests.elastic.simulation import clock

_LOOK_S = 0.5


class TraceClock:
    """Heartbeats and deadlines keep the simulator's time, and so notice no jump."""

    def __init__(self):
        self.ahead, self._ends = 0.0, []

    def now(self):
        return clock.now() + self.ahead

    async def sleep(self, seconds):
        heapq.heappush(self._ends, end := self.now() + seconds)
        while (left := end - self.now()) > 1e-6:
            await clock.sleep(min(left, _LOOK_S))

    def next_end(self):
        """When the next sleep is over."""
        while self._ends and self._ends[0] < self.now():
            heapq.heappop(self._ends)
        return self._ends[0] if self._ends else math.inf

    def jump_towards(self, then):
        """Stops so early that every sleeper wakes in time. Gives the seconds that it skipped."""
        seconds = max(0.0, min(then, self.next_end()) - _LOOK_S - self.now())
        self.ahead += seconds
        return seconds
