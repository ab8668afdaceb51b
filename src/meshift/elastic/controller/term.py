"""What a controller needs of its term as the leader. `elastic/election` has the two kinds."""

from collections.abc import Coroutine
from typing import Any, Protocol

from meshift.elastic.controller.roster import Host
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.link import Peer


class Term(Protocol):
    """A method that finds the term over, and the job not, raises what is no Exception."""

    continues: bool
    """Whether an earlier leader had the job under way, so that it neither starts nor resumes."""

    @property
    def is_fenced(self) -> bool:
        """Whether another leader has taken the run's folder."""

    @property
    def has_left(self) -> bool:
        """Whether the leader's own host has been let go."""

    def is_own(self, host: Host) -> bool:
        """Whether the term ends when this host leaves."""

    def begin(self) -> Coroutine[Any, Any, None]:
        """Starts the term, and returns the work that lasts for all of it."""

    def admit(self, hello: messages.Hello, keeper: Peer) -> None: ...

    async def take_over(self) -> int:
        """Takes up the last leader's work, if the job `continues`. Returns the last generation."""

    def share_steps(self) -> None:
        """Leaves the compiled steps with the keepers for whoever leads next."""

    def should_yield(self, too_few: bool) -> bool: ...
    async def step_down(self) -> None: ...

    async def look_for_successor(self) -> None:
        """Returns only if the store shows no later term, or cannot be asked."""

    async def confirm(self) -> None:
        """Returns only if the job is still this leader's to end."""

    def abandon(self) -> None:
        """Returns only if no other leader can go on with the job."""
