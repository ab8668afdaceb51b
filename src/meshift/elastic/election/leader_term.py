"""One host's term as the leader, from its claim to its last word in the run's folder."""

import asyncio
import contextlib
import functools
import math
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from meshift.elastic.controller.controller import Controller
from meshift.elastic.election.site import Reach, Site, TermOver
from meshift.elastic.election.succession import Succession, WonTerm
from meshift.elastic.job import Result, Stopped
from meshift.elastic.keeper.keeper import Keeper
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.clock import Clock
from meshift.elastic.protocol.futures import ignore_errors, shielded
from meshift.elastic.protocol.link import Link
from meshift.errors import InputError, MeshiftError
from meshift.runs.events import Outcome
from meshift.runs.terms import TermRecord

LastWord = messages.EndJob | messages.Dismiss | None


class LeaderTerm:
    """The term after `before`, if this host wins it.

    Attributes:
        is_won: Whether it did.
        renew_s: The most time between two of its heartbeats in the store.
        dismissal: What its own host was told, if the term ended with that leaving.
    """

    def __init__(
        self, keeper: Keeper, site: Site, clock: Clock, timeout: float, before: TermRecord | None
    ) -> None:
        self._keeper, self._site, self._clock, self._timeout = keeper, site, clock, timeout
        self._before, self.number = before, before.number + 1 if before else 1
        self._goes_on = goes_on = before if before and not before.outcome else None
        self._is_successor = bool(goes_on and keeper.hello.address in goes_on.successors)
        self._handover = keeper.handover if self._is_successor else None
        self._predecessor = goes_on.keeper if goes_on and not goes_on.resigned else None
        self.silence, self.is_won, self.renew_s = 0.0, False, math.inf
        self.dismissal: messages.Dismiss | None = None
        self._succession: Succession | None = None
        self._writing: asyncio.Future[None] | None = None
        self._term: WonTerm
        self._record: TermRecord

    async def run(self, goal: str, follow: Callable[[Link], Awaitable[LastWord]]) -> Result | None:
        """The job's result, or None if the claim is lost or the term ends before the job."""
        terms, own = self._site.terms, self._keeper.hello.address
        successors = self._goes_on.successors if self._goes_on and self._is_successor else (own,)
        renewing = None
        try:
            async with self._site.leader() as leader:
                last_leader = (self._handover, self._predecessor, self.silence)
                self._term = WonTerm(self.number, self._keeper, self._site, leader, *last_leader)
                self._record = TermRecord(
                    number=self.number,
                    controller=leader.address,
                    keeper=own,
                    successors=successors,
                    goal=goal,
                )
                self.is_won = await self._clock.in_thread(lambda: terms.claim(self._record))
                if self.is_won:
                    renewing = asyncio.create_task(self._keep_renewing())
                    return await self._lead(follow)
        except (TermOver, OSError):
            pass
        finally:
            if renewing:
                # Only now that the folder is free may another host learn that the term is over.
                renewing.cancel()
                await asyncio.wait([renewing, *filter(None, [self._writing])])
                last = replace(self._renewed(), resigned=True)
                with contextlib.suppress(OSError):
                    await self._clock.in_thread(lambda: terms.renew(last))
        return None

    def _begin(self, job: Controller) -> Succession:
        parts = (job.roster, job.state, job.schedule, job.snapshots, job.checkpointing)
        self._succession = Succession(self._term, job.past, job.context, *parts)
        return self._succession

    async def _lead(self, follow: Callable[[Link], Awaitable[LastWord]]) -> Result:
        try:
            job = await self._term.leader.open(
                self.number, self._begin, takes_over=bool(self._goes_on)
            )
        except InputError:
            # A command that the run refuses must not hide how the run ended.
            if self._before and self._before.outcome:
                self._record = replace(self._before, number=self.number)
            raise
        following = ignore_errors(asyncio.create_task(self._keep_following(follow)))
        try:
            result = await job.run()
        except TermOver:
            if self._succession and self._succession.has_left:
                await asyncio.wait([following], timeout=self._timeout)
            raise
        except MeshiftError as error:
            outcome = Outcome.STOPPED if isinstance(error, Stopped) else Outcome.FAILED
            self._record = replace(self._record, outcome=outcome, message=str(error))
            raise
        finally:
            following.cancel()
        self._record = replace(self._record, outcome=Outcome.FINISHED, mesh=result.mesh)
        return result

    async def _keep_following(self, follow: Callable[[Link], Awaitable[LastWord]]) -> None:
        """The leader's host is a host like any other."""
        while True:
            line = await self._site.dial(self._record.controller)
            if last_word := None if isinstance(line, Reach) else await follow(line):
                self.dismissal = last_word if isinstance(last_word, messages.Dismiss) else None
                return
            await self._clock.sleep(self._timeout / 8)

    def _renewed(self) -> TermRecord:
        succession = self._succession
        successors = tuple(succession.successors) if succession else self._record.successors
        self._record = replace(self._record, beat=self._record.beat + 1, successors=successors)
        return self._record

    async def _keep_renewing(self) -> None:
        """A store that is away changes nothing: those who reach the leader do not ask it."""
        clock, terms = self._clock, self._site.terms
        while True:
            # Google Cloud Storage takes one write a second for an object.
            await clock.sleep(max(1.0, min(self._timeout / 4, self.renew_s)))
            with contextlib.suppress(OSError):
                write = functools.partial(terms.renew, self._renewed())
                self._writing = ignore_errors(clock.in_thread(write))
                await shielded(self._writing)
                look = functools.partial(terms.has_successor, self.number)
                self._term.has_successor = await clock.in_thread(look)
