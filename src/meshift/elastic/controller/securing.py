"""Writes a checkpoint early, in any phase of the job, when hosts have notice or have been lost."""

from dataclasses import dataclass

from meshift.elastic.controller.checkpointing import Checkpointing
from meshift.elastic.controller.roster import Roster
from meshift.elastic.controller.snapshots import Snapshots
from meshift.elastic.controller.state import Context, JobPhase, JobState


@dataclass
class Securing:
    context: Context
    roster: Roster
    state: JobState
    snapshots: Snapshots
    checkpointing: Checkpointing

    def _reclaimed(self) -> set[int]:
        return {number for number, host in self.roster.hosts.items() if host.is_reclaimed}

    def _is_doomed(self) -> bool:
        """Whether the newest state would go with the hosts that have notice."""
        newest, going = self.checkpointing.newest, self._reclaimed()
        return bool(going) and newest(self.roster.keepers().keys() - going).step < newest().step

    def _is_exposed(self) -> bool:
        """Whether the newest snapshot has lost hosts, and has not been spread anew or saved."""
        stored = self.snapshots.catalog.best()
        if not stored or not self.checkpointing.is_timed:
            return False
        has_lost = not self.roster.keepers().keys() >= set(stored.holding.snapshot.hosts)
        return has_lost and self.checkpointing.lacks(stored.step)

    async def before_world(self) -> None:
        """The wait is short: where the disk is slow, a new world may secure the state sooner."""
        if self._is_doomed():
            self.checkpointing.secure()
            await self.checkpointing.settle(self.context.deadlines.secure)

    async def watch(self) -> None:
        context, roster, checkpointing = self.context, self.roster, self.checkpointing
        seen, waited = (0, 0), 0.0
        is_alert = False
        while True:
            await context.clock.sleep(context.deadlines.tick)
            if seen != (now := (roster.losses, len(self.state.members))):
                # One host has no other to hold its state.
                is_alone = len(roster.hosts) == 1 < len(self.state.members)
                checkpointing.interval.is_urgent |= is_alone
                seen, is_alert = now, True
            is_doomed, is_alert = self._is_doomed(), is_alert and self._is_exposed()
            waited = waited + context.deadlines.tick if is_doomed or is_alert else 0.0
            if (
                waited
                and self.state.phase is not JobPhase.ENDING
                and self._is_time(waited, is_doomed)
            ):
                checkpointing.secure()

    def _is_time(self, waited: float, is_doomed: bool) -> bool:
        state = self.state
        if is_doomed and state.phase is not JobPhase.TRAINING:
            return True
        # A newer snapshot follows the step under way, and its write should not have to queue.
        is_near = is_doomed and not state.pause
        wait = self.checkpointing.interval.write_s if is_near else 0.0
        return waited > self.context.deadlines.exposed and max(waited, state.longest_step_s) > wait
