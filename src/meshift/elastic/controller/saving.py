"""The snapshots and checkpoints that a world takes between its steps."""

from dataclasses import dataclass

from meshift.elastic.controller import decide
from meshift.elastic.controller.checkpointing import Checkpointing
from meshift.elastic.controller.mesh_catalog import MeshCatalog
from meshift.elastic.controller.pause import Pause
from meshift.elastic.controller.snapshots import Snapshots
from meshift.elastic.controller.state import Context, JobState
from meshift.elastic.controller.stored_snapshot import StoredSnapshot
from meshift.elastic.controller.world import World
from meshift.elastic.protocol.messages import Stop
from meshift.runs.events import Protected, Reason, StepInput

# Checkpoints at the ends of loops may hold a job up for this long, and this share of its time.
_LOOP_END_SECONDS, _LOOP_END_SHARE = 5.0, 0.05
_AFTER_LOOP_SECONDS = 1.0
_INPUT_SECONDS = 10.0


@dataclass
class Saving:
    context: Context
    state: JobState
    catalog: MeshCatalog
    snapshots: Snapshots
    checkpointing: Checkpointing
    world: World

    def __post_init__(self) -> None:
        self._began, self._loop_ends_s = self.context.clock.now(), 0.0

    def next_step(self) -> float:
        """The step before which the next snapshot or checkpoint is expected."""
        step, every = self.world.step, self.context.options.checkpoint_every
        return min(self.snapshots.next_step(step), decide.next_multiple(step, every))

    def overdue(self) -> bool:
        return self.snapshots.overdue() or self.checkpointing.overdue()

    async def save_if_due(self) -> None:
        world, snapshots, checkpointing = self.world, self.snapshots, self.checkpointing
        started = self.context.clock.now()
        saves = (
            checkpointing.is_due(world.step)
            and checkpointing.lacks(world.step)
            and await checkpointing.catch_up()
        )
        waited = self.context.clock.now() - started
        if snapshots.is_due(world.step):
            await snapshots.take(world, self.catalog.sharded(world.mesh), may_stage=True)
        if saves and (stored := await self._snapshot_to_save(copy=snapshots.every != 0)):
            # A snapshot with copies reports its own stall.
            checkpointing.start(
                stored, self.context.clock.now() - started if snapshots.every == 0 else waited
            )

    async def save_if_best(self) -> None:
        """Unlike other checkpoints, this one is not passed over where the disk is slow."""
        clock, checkpointing, step = self.context.clock, self.checkpointing, self.world.step
        if step == self.context.options.steps or not checkpointing.is_best(step):
            return
        started, copies = clock.now(), self.snapshots.every != 0
        await checkpointing.settle()
        waited = clock.now() - started
        if checkpointing.is_best(step) and (stored := await self._snapshot_to_save(copy=copies)):
            checkpointing.start(stored, waited if copies else clock.now() - started)

    async def save_loop_end(self) -> None:
        """What follows a loop may hang, die or give the state away, so the state is saved first.

        A script with many short loops waits only for a snapshot, which is written if the code
        after the loop lasts.
        """
        context, checkpointing, world = self.context, self.checkpointing, self.world
        saves = context.options.checkpoint_every != 0 and checkpointing.lacks(world.step)
        copies, started = self.snapshots.every != 0, context.clock.now()
        stored = await self._snapshot_to_save(copy=copies) if saves or copies else None
        if not stored or not saves:
            return
        if self._loop_ends_s < _LOOP_END_SECONDS + _LOOP_END_SHARE * (started - self._began):
            await self._save(stored)
            self._loop_ends_s += context.clock.now() - started
            return

        async def save_later(step: int) -> None:
            await context.clock.sleep(_AFTER_LOOP_SECONDS)
            await checkpointing.settle()
            is_newest = self.state.reached == step and self.snapshots.catalog.best() is stored
            if is_newest and checkpointing.lacks(step) and not checkpointing.is_writing:
                checkpointing.start(stored)

        world.spawn(save_later(world.step))

    async def snapshot(self, *, copy: bool) -> StoredSnapshot | None:
        world = self.world
        return await self.snapshots.current(world, self.catalog.sharded(world.mesh), copy=copy)

    async def save_with_input(self) -> None:
        checkpointing, step = self.checkpointing, self.world.step
        if stored := await self.snapshot(copy=False):
            if checkpointing.lacks(step) and not checkpointing.is_writing:
                checkpointing.start(stored)
            await self._learn_input()

    async def _learn_input(self) -> None:
        """After the world's last snapshot: what its script would have given to the next step."""
        world = self.world
        if (
            self.context.options.scripted
            and world.stop is Stop.BETWEEN_STEPS
            and not self.checkpointing.inputs.of(world.step)
        ):
            # No step is to be lost, even if the script never gets that far.
            self.checkpointing.inputs.recent[world.step] = StepInput(step=world.step)
            await world.run_to_input(_INPUT_SECONDS + 2 * self.state.longest_step_s)

    async def _snapshot_to_save(self, *, copy: bool) -> StoredSnapshot | None:
        world = self.world
        if (stored := await self.snapshot(copy=copy)) is None:
            self.checkpointing.give_up(world.step, self.snapshots.trouble)
        return stored

    async def _save(self, stored: StoredSnapshot | None) -> None:
        """A snapshot that hosts left behind may prove damaged, but the workers have the state."""
        checkpointing, catalog = self.checkpointing, self.snapshots.catalog
        await checkpointing.save(stored)
        if stored and checkpointing.lacks(stored.step) and not catalog.whole_like(stored):
            await checkpointing.save(await self._snapshot_to_save(copy=False))

    async def save_now(self) -> None:
        if self.checkpointing.lacks(self.world.step):
            await self._save(await self.snapshot(copy=False))

    async def save_last(self) -> str:
        """Returns why the last step is not saved, if it should be."""
        checkpointing, step = self.checkpointing, self.world.step
        await checkpointing.settle()
        if self.context.options.checkpoint_every == 0:
            if self.snapshots.every != 0:  # `finish` may give the state away before it fails.
                await self.snapshot(copy=False)
        elif checkpointing.lacks(step):
            await self._save(await self._snapshot_to_save(copy=False))
            if checkpointing.lacks(step):
                return checkpointing.failed.get(step, "A host that held the state is gone.")
        return ""

    async def hand_over(self, reason: Reason, *, leaves: bool) -> Pause:
        """Gives the keepers the state for the next world. `leaves`: a host of this one does."""
        world = self.world
        reason = Reason.HOST_LOST if leaves else reason
        world.end_pause()
        pause = self.state.pause = Pause(self.context.clock, reason, world.mesh, world.step)
        stored = await self.snapshot(copy=True)
        if not leaves and self.snapshots.every != 0:
            self.snapshots.defer_copies()
        if stored:
            await self._learn_input()
        if leaves:
            await self.snapshots.settle()
        pause.spent("move_s")
        return pause

    async def announce_protection(self) -> None:
        snapshots, world = self.snapshots, self.world
        await snapshots.settle()
        await self.context.until(
            lambda: not world.on_work and snapshots.catalog.protected_at(world) is not None
        )
        dispersal = snapshots.catalog.dispersal(world)
        self.context.log(
            Protected(
                step=snapshots.catalog.protected_at(world) or 0,
                hosts=world.numbers,
                can_lose=dispersal.can_lose,
                can_lose_domain=dispersal.outlives_a_domain,
            )
        )
