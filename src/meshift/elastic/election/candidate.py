"""One command of a job that any host may lead: it follows a leader, or becomes it.

It touches no clock, socket or store but through its Site, so the simulation runs it too.
"""

import asyncio
import functools
from collections.abc import Callable

from meshift.elastic.election.leader_term import LastWord, LeaderTerm
from meshift.elastic.election.site import Reach, Site
from meshift.elastic.job import Result, Stopped, TrainingError
from meshift.elastic.keeper.keeper import Keeper
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.clock import Clock
from meshift.elastic.protocol.futures import ignore_errors
from meshift.elastic.protocol.link import Link
from meshift.errors import InputError
from meshift.runs.events import Outcome
from meshift.runs.terms import TermRecord

_FIRST_POLL_SECONDS = 0.02
# For how many of its heartbeats a newcomer tries to reach a leader.
_REACH_PATIENCE = 12
_MOST_ASKED = 9


class Candidate:
    """`goal` stands for what the command is to reach, and `say` tells its user something."""

    def __init__(
        self,
        keeper: Keeper,
        site: Site,
        clock: Clock,
        timeout: float,
        goal: str,
        say: Callable[[str], object],
        vouched_timeout: float | None = None,
    ) -> None:
        self._keeper, self._site, self._clock = keeper, site, clock
        self._timeout, self._goal, self._say = timeout, goal, say
        # The last record read, and since when it has been the same with the store at hand.
        self._record: TermRecord | None = None
        self._still_since: float | None = None
        self._followed, self._vouched_timeout = 0, vouched_timeout
        self._given_up: TermRecord | None = None
        self._heard_at = self._abstains_until = 0.0
        self._first_beats: dict[int, int] = {}
        self._main: asyncio.Task[Result] | None = None

    def stop(self, cause: str, seconds: float = 0.0) -> None:
        """Has this host leave the job. The last to leave stops it, with the state saved."""
        self._keeper.give_notice(cause, seconds)

    def abandon(self, cause: str) -> None:
        self._keeper.give_notice(cause)
        if self._main:
            self._main.cancel()

    async def run(self) -> Result:
        self._main = asyncio.create_task(self._take_part())
        try:
            return await self._main
        except asyncio.CancelledError:
            raise Stopped(f"Stopped by {self._keeper.hello.notice}.") from None
        finally:
            await self._keeper.close()

    async def _take_part(self) -> Result:
        clock, pause = self._clock, _FIRST_POLL_SECONDS
        self._heard_at = clock.now()
        while True:
            record = await self._look()
            if record and record.outcome and (result := self._ended(record)):
                return result
            if (notice := self._keeper.hello.notice) and not self._followed:
                raise Stopped(f"Stopped by {notice} before this machine joined the job.")
            line: Link | Reach = Reach.REFUSED
            if record and record == self._given_up:
                line = Reach.SILENT
            elif record and not record.outcome and not record.resigned:
                line = await self._site.dial(record.controller)
            if record and not isinstance(line, Reach):
                if result := self._parted(await self._follow(record.number, line)):
                    return result
                pause = _FIRST_POLL_SECONDS
            elif self._is_vacant(line) and await self._may_lead():
                if result := await self._lead(silent=line is Reach.SILENT):
                    return result
            elif record and not self._followed:
                self._check_reach(record, line)
            await clock.sleep(pause)
            pause = min(1.5 * pause, self._timeout / 8, 2.0)

    async def _look(self) -> TermRecord | None:
        """The latest term, or while the store is away, the last that was seen."""
        try:
            record = await self._clock.in_thread(self._site.terms.latest)
        except OSError:
            self._still_since = None
            return self._record
        if record != self._record or self._still_since is None:
            self._record, self._still_since = record, self._clock.now()
        return record

    def _is_vacant(self, reach: Link | Reach) -> bool:
        record, since = self._record, self._still_since
        if since is None:
            return False
        if record is None or record.outcome or record.resigned or record == self._given_up:
            return True
        # To a host that never reached this leader, a refusal may come from a wrong address.
        is_gone = reach is Reach.REFUSED and self._followed == record.number
        return is_gone or self._clock.now() - since > self._timeout

    def _check_reach(self, record: TermRecord, reach: Link | Reach) -> None:
        """Only a heartbeat that goes on shows that the fault is not the leader's death."""
        beats = record.beat - self._first_beats.setdefault(record.number, record.beat)
        if beats > 0 and reach is Reach.STRANGER:
            raise InputError(
                "The running job has another secret. Give every machine the same MESHIFT_SECRET."
            )
        if beats > _REACH_PATIENCE:
            name, port = record.controller
            raise InputError(
                f"The job's leader lives, and this machine cannot reach it at {name}, port {port}."
                " Give each machine an --address that the others can reach."
            )

    async def _may_lead(self) -> bool:
        """Hosts that may hold the state go first, so that no stranger's flags replace theirs."""
        record = self._record
        if self._clock.now() < self._abstains_until:
            return False
        if not record or record.outcome or self._keeper.hello.address in record.successors:
            return True
        # One answer settles it, so a few are called before all the rest.
        for some in (record.successors[:_MOST_ASKED], record.successors[_MOST_ASKED:]):
            if {Reach.ANSWERS, Reach.STRANGER} & {
                *await asyncio.gather(*map(self._site.probe, some))
            }:
                return False
        return True

    def _ended(self, record: TermRecord) -> Result | None:
        """What the end of a job means to this command: its result, or None to resume the run."""
        if record.outcome is Outcome.FINISHED and record.goal == self._goal:
            if not self._followed:
                self._say("The run is finished already.")
            return Result({}, record.mesh)
        if self._followed and record.outcome is not Outcome.FINISHED:
            raise (Stopped if record.outcome is Outcome.STOPPED else TrainingError)(record.message)
        return None

    def _parted(self, last_word: LastWord) -> Result | None:
        if last_word and last_word.failure:
            raise last_word.failure.error()
        return Result({}, last_word.mesh) if isinstance(last_word, messages.EndJob) else None

    async def _follow(self, term: int, link: Link) -> LastWord:
        async def watch() -> None:
            """Asks the store nothing while the leader speaks."""
            quick = self._vouched_timeout
            while True:
                await self._clock.sleep(quick / 10 if quick else self._timeout / 8)
                if self._keeper.silence > (0.3 * quick if quick else self._timeout / 4):
                    record = await self._look()
                    if quick and record and await self._is_lost(term, record, 0.6 * quick):
                        return self._keeper.hang_up()

        self._followed, watching = term, ignore_errors(asyncio.create_task(watch()))
        try:
            return await self._keeper.serve(link)
        finally:
            watching.cancel()
            self._heard_at = self._clock.now() - self._keeper.silence

    async def _is_lost(self, term: int, record: TermRecord, seconds: float) -> bool:
        """Whether the leader neither speaks, answers nor writes, while most hosts answer."""
        if record.keeper == self._keeper.hello.address:
            return False
        if record.number > term:
            return True
        # Each host asks others, as a burst may have taken most of any one sample.
        stride, own = 1 + len(record.successors) // _MOST_ASKED, self._keeper.hello.host or 0
        asked = record.successors[own % stride :: stride]
        probes = {
            one: asyncio.ensure_future(self._site.probe(one)) for one in (record.keeper, *asked)
        }
        try:
            await self._clock.sleep(seconds)
            answered = {
                at for at, one in probes.items() if one.done() and one.result() is Reach.ANSWERS
            }
        finally:
            for probe in probes.values():
                probe.cancel()
        if (
            self._keeper.silence <= seconds
            or record.keeper in answered
            or 2 * len(answered) <= len(asked)
        ):
            return False
        if await self._look() == record and self._still_since is not None:
            self._given_up = record
        return record == self._given_up

    async def _lead(self, *, silent: bool) -> Result | None:
        own_term = LeaderTerm(self._keeper, self._site, self._clock, self._timeout, self._record)
        own_term.silence = self._clock.now() - self._heard_at if silent else 0.0
        if self._vouched_timeout:  # More often than `_is_lost` looks.
            own_term.renew_s = 0.4 * self._vouched_timeout
        result = await own_term.run(self._goal, functools.partial(self._follow, own_term.number))
        if self._main and self._main.cancelling():
            raise asyncio.CancelledError  # The controller took that for the end of its term.
        if own_term.is_won:
            self._abstains_until = self._clock.now() + self._timeout
        return result or self._parted(own_term.dismissal)
