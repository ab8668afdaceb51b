"""The term of a leader that nobody runs against: it simply wins, and the job ends with it."""

from collections.abc import Callable

from meshift.elastic.controller.roster import Host, Roster
from meshift.elastic.protocol.callbacks import never


class FixedTerm:
    """Has no record in the run's folder, whose lock alone keeps a second leader out."""

    number, continues, has_left = 0, False, False

    def __init__(self, roster: Roster, is_fenced: Callable[[], bool] = never) -> None:
        self.admit, self._is_fenced = roster.admit, is_fenced

    @property
    def is_fenced(self) -> bool:
        return self._is_fenced()

    def is_own(self, host: Host) -> bool:
        return False

    async def take_over(self) -> int:
        return -1

    def should_yield(self, too_few: bool) -> bool:
        return False

    async def begin(self) -> None: ...
    def share_steps(self) -> None: ...
    async def step_down(self) -> None: ...
    async def look_for_successor(self) -> None: ...
    async def confirm(self) -> None: ...
    def abandon(self) -> None: ...
