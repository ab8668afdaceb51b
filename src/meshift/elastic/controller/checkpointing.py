"""Has keepers write a snapshot down. That needs no worker, so it outlives any generation."""

import asyncio
import contextlib
import math
import sys
from collections.abc import Callable, Collection
from typing import TypeVar

from meshift.checkpoint.checkpoints import Checkpoints
from meshift.elastic.controller import decide
from meshift.elastic.controller.checkpoint_interval import CheckpointInterval
from meshift.elastic.controller.input_records import InputRecords
from meshift.elastic.controller.roster import Roster
from meshift.elastic.controller.snapshots import Snapshots
from meshift.elastic.controller.state import Context
from meshift.elastic.controller.stored_snapshot import StoredSnapshot
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.failure import Cause, Failed, Failure
from meshift.elastic.protocol.futures import ignore_errors
from meshift.elastic.protocol.snapshot import Holding, Part
from meshift.runs.events import CheckpointSaved
from meshift.runs.files import CHECKPOINTS
from meshift.runs.scores import Scores

T = TypeVar("T")


class Checkpointing:
    """The checkpoints of a job.

    Attributes:
        last: The step of the newest.
        wanted: A command waits for a checkpoint of this step, or of a later one.
        failed: Why each step that could not be saved was not.
    """

    def __init__(
        self,
        context: Context,
        roster: Roster,
        snapshots: Snapshots,
        checkpoints: Checkpoints,
        inputs: InputRecords,
        scores: Scores,
    ) -> None:
        self._context, self._roster, self._snapshots = context, roster, snapshots
        self.checkpoints, self.inputs = checkpoints, inputs
        self.last, self.wanted = max(steps := checkpoints.steps(), default=None), 0
        self.scores = scores
        scores.go_back(self.last or 0)
        scores.measure_on(context.options.evaluates_on)
        self._best = scores.best(steps)
        if self.last is not None:
            inputs.keep(self.last)
        self.failed: dict[int, str] = {}
        self._keeps_up = True
        self._not_finite: int | None = None
        self._writing: asyncio.Future[None] | None = None
        self._begun_step, self.interval = self.last or 0, CheckpointInterval(context.clock)
        self._secured: StoredSnapshot | None = None

    def newest(self, hosts: Collection[int] | None = None) -> decide.Origin:
        """The newest state in a checkpoint, or in the memory of these hosts or of all."""
        stored = self._snapshots.catalog.best(hosts)
        return decide.origin(stored.step if stored else None, self.last)

    async def origin(self) -> decide.Origin:
        """The newest state that there is, once a newer one that is on its way to disk is there."""
        pinned = self._snapshots.catalog.pinned
        # A job without snapshots frees this one once it is written, even under a worker's hands.
        if pinned and (pinned.step > self.newest().step or self._snapshots.every == 0):
            await self.settle()
        return self.newest()

    @property
    def is_timed(self) -> bool:
        return self._context.options.checkpoint_every is None

    def overdue(self) -> bool:
        late = self.is_timed and self.interval.is_over(self._snapshots.interval.step_s)
        return (late or self.wanted > self._begun_step) and not self.is_writing

    def is_due(self, step: int) -> bool:
        every = self._context.options.checkpoint_every
        return self.overdue() or decide.is_due(step, self._begun_step, every)

    def is_best(self, step: int) -> bool:
        """Whether this step needs a checkpoint, as it has a better score than any that has one."""
        saves = self._context.options.checkpoint_every != 0 and self.lacks(step)
        return saves and self.scores.best(filter(None, [self._best, self.last, step])) == step

    def lacks(self, step: int) -> bool:
        """Whether a checkpoint of this step would save any work."""
        return step > (self.last or 0)

    @property
    def is_writing(self) -> bool:
        return bool(self._writing and not self._writing.done())

    def resume_hint(self) -> str:
        if self.last is None:
            return "There is no checkpoint, so --resume starts again at step 0."
        return (
            f"The state before step {self.last} is saved."
            f" The last checkpoint is {self.checkpoints.location(self.last)}. Go on with --resume."
        )

    async def settle(self, seconds: float = math.inf) -> bool:
        """Waits for a write that is under way, which has its own deadline."""
        if self._writing and self.is_writing:
            await self._context.timer.ends_within(seconds, self._writing)
        return not self.is_writing

    async def catch_up(self) -> bool:
        """Whether the next write can begin. A slow disk gets fewer checkpoints, not a slow job."""
        self._keeps_up = not self.is_writing or (
            self._keeps_up and await self.settle(self._context.deadlines.last_write)
        )
        return self._keeps_up

    def give_up(self, step: int, why: str) -> None:
        self._begun_step = step
        self.interval.begin()
        self.failed[step] = f"The checkpoint of step {step} could not be written to disk. {why}"[
            :1000
        ]
        self._context.warn(self.failed[step])

    def start(
        self, stored: StoredSnapshot, stall_s: float = 0.0, *, only_finite: bool = False
    ) -> None:
        """Begins to write, unless `secure` has begun another write meanwhile."""
        if self.is_writing or not self.lacks(stored.step):
            return
        self._begun_step = stored.step
        self.interval.begin()
        self._snapshots.catalog.pinned, self._snapshots.paused = stored, self.is_best(stored.step)
        self.inputs.keep(stored.step)
        self._writing = ignore_errors(
            asyncio.create_task(self._write(stored, stall_s, only_finite))
        )

    def secure(self) -> None:
        """Begins to write the newest snapshot, whatever else the job is doing with that."""
        if (stored := self._snapshots.catalog.best()) and stored.step not in self.failed:
            self._secured = self._secured if self.is_writing else stored
            self.start(stored)

    async def save(self, stored: StoredSnapshot | None, *, only_finite: bool = False) -> None:
        """Returns once the snapshot is on disk, or cannot be."""
        while self.is_writing:
            await self.settle()
        if stored and self.lacks(stored.step):
            self.start(stored, only_finite=only_finite)
            await self.settle()

    async def save_good(self, not_finite_at: int | None = None) -> None:
        """Saves the newest state that can be. One that gave a NaN loss must hold no NaN itself."""
        await self.settle()
        await self._snapshots.settle()
        if not_finite_at is not None and self._not_finite == self.last == not_finite_at:
            await self.set_aside(not_finite_at, "It holds values that are not finite.")
        before = math.inf
        while (stored := self._snapshots.catalog.best(before=before)) and self.lacks(stored.step):
            self.failed.pop(stored.step, None)
            await self.save(stored, only_finite=stored.step == not_finite_at)
            if stored.step in self.failed:
                return  # The disk would take no other.
            # If a host was lost meanwhile, an older snapshot may still be whole.
            before = stored.step + (not self._snapshots.catalog.is_whole(stored))

    async def set_aside(self, step: int, why: str) -> None:
        self._context.warn(f"The checkpoint of step {step} is set aside. {why}")
        with contextlib.suppress(OSError):
            await self._on_disk(lambda: self.checkpoints.set_aside(step))
        self.last = await self.before(step)
        self._best = self.scores.best(await self._on_disk(self.checkpoints.steps))
        self._begun_step = self.last or 0

    async def damaged(self) -> dict[int, str]:
        return await self._on_disk(self.checkpoints.damaged)

    async def before(self, step: int) -> int | None:
        return max(
            (s for s in await self._on_disk(self.checkpoints.steps) if s < step), default=None
        )

    async def _write(self, stored: StoredSnapshot, stall_s: float, only_finite: bool) -> None:
        context, step, started = self._context, stored.step, self._context.clock.now()
        try:
            while whole := self._snapshots.catalog.whole_like(stored):
                self._snapshots.catalog.pinned = whole
                try:
                    await self._attempt(whole, only_finite)
                    break
                except Failed as error:
                    if self._snapshots.catalog.forget_damaged(error.failure):
                        context.warn(str(error))
                    elif error.failure.cause is not Cause.HOST_LOST:
                        raise
                    await self._snapshots.settle()
            else:
                self._begun_step = self.last or 0  # So it is due again.
        except Exception as error:
            host = error.failure.host if isinstance(error, Failed) else None
            self.give_up(step, str(error) if host is None else f"On host {host}: {error}")
        finally:
            self._snapshots.catalog.pinned = self._snapshots.catalog.pinned_frozen = None
            self._snapshots.paused = False
        if self.last == step:
            seconds, path = stall_s + context.clock.now() - started, f"{CHECKPOINTS}/{step}"
            context.log(CheckpointSaved(step=step, path=path, stall_s=stall_s, seconds=seconds))
            self.interval.took(seconds)
            if stored is not self._secured:  # A new world may be reading that one.
                self._snapshots.release(stored)

    async def _attempt(self, stored: StoredSnapshot, only_finite: bool) -> None:
        step, checkpoints, last, frozen = stored.step, self.checkpoints, self.last, None
        if stored.part is Part.CHANGING and (base := self._snapshots.catalog.frozen()):
            self._snapshots.catalog.pinned_frozen = base
            leaves = base.holding.snapshot.sharded.stored()
            if last is not None:
                frozen = await self._on_disk(lambda: checkpoints.frozen_of(last, leaves))
            if frozen is None:
                await self._write_part(base.holding, checkpoints.frozen, step, sys.maxsize)
                frozen = step
        keep = self._context.options.keep_checkpoints
        best = self.scores.best(filter(None, [self._best, last, step]))
        finite = await self._write_part(
            stored.holding, checkpoints, step, keep, frozen, best, only_finite
        )
        if finite or not only_finite:
            self.last, self._not_finite = step, None if finite else step
            self._best = best
            self.failed.pop(step, None)

    async def _write_part(
        self,
        holding: Holding,
        checkpoints: Checkpoints,
        step: int,
        keep: int,
        frozen: int | None = None,
        best: int | None = None,
        only_finite: bool = False,
    ) -> bool:
        """Says whether its values are all finite."""
        context, sharded, is_saved = self._context, holding.snapshot.sharded, False
        if not (holding := holding.among(self._roster.keepers())).is_whole:
            raise Failed(Failure(Cause.HOST_LOST, "A host that held the state is gone."))
        hosts = [self._roster.hosts[number] for number in sorted(holding.hosts)]
        seconds, leaves = context.deadlines.moving(sharded.bytes_on_devices), sharded.stored()
        location = await self._on_disk(lambda: checkpoints.begin(step, leaves))
        try:
            # Every keeper is heard out, so that none still writes into what is then removed.
            request = messages.WriteShards(holding, location, self._roster.keepers())
            answers = [host.call(request) for host in hosts]
            await context.timer.within(seconds, asyncio.wait(answers), "The hosts did not write it")
            # A host that has done its own part may have died while others read its pieces.
            if any(one.exception() for one in answers) and not await self._roster.roll_call(hosts):
                raise Failed(Failure(Cause.HOST_LOST, "A host that held the state is gone."))
            written = [part for answer in answers for part in answer.result().written]
            finite = all(part.finite for part in written)
            if finite or not only_finite:
                await self._on_disk(
                    lambda: checkpoints.commit(location, step, leaves, written, keep, frozen, best)
                )
                is_saved = True
            return finite
        finally:
            if not is_saved:
                ignore_errors(context.clock.in_thread(lambda: checkpoints.discard(location)))

    async def _on_disk(self, work: Callable[[], T]) -> T:
        context = self._context
        return await context.timer.within(
            context.deadlines.move, context.clock.in_thread(work), "The disk did not answer"
        )
