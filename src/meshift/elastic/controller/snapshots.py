"""Which snapshots the keepers hold, when the next is due, and when one may be overwritten."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from meshift.elastic.controller import decide
from meshift.elastic.controller.roster import Roster, Worker, hosts_text
from meshift.elastic.controller.snapshot_interval import SnapshotInterval
from meshift.elastic.controller.state import Context
from meshift.elastic.controller.stored_snapshot import StoredSnapshot, complete, found_in
from meshift.elastic.controller.world import World
from meshift.elastic.job import TrainingError
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.dispersal import Dispersal
from meshift.elastic.protocol.failure import Cause, Failed, Failure
from meshift.elastic.protocol.futures import ignore_errors
from meshift.elastic.protocol.snapshot import (
    FROZEN_SLOTS,
    SLOTS,
    USUAL_SLOTS,
    Holding,
    Part,
    ShardedState,
    Snapshot,
)
from meshift.runs.events import SnapshotTaken

_RETRY_SECONDS = 10.0
_LEAST_RUN_SECONDS = 0.1
# Beside an accelerator, the copying competes with steps only for the network and a few cores.
_COPYING_BESIDE_ACCELERATORS = 0.05
# Below this, a second snapshot costs too little to do without.
_ONLY_ONE_FROM_BYTES = 2**28


class Snapshots:
    """Copies are the keepers' work, so they go on when a generation ends.

    Attributes:
        pinned: The snapshot that a checkpoint is being written from.
        pinned_frozen: Its frozen leaves, while those are being written.
        paused: None is due, so that a job which loses its leader comes back to the pinned one.
        trouble: Why the last one could not be taken.
    """

    def __init__(self, context: Context, roster: Roster, interval: SnapshotInterval) -> None:
        self._context, self._roster, self.interval = context, roster, interval
        self.every = context.options.snapshot_every
        self.pinned: StoredSnapshot | None = None
        self.pinned_frozen: StoredSnapshot | None = None
        self.paused, self.trouble = False, ""
        self._stored: list[StoredSnapshot] = []
        # For each slot in use, the mesh and hosts that its memory is laid out for.
        self._used_slots: dict[int, tuple[str, frozenset[int]] | None] = {}
        self._has_new_pages = False
        self._copying: asyncio.Future[None] | None = None
        self._arriving: asyncio.Future[bool] | None = None
        self._keeps_one = False
        self._may_copy, self._has_had_one = asyncio.Event(), False
        self._begun_step, self._last_taken_step, self._due_time = 0, 0, math.inf

    def best(
        self, hosts: Collection[int] | None = None, before: float = math.inf
    ) -> StoredSnapshot | None:
        """The newest that the keepers of `hosts`, or all that there are, can give whole."""
        return next((stored for stored in self._whole(hosts) if stored.step < before), None)

    def frozen(self) -> StoredSnapshot | None:
        """The newest whole snapshot of the frozen leaves."""
        return next(iter(self._whole(frozen=True)), None)

    def holdings(self, stored: StoredSnapshot) -> tuple[Holding, ...]:
        """What the keepers can give of a whole snapshot, after its frozen leaves if it has any."""
        parts = [self.frozen() if stored.part is Part.CHANGING else None, stored]
        return tuple(part.holding.among(self._roster.keepers()) for part in parts if part)

    def inherit(self, held: Mapping[int, Iterable[messages.HeldSnapshot]], reached: int) -> None:
        """Takes over what hosts hold from earlier leaders, up to the step that the log has."""
        for stored in found_in(held, reached):
            self._stored.append(stored)
            self._used_slots[stored.holding.snapshot.slot] = None
            self._has_had_one = True

    def forget_damaged(self, failure: Failure) -> bool:
        """Gives up the snapshot whose pieces failed their checksums, if that is the failure."""
        self._stored = [s for s in self._stored if s.holding.snapshot.serial != failure.damaged]
        return failure.damaged is not None

    def forget_passed_over(self, step: int) -> None:
        """A world has the state before this step, so only a snapshot of that step still serves."""
        self._stored = [s for s in self._stored if s.step == step or not s.is_passed_over]
        for stored in self._stored:
            stored.is_passed_over = False

    def is_whole(self, stored: StoredSnapshot) -> bool:
        return stored in self._whole()

    def whole_like(self, stored: StoredSnapshot) -> StoredSnapshot | None:
        """The snapshot if it is whole, or else the copy of it that later hosts have."""
        same = [one for one in self._whole() if one.step == stored.step]
        return stored if stored in same else next(iter(same), None)

    def _whole(
        self, hosts: Collection[int] | None = None, *, frozen: bool = False
    ) -> list[StoredSnapshot]:
        hosts = self._roster.keepers() if hosts is None else hosts
        for stored in self._stored:
            stored.holding = stored.holding.among(self._roster.hosts)
        whole = [
            stored for stored in reversed(self._stored) if stored.holding.among(hosts).is_whole
        ]
        bases = [stored for stored in whole if stored.part is Part.FROZEN]
        parts = (Part.ALL, Part.CHANGING) if bases else (Part.ALL,)
        others = (stored for stored in whole if stored.part in parts)
        return bases if frozen else sorted(others, key=lambda s: (s.is_passed_over, -s.step))

    def _needed_slots(self) -> set[int]:
        """A snapshot stays until a later one has all its copies."""
        needed = [self.pinned, self.pinned_frozen]
        for whole in (self._whole(), self._whole(frozen=True)):
            needed += [*whole[:1], *[stored for stored in whole if stored.copied][:1]]
        return {stored.holding.snapshot.slot for stored in needed if stored}

    def protected_at(self, world: World) -> int | None:
        """The step of a snapshot that would outlive as many losses as this world can."""
        safe = [stored for stored in reversed(self._stored) if self._protects(stored, world)]
        parts = (Part.ALL, Part.CHANGING)[: 1 + any(stored.part is Part.FROZEN for stored in safe)]
        steps = (stored.step for stored in safe if stored.part in parts)
        return next(steps, None) if self.dispersal(world).can_lose else None

    def dispersal(self, world: World) -> Dispersal:
        """How this world's snapshots are made to outlive its hosts."""
        if not self._roster.cluster.replaces_workers:
            return Dispersal(world.numbers)
        # Within one named domain, each machine is still a domain.
        named = (host.domain or host.address[0] for host in world.hosts)
        machines = (host.address[0] for host in world.hosts)
        return Dispersal.over(world.numbers, self._context.options.snapshot_copies, named, machines)

    def _protects(self, stored: StoredSnapshot, world: World) -> bool:
        """Whether all of it is on hosts of this world, and as safe as it can be there."""
        snapshot, holders = stored.holding.snapshot, stored.holding.among(world.numbers).hosts
        is_whole = stored.copied and holders.issuperset(snapshot.hosts)
        return is_whole and snapshot.dispersal.is_as_safe_as(self.dispersal(world))

    def overdue(self) -> bool:
        is_copying = self._copying and not self._copying.done()
        is_late = self._context.clock.now() >= self._due_time
        must_wait = is_copying or self.paused or (self._keeps_one and self.pinned)
        return self.every is None and is_late and not must_wait

    def next_step(self, step: int) -> float:
        """The step before which the next is expected. Workers cannot be halted so exactly."""
        left, step_s = self._due_time - self._context.clock.now(), self.interval.step_s
        if self.every is not None or left == math.inf or not step_s:
            return decide.next_multiple(step, self.every)
        return step + math.ceil(max(left, step_s, _LEAST_RUN_SECONDS) / step_s)

    def is_due(self, step: int) -> bool:
        is_counted = decide.is_due(step, self._begun_step, self.every) and not self.paused
        return self.overdue() or is_counted

    def defer_copies(self) -> None:
        """Those of the snapshot just taken wait for `renew` or `settle`, to leave the wire free."""
        self._may_copy.clear()

    async def settle(self) -> None:
        """Waits for copies that are under way, which have their own deadline."""
        self._may_copy.set()
        if self._copying and not self._copying.done():
            await asyncio.wait([self._copying])

    async def current(
        self, world: World, sharded: ShardedState, *, copy: bool
    ) -> StoredSnapshot | None:
        """A snapshot of the world's step, taken now if there is none."""
        await self._arrived()
        if (stored := self.best()) and stored.step == world.step:
            return stored
        return await self.take(world, sharded, copy=copy)

    async def _arrived(self) -> bool:
        """Waits for shards that were staged on the devices, and says if the keepers got them."""
        if not (arriving := self._arriving):
            return True
        await asyncio.wait([arriving])
        return not arriving.cancelled() and arriving.result()

    async def take(
        self, world: World, sharded: ShardedState, *, copy: bool = True, may_stage: bool = False
    ) -> StoredSnapshot | None:
        """Returns once each keeper has its host's own shards, or None if one has no room.

        With `copy`, copies follow meanwhile, and then an event. Without, it is only for saving.
        With `may_stage` it can return sooner, once the shards are copied on the devices.
        """
        context, started = self._context, self._context.clock.now()
        await self.settle()
        self._last_taken_step = world.step
        self._arriving, self._keeps_one = None, self._one_is_enough(world, sharded)
        # The job has gone back past these, which new frozen leaves would make whole again.
        self._stored = [
            k for k in self._stored if k.step <= world.step or k.part is not Part.CHANGING
        ]
        dispersal = self.dispersal(world) if copy else Dispersal(world.numbers)
        if copy:
            self._begun_step, self._due_time = world.step, context.clock.now() + _RETRY_SECONDS
        # So whoever holds the snapshot has the events of the steps before it.
        context.share_handover()
        tracked = await self._pack(world) if context.options.scripted else 0
        parts = []
        for part, leaves in sharded.parts.items():
            if part is not Part.FROZEN:
                leaves = leaves.with_tracked(tracked)
            elif (base := self.frozen()) and (not copy or self._protects(base, world)):
                continue
            snapshot = self._new(world, world.step, part, leaves, dispersal)
            stages = may_stage and part is not Part.FROZEN and not self._keeps_one
            if (
                taken := await self._take_part(world, messages.TakeSnapshot(snapshot, stages))
            ) is None:
                if copy:
                    context.warn(f"The snapshot of step {world.step} failed. {self.trouble}")
                return None
            parts.append(taken)
        if copy:
            self._plan_next(dispersal, context.clock.now())
            work = self._copy(dict.fromkeys(parts), world, context.clock.now() - started)
            self._copying = ignore_errors(asyncio.create_task(work))
        return parts[-1]

    def _one_is_enough(self, world: World, sharded: ShardedState) -> bool:
        """Whether a snapshot overwrites the last, to save the memory of a second.

        On a lone host, that one would serve only if the worker crashed during the copy, or for a
        step that left a NaN. Timed checkpoints bound that loss. A script may have no state to give.
        """
        options, changing = self._context.options, [*sharded.parts.values()][-1]
        is_timed = self.every is None and options.checkpoint_every is None
        is_large = changing.bytes_on_devices >= _ONLY_ONE_FROM_BYTES
        return len(world.hosts) == 1 and is_timed and is_large and not options.scripted

    def renew(self, world: World, sharded: ShardedState) -> None:
        """Has keepers spread the snapshot that a new world started from over its hosts.

        That needs no worker, so training goes on. Nothing is copied if no copy is missing.
        """
        earlier, step, dispersal = self._copying, world.step, self.dispersal(world)
        self._begun_step, self._keeps_one = step, False
        self._may_copy.set()
        self._plan_next(dispersal, self._context.clock.now())
        self._context.share_handover()

        async def spread() -> None:
            if earlier:
                await asyncio.wait([earlier])
            self._arriving = None
            if (stored := self.best()) is None or world.has_ended:
                return
            olds = [self.frozen(), stored] if stored.part is Part.CHANGING else [stored]
            sources: dict[StoredSnapshot, Holding | None] = {}
            for old, leaves in zip(olds, sharded.parts.values(), strict=True):
                if old and not self._protects(old, world):
                    if old is stored:
                        leaves = leaves.with_tracked(old.holding.snapshot.sharded.tracked_bytes)
                    snapshot = self._new(world, old.step, old.part, leaves, dispersal)
                    self._stored.append(new := StoredSnapshot(Holding(snapshot, frozenset())))
                    sources[new] = old.holding.among(self._roster.keepers())
            if sources:
                await self._copy(sources, world, 0.0)

        self._copying = ignore_errors(asyncio.create_task(spread()))

    def _plan_next(self, dispersal: Dispersal, since: float) -> None:
        self._due_time = since + self.interval.period(copied=bool(dispersal.can_lose))

    async def _pack(self, world: World) -> int:
        """The bytes of a script's tracked values, which must be the same on every host."""
        workers, seconds = world.on(world.mesh), self._context.deadlines.move
        first, *others = await world.call(workers, messages.Pack(world.step), seconds)
        for name in dict.fromkeys(name for one in (first, *others) for name in one.checksums):
            pairs = zip(workers[1:], others, strict=True)
            expected = first.checksums.get(name)
            if odd := [w.host.number for w, one in pairs if one.checksums.get(name) != expected]:
                message = (
                    f"Before step {world.step}, {name} on {hosts_text(odd)} differs from that on"
                    f" host {workers[0].host.number}. Every host must make the same values: give"
                    " each generator a seed, track no clock, and do not split data by host."
                )
                raise Failed(Failure(Cause.PROGRAM, message, kind=TrainingError.__name__))
        # A value that is not checked may be longer on one host. The others fill theirs up.
        return max(one.size for one in (first, *others))

    def _new(
        self, world: World, step: int, part: Part, sharded: ShardedState, dispersal: Dispersal
    ) -> Snapshot:
        """Names a snapshot, and forgets the one whose slot it takes."""
        slots = FROZEN_SLOTS if part is Part.FROZEN else range(SLOTS)
        overwrites = self._keeps_one and part is not Part.FROZEN and not self.pinned
        slot = min(set(slots) - (set() if overwrites else self._needed_slots()))
        self._stored = [stored for stored in self._stored if stored.holding.snapshot.slot != slot]
        laid_out_for = (sharded.mesh, frozenset(world.numbers))
        self._has_new_pages = self._used_slots.get(slot) != laid_out_for
        self._used_slots[slot] = laid_out_for
        members = (tuple(world.devices), dispersal, part)
        return Snapshot(next(self._context.serials), step, slot, sharded, *members)

    async def _take_part(self, world: World, asked: messages.TakeSnapshot) -> StoredSnapshot | None:
        snapshot, hosts = asked.snapshot, frozenset(world.numbers)
        size = snapshot.sharded.bytes_per_device * max(world.devices)

        async def ask(workers: list[Worker], request: messages.Request[Any]) -> list[Any] | None:
            try:
                return await world.call(workers, request, self._context.deadlines.moving(size))
            except Failed as error:
                if error.failure.cause not in (Cause.PROGRAM, Cause.MEMORY):
                    raise
                self.trouble = f"Host {error.failure.host} took no snapshot: {error}"
                return None

        async def arrive() -> bool:
            with contextlib.suppress(Failed):  # That ends the world.
                if await ask(staged, messages.AwaitStaged(snapshot)):
                    stored.holding = replace(stored.holding, hosts=hosts)
                    return True
                self._context.warn(f"The snapshot of step {snapshot.step} failed. {self.trouble}")
            return False

        if (answers := await ask(world.workers, asked)) is None:
            return None
        pairs = zip(world.workers, answers, strict=True)
        staged = [worker for worker, answer in pairs if isinstance(answer, messages.Staged)]
        self._stored.append(
            stored := StoredSnapshot(Holding(snapshot, frozenset(() if staged else hosts)))
        )
        self._arriving = world.spawn(arrive()) if staged else None
        return stored

    async def _copy(
        self, sources: dict[StoredSnapshot, Holding | None], world: World, stall_s: float
    ) -> None:
        """Completes each part of a snapshot. One with a source was not taken from the workers."""
        context, started, last = self._context, self._context.clock.now(), [*sources][-1]
        cpu_s, sizes, hosts = 0.0, list[int](), world.hosts
        if not await self._arrived():
            self._due_time = context.clock.now() + _RETRY_SECONDS
            return
        await self._may_copy.wait()
        try:
            for stored, source in sources.items():
                for costs in await complete(context, self._roster, stored, hosts, source):
                    cpu_s += max(cost.cpu_s for cost in costs)
                sizes.append(max(cost.own_bytes for cost in costs))
        except Failed as error:
            self._due_time = context.clock.now() + _RETRY_SECONDS
            self.forget_damaged(error.failure)
            if await self._roster.roll_call(hosts):
                context.warn(f"The snapshot of step {last.step} failed: {error}")
            return
        if last.part is Part.FROZEN:
            return  # The rest was safe already, and has had its event.
        dispersal = last.holding.snapshot.dispersal
        # New pages cost several times the copy. With that for a guide, the next would come late.
        if not sources[last] and not (self._has_new_pages and dispersal.can_lose):
            # The next one will not have the frozen leaves.
            cost_s = stall_s + cpu_s * (world.platform == "cpu" or _COPYING_BESIDE_ACCELERATORS)
            self.interval.paid(cost_s * (sizes[-1] + 1) / (sum(sizes) + 1))
            self._plan_next(dispersal, started)
        context.log(
            SnapshotTaken(
                step=last.step,
                stall_s=stall_s,
                seconds=stall_s + context.clock.now() - started,
                cpu_s=cpu_s,
                bytes=sum(sizes),
                held_bytes=max(cost.held_bytes for cost in costs),
                is_staged=self._arriving is not None,
                is_first=not self._has_had_one,
                can_lose=dispersal.can_lose,
                can_lose_domain=dispersal.outlives_a_domain,
            )
        )
        self._has_had_one = True
        usual = range(1 if self._keeps_one else USUAL_SLOTS)
        self.free(self._used_slots.keys() - {*usual, *self._needed_slots()})

    def release(self, stored: StoredSnapshot) -> None:
        """A job that keeps no snapshots gives back the memory of one that is now on disk."""
        if self.every == 0 and stored in self._stored and not stored.copied:
            # A later one, which is being taken or waits to be written, needs the frozen leaves too.
            is_last = self._last_taken_step <= stored.step and all(
                one.step <= stored.step or one.part is Part.FROZEN for one in self._stored
            )
            frozen = (s for s in self._stored if s.part is Part.FROZEN and is_last and not s.copied)
            self.free([one.holding.snapshot.slot for one in (stored, *frozen)])

    def free(self, slots: Collection[int]) -> None:
        self._stored = [
            stored for stored in self._stored if stored.holding.snapshot.slot not in slots
        ]
        self._used_slots = {
            slot: one for slot, one in self._used_slots.items() if slot not in slots
        }
        for host, slot in itertools.product(self._roster.keepers(), slots):
            self._roster.hosts[host].call(messages.FreeSlot(slot))
