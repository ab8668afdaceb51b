"""An elected leader's term, as its controller sees it: from one leader to the next."""

import asyncio
import contextlib
import functools
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import msgspec

from meshift.elastic.controller.checkpointing import Checkpointing
from meshift.elastic.controller.mesh_schedule import MeshSchedule
from meshift.elastic.controller.pause import Pause
from meshift.elastic.controller.roster import Host, HostPhase, Roster
from meshift.elastic.controller.snapshots import Snapshots
from meshift.elastic.controller.state import Context, JobState
from meshift.elastic.election.site import Leader, Reach, Site, TermOver
from meshift.elastic.keeper.keeper import Keeper
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.callbacks import do_nothing
from meshift.elastic.protocol.failure import Cause, Failed, Failure
from meshift.elastic.protocol.futures import ignore_errors
from meshift.elastic.protocol.link import Peer
from meshift.errors import InputError, listing
from meshift.notation import counted
from meshift.runs import events
from meshift.runs.events import (
    Departure,
    Event,
    Reason,
)
from meshift.transfer.wire import Address

# A run that has begun before waits this many `host_timeout`s for all its hosts to come back.
_RETURN_PATIENCE = 3
_REACH_TRIES = 3
_SPARE_ANSWER_SECONDS = 0.25
_UNPLANNED = (Departure.DIED, Departure.SILENT)


@dataclass
class WonTerm:
    """What a host brings to the term that it has won.

    Attributes:
        handover: The last leader's, if this host was with it and the job is under way.
        predecessor: The keeper of the last leader, which is gone.
        silence: How long that had been silent; 0 if its end was seen.
        has_successor: Whether the next term is known to have begun.
    """

    number: int
    keeper: Keeper
    site: Site
    leader: Leader
    handover: messages.HandoverState | None
    predecessor: Address | None
    silence: float
    has_successor: bool = False


