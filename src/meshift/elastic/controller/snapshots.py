"""When the next snapshot is due, and how it is taken and copied."""

import asyncio
import contextlib
import math
from dataclasses import replace
from typing import Any

from meshift.elastic.controller import decide
from meshift.elastic.controller.roster import Roster, Worker, hosts_text
from meshift.elastic.controller.snapshot_catalog import SnapshotCatalog
from meshift.elastic.controller.snapshot_interval import SnapshotInterval
from meshift.elastic.controller.state import Context
from meshift.elastic.controller.stored_snapshot import StoredSnapshot, complete
from meshift.elastic.controller.world import World
from meshift.elastic.job import TrainingError
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.dispersal import Dispersal
from meshift.elastic.protocol.failure import Cause, Failed, Failure
from meshift.elastic.protocol.futures import ignore_errors
from meshift.elastic.protocol.snapshot import USUAL_SLOTS, Holding, Part, ShardedState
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
        catalog: Those that the keepers hold.
        paused: None is due, so that a job which loses its leader comes back to the pinned one.
        trouble: Why the last one could not be taken.
    """

    def __init__(self, context: Context, roster: Roster, interval: SnapshotInterval) -> None:
        self._context, self._roster, self.interval = context, roster, interval
        self.every = context.options.snapshot_every
        self.catalog = SnapshotCatalog(context, roster)
        self.paused, self.trouble = False, ""
        self._copying: asyncio.Future[None] | None = None
        self._arriving: asyncio.Future[bool] | None = None
        self._keeps_one = False
        self._may_copy = asyncio.Event()
        self._begun_step, self._last_taken_step, self._due_time = 0, 0, math.inf

    def overdue(self) -> bool:
        is_copying = self._copying and not self._copying.done()
        is_late = self._context.clock.now() >= self._due_time
        must_wait = is_copying or self.paused or (self._keeps_one and self.catalog.pinned)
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
        if (stored := self.catalog.best()) and stored.step == world.step:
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
        context, catalog, started = self._context, self.catalog, self._context.clock.now()
        await self.settle()
        self._last_taken_step = world.step
        self._arriving, self._keeps_one = None, self._one_is_enough(world, sharded)
        catalog.forget_after(world.step)
        dispersal = catalog.dispersal(world) if copy else Dispersal(world.numbers)
        if copy:
            self._begun_step, self._due_time = world.step, context.clock.now() + _RETRY_SECONDS
        # So whoever holds the snapshot has the events of the steps before it.
        context.share_handover()
        tracked = await self._pack(world) if context.options.scripted else 0
        parts = []
        for part, leaves in sharded.parts.items():
            if part is not Part.FROZEN:
                leaves = leaves.with_tracked(tracked)
            elif (base := catalog.frozen()) and (not copy or catalog.protects(base, world)):
                continue
            snapshot = catalog.new(
                world, world.step, part, leaves, dispersal, keeps_one=self._keeps_one
            )
            stages = may_stage and part is not Part.FROZEN and not self._keeps_one
            taken = await self._take_part(world, messages.TakeSnapshot(snapshot, stages))
            if taken is None:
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
        earlier, step, dispersal = self._copying, world.step, self.catalog.dispersal(world)
        self._begun_step, self._keeps_one = step, False
        self._may_copy.set()
        self._plan_next(dispersal, self._context.clock.now())
        self._context.share_handover()

        async def spread() -> None:
            if earlier:
                await asyncio.wait([earlier])
            self._arriving = None
            if (stored := self.catalog.best()) is None or world.has_ended:
                return
            olds = [self.catalog.frozen(), stored] if stored.part is Part.CHANGING else [stored]
            sources: dict[StoredSnapshot, Holding | None] = {}
            for old, leaves in zip(olds, sharded.parts.values(), strict=True):
                if old and not self.catalog.protects(old, world):
                    if old is stored:
                        leaves = leaves.with_tracked(old.holding.snapshot.sharded.tracked_bytes)
                    snapshot = self.catalog.new(
                        world, old.step, old.part, leaves, dispersal, keeps_one=self._keeps_one
                    )
                    sources[self.catalog.add(snapshot)] = old.holding.among(self._roster.keepers())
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
        stored = self.catalog.add(snapshot, () if staged else hosts)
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
            self.catalog.forget_damaged(error.failure)
            if await self._roster.roll_call(hosts):
                context.warn(f"The snapshot of step {last.step} failed: {error}")
            return
        if last.part is Part.FROZEN:
            return  # The rest was safe already, and has had its event.
        dispersal = last.holding.snapshot.dispersal
        # New pages cost several times the copy. With that for a guide, the next would come late.
        if not sources[last] and not (self.catalog.has_new_pages and dispersal.can_lose):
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
                is_first=not self.catalog.has_had_one,
                can_lose=dispersal.can_lose,
                can_lose_domain=dispersal.outlives_a_domain,
            )
        )
        self.catalog.has_had_one = True
        self.catalog.free_spare_slots(1 if self._keeps_one else USUAL_SLOTS)

    def release(self, stored: StoredSnapshot) -> None:
        """A job that keeps no snapshots gives back the memory of one that is now on disk."""
        if self.every == 0:
            self.catalog.free_saved(stored, self._last_taken_step)