class Succession:
    """Admits hosts that come by themselves, and rebuilds the job's state from what they hold.

    Attributes:
        successors: Where the hosts are that may hold the state, should the term end now.
    """

    def __init__(
        self,
        term: WonTerm,
        past: Sequence[Event],
        context: Context,
        roster: Roster,
        state: JobState,
        schedule: MeshSchedule,
        snapshots: Snapshots,
        checkpointing: Checkpointing,
    ) -> None:
        self._term, self._past, self._context, self._roster = term, past, context, roster
        self._state, self._schedule = state, schedule
        self._snapshots, self._checkpointing = snapshots, checkpointing
        self.continues = bool(term.handover and term.handover.members)
        self._handover = term.handover if self.continues else None
        self._held: dict[int, tuple[messages.HeldSnapshot, ...]] | None = (
            {} if self.continues else None
        )
        self._log, self._is_open = context.log, asyncio.Event()
        self._news: list[Event] = []
        self._tasks: list[asyncio.Future[None]] = []
        self._known: dict[Address, Host] = {}
        self._own: Host | None = None
        self._members: dict[int, Address] = {}
        context.share_handover = lambda: roster.tell_all(self._handover_state())

    def share_steps(self) -> None:
        steps = self._schedule.catalog.spare_steps()
        compiled = tuple(step.compiled for step in steps)
        for host in self._roster.hosts.values():
            if host.keeper:
                held, host.steps = set(map(id, host.steps)), compiled
                for step in (step for step in steps if id(step.compiled) not in held):
                    host.keeper.send(step)

    @property
    def is_fenced(self) -> bool:
        return self._term.has_successor or self._term.leader.log.is_fenced

    @property
    def successors(self) -> list[Address]:
        expected = (host.address for host in self._roster.hosts.values())
        return sorted({self._term.keeper.hello.address, *self._members.values(), *expected})

    @property
    def has_left(self) -> bool:
        own = self._own
        return bool(own and own.phase is HostPhase.GONE and own.departure not in _UNPLANNED)

    def begin(self) -> Coroutine[Any, Any, None]:
        if self._handover:
            # Until every host is heard, the log may yet gain the last leader's events.
            self._context.log = self._news.append
            self._inherit(self._handover)
            if (gone := self._known.get(self._term.predecessor or ("", 0))) and not self.is_own(
                gone
            ):
                self._roster.drop(gone, Departure.SILENT if self._term.silence else Departure.DIED)
        else:
            self._announce()
        return self._keep_beating()

    def is_own(self, host: Host) -> bool:
        return host.address == self._term.keeper.hello.address

    def _announce(self) -> None:
        term, roster, log = self._term, self._roster, self._log
        self._context.log = log
        roster.next_number = max(roster.next_number, events.next_host_number(self._past))
        own = self._known.get(term.keeper.hello.address)
        if not own or own.phase is HostPhase.GONE:
            own = self._expect(None, term.keeper.hello.address)
        self._own = own
        log(events.Leader(term=term.number, host=own.number, address=term.keeper.hello.address[0]))
        logged = _hosts_up(self._past) if self.continues else set()
        causes = {e.host: e.cause for e in self._news if isinstance(e, events.HostLost)}
        for number in sorted(logged - roster.hosts.keys()):
            log(events.HostLost(host=number, cause=causes.get(number, Departure.DIED)))
        for event in self._news:
            if isinstance(event, events.HostUp) and event.host in roster.hosts.keys() - logged:
                log(event)
        self._is_open.set()

    async def _keep_beating(self) -> None:
        context, waited = self._context, 0.0
        timeout = context.options.host_timeout
        # Hosts that went before the first step are lost, like any others.
        has_begun = bool(self._past) or self._term.handover is not None
        while True:
            self._roster.tell_all(messages.Beat())
            await context.clock.sleep(pause := min(timeout / 8, 1.0))
            waited += pause
            is_late = has_begun and waited > _RETURN_PATIENCE * timeout
            # Only once, as each change starts the deadline for a step anew.
            if is_late and not self._state.members and not self._state.takes_fewer:
                self._state.takes_fewer = True
                context.changed.set()

    def _expect(self, number: int | None, address: Address) -> Host:
        host = self._known[address] = self._roster.expect(number)
        host.address = address
        return host

    def _inherit(self, handover: messages.HandoverState) -> None:
        self._handover = handover
        self._term.leader.log.restore(handover.lines)
        for number, address in handover.keepers.items():
            if address not in self._known and number not in self._roster.hosts:
                self._spawn(self._look_for(self._expect(number, address)))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks = [task for task in self._tasks if not task.done()]
        self._tasks.append(ignore_errors(asyncio.create_task(work)))

    async def _look_for(self, host: Host) -> None:
        if await self._term.site.probe(host.address) is Reach.REFUSED:
            self._roster.drop(host, Departure.DIED)

    async def take_over(self) -> int:
        """Waits until each host of the last leader is here or lost, and takes up its work."""
        if not self.continues:
            return -1
        context, term = self._context, self._term
        began = context.clock.now()
        while self._roster.having(HostPhase.STARTING):
            context.changed.clear()
            await context.changed.wait()
        self._announce()
        handover, held, self._held, state = self._handover, self._held or {}, None, self._state
        assert handover, "Only a job that is under way is taken over."
        state.reached = state.furthest = term.leader.log.reached
        state.members = handover.members
        state.platform, state.devices = handover.platform, handover.devices
        self._snapshots.catalog.inherit(held, state.reached)
        state.inherit(self._past)
        self._checkpointing.interval.inherit(self._past)
        # A leader that resigns has had notice, or is cut off.
        self._checkpointing.interval.is_urgent = not term.predecessor
        self._schedule.inherit(handover)
        self._checkpointing.inputs.inherit(handover.inputs)
        self._schedule.catalog.inherit(term.keeper.spare_steps.values())
        for host in self._roster.hosts.values():
            if host.number in state.members:
                host.steps = tuple(one.compiled for one in term.keeper.spare_steps.values())
        # A spare whose worker is ready steps in at once, but has yet to tell this leader so.
        spares = (host for host in self._roster.usable() if host.number not in state.members)
        if standbys := [host.standby for host in spares if host.standby]:
            await asyncio.wait(standbys, timeout=_SPARE_ANSWER_SECONDS)
        worlds = (event for event in self._past if isinstance(event, events.WorldFormed))
        ago = term.silence + context.clock.now() - began
        state.pause = Pause(context.clock, Reason.HOST_LOST, handover.current, state.reached, ago)
        state.pause.spent("detect_s")
        self._roster.silence = 0.0
        return [-1, *(world.generation for world in worlds)][-1]

    def admit(self, hello: messages.Hello, keeper: Peer) -> None:
        keeper.hear = do_nothing
        self._spawn(self._vet(hello, keeper))

    async def _vet(self, hello: messages.Hello, keeper: Peer) -> None:
        host, (name, port) = self._known.get(hello.address), hello.address
        if not (is_expected := host is not None and host.phase is HostPhase.STARTING):
            await self._is_open.wait()
            host = self._known.get(hello.address)
        why = differences(self._term.keeper.hello.settings, hello.settings)
        try:
            is_reached = why or is_expected or await self._reaches(hello.address, keeper)
        except Failed:
            return keeper.close()  # It is cut off, and will call again.
        if not is_reached:
            why = (
                f"The job cannot reach this machine at {name}, port {port}. Give --address the one"
                " that the others can reach."
            )
        if why:
            self._context.warn(f"A machine at {name} is turned away. {why}")
            keeper.send(messages.Dismiss(Failure(Cause.PROGRAM, why, kind=InputError.__name__)))
        if why or keeper.is_closed or self._roster.is_closed:
            return keeper.close()
        if host and host.keeper:
            # Its line broke, and only its own end has noticed.
            self._roster.drop(host, Departure.SILENT)
        if not host or host.phase is not HostPhase.STARTING:
            host = self._expect(None, hello.address)
        if self.is_own(host):
            self._own = host
        keeper.send(messages.Welcome(host.number))
        is_same = hello.host == host.number
        if self._held is not None and is_same:
            self._held[host.number] = hello.held
            if hello.handover and self._handover and hello.handover.serial > self._handover.serial:
                self._inherit(hello.handover)
        known = msgspec.structs.replace(
            hello, host=host.number, standby=hello.standby if is_same else None
        )
        self._roster.admit(known, keeper)
        if hello.standby is not None and not is_same:
            host.call(messages.Retire(hello.standby))
        if self._held is None:
            keeper.send(self._handover_state())

    async def _reaches(self, address: Address, keeper: Peer) -> bool:
        """An address is wrong only if it keeps failing while the host's own line works."""
        timer, timeout = self._context.timer, self._context.options.host_timeout
        for _ in range(_REACH_TRIES):
            if await self._term.site.probe(address) is Reach.ANSWERS:
                return True
            await timer.within(timeout, keeper.call(messages.Ping()), "No answer")
        return False

    def _handover_state(self) -> messages.HandoverState:
        state, schedule, keepers = self._state, self._schedule, self._roster.keepers()
        if keepers.keys() >= set(state.members):
            self._members = {host: keepers[host] for host in state.members}
        return messages.HandoverState(
            serial=next(self._context.serials),
            lines=tuple(self._term.leader.log.unsure()),
            keepers=keepers,
            members=state.members,
            platform=state.platform,
            devices=state.devices,
            wanted=schedule.wanted,
            current=schedule.current,
            planned=tuple(schedule.planned),
            inputs=tuple(self._checkpointing.inputs.recent.values()),
        )

    def should_yield(self, too_few: bool) -> bool:
        """A leader yields if it leaves, or is cut off from most hosts and from the state."""
        silent = sum(
            host.phase is HostPhase.GONE and host.departure is Departure.SILENT
            for host in map(self._known.__getitem__, self._members.values())
        )
        cannot_go_on = too_few or not self._snapshots.catalog.best()
        cut_off = 2 * silent > len(self._members) and cannot_go_on
        return self.has_left or cut_off

    async def step_down(self) -> NoReturn:
        """Ends the term, or the job if its last host has left."""
        if self.has_left and not self._roster.hosts:
            self._state.stopping = self._term.keeper.hello.notice or "its last host leaving"
            raise Failed(Failure(Cause.STOP, ""))
        self._context.share_handover()  # So that the next leader does not wait for this host.
        await self._checkpointing.settle()
        with contextlib.suppress(Failed):
            timeout = self._context.options.host_timeout
            await self._context.timer.within(timeout, self._term.leader.confirm(), "")
        raise TermOver

    async def look_for_successor(self) -> None:
        look = functools.partial(self._term.site.terms.has_successor, self._term.number)
        timer, timeout = self._context.timer, self._context.options.host_timeout
        with contextlib.suppress(OSError, Failed):
            if await timer.within(timeout, self._context.clock.in_thread(look), ""):
                raise TermOver

    async def confirm(self) -> None:
        if not await self._term.leader.confirm():
            raise TermOver

    def abandon(self) -> NoReturn:
        raise TermOver from None


def differences(job: Mapping[str, str], host: Mapping[str, str]) -> str:
    rows = [
        (name, f"is {host.get(name)} here", f"and {job.get(name)} in the job")
        for name in {**job, **host}
        if job.get(name) != host.get(name)
    ]
    headline = f"It differs from the running job in {counted(len(rows), 'setting')}"
    return listing(headline, rows, "Run the same command on every machine.") if rows else ""


def _hosts_up(past: Sequence[Event]) -> set[int]:
    hosts: set[int] = set()
    for event in past:
        match event:
            case events.Start():
                hosts.clear()
            case events.HostUp(host=host):
                hosts.add(host)
            case events.HostLost(host=host):
                hosts.discard(host)
    return hosts
