"""The controller's part in snapshots and checkpoints: when they are due, and when they count."""

import asyncio
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from meshift.elastic import decide
from meshift.elastic.folder import Folder
from meshift.elastic.job import Options
from meshift.elastic.roster import Failed
from meshift.elastic.snapshot import Sharded, Snapshot
from meshift.elastic.world import World

_RETRY_SECONDS = 10.0


class Snapshots:
    """`last` is the newest snapshot that was complete on every host."""

    def __init__(self, options: Options, log: Callable[..., object], *, kept: bool) -> None:
        self._options, self._log, self._kept = options, log, kept
        self.last: Snapshot | None = None
        self._copying: asyncio.Task[None] | None = None
        self._begun_step, self._due_time = 0, math.inf

    def every(self) -> int | None:
        return self._options.snapshot_every if self._kept else 0

    def wanted(self, world: World) -> bool:
        """By default a host that has always been alone takes none: they would die with it."""
        return bool(self.every() or (self.every() is None and (len(world.hosts) > 1 or self.last)))

    def overdue(self) -> bool:
        return self.every() is None and time.monotonic() >= self._due_time

    def is_due(self, step: int) -> bool:
        return self.overdue() or decide.is_due(step, self._begun_step, self.every())

    async def settle(self) -> None:
        if self._copying and not self._copying.done():
            await asyncio.wait([self._copying])

    async def take(self, world: World, sharded: Sharded) -> None:
        """Returns once each host has its own shards in its keeper. Copies follow meanwhile."""
        started = time.monotonic()
        await self.settle()
        self._begun_step, self._due_time = world.step, math.inf
        slot = 1 - self.last.slot if self.last else 0
        copies = self._options.snapshot_copies
        snapshot = Snapshot(world.step, slot, sharded, world.numbers, world.devices[0], copies)
        calls = (worker.call("snapshot", snapshot=snapshot.describe()) for worker in world.workers)
        if shares := self._succeeded(await asyncio.gather(*calls, return_exceptions=True)):
            stall_s = time.monotonic() - started
            self._copying = world.spawn(self._copy(world, snapshot, started, stall_s, max(shares)))

    async def _copy(
        self, world: World, snapshot: Snapshot, started: float, stall_s: float, share: int
    ) -> None:
        fields = {"snapshot": snapshot.describe()}
        keepers = {host.number: host.address for host in world.hosts}
        calls = (h.keeper.call("copy", keepers=keepers, **fields) for h in world.hosts if h.keeper)
        if not (costs := self._succeeded(await asyncio.gather(*calls, return_exceptions=True))):
            return
        self.last, cpu_s = snapshot, max(cost["cpu_s"] for cost in costs)
        self._due_time = time.monotonic() + decide.snapshot_period(stall_s + cpu_s)
        self._log(
            "snapshot",
            step=snapshot.step,
            stall_s=stall_s,
            seconds=time.monotonic() - started,
            cpu_s=cpu_s,
            bytes=share,
            held_bytes=max(cost["held_bytes"] for cost in costs),
        )

    def _succeeded(self, answers: list[Any]) -> list[Any]:
        """The answers, or none if a host had no room. Any other failure ends the generation."""
        errors = [answer for answer in answers if isinstance(answer, BaseException)]
        for error in errors:
            if not isinstance(error, Failed) or error.report["peer"]:
                raise error
        if errors:
            message = f"The snapshot of step {self._begun_step} failed: {errors[0]}"
            self._log("warning", message=message)
            self._due_time = time.monotonic() + _RETRY_SECONDS
        return [] if errors else answers


class Checkpoints:
    """`last` is the step of the newest whole checkpoint."""

    def __init__(self, options: Options, folder: Folder, log: Callable[..., object]) -> None:
        self._options, self._folder, self._log = options, folder, log
        self.last = max(folder.checkpoints(), default=None)
        self._writing: asyncio.Task[None] | None = None
        self._begun_step, self._begun_time, self._count = self.last or 0, time.monotonic(), 0
        self._failed: set[int] = set()

    def restart(self) -> None:
        """Forgets a checkpoint that the last generation left unfinished, so it is due again."""
        self._begun_step = max([self.last or 0, *self._failed])
        self._folder.sweep()

    def overdue(self) -> bool:
        late = time.monotonic() - self._begun_time > decide.CHECKPOINT_SECONDS
        return late and self._options.checkpoint_every is None

    def is_due(self, step: int) -> bool:
        return self.overdue() or decide.is_due(
            step, self._begun_step, self._options.checkpoint_every
        )

    def lacks(self, step: int) -> bool:
        """Whether a checkpoint of this step would save any work, and has not failed before."""
        return step > (self.last or 0) and step not in self._failed

    def text(self) -> str:
        if self.last is None:
            return "There is no checkpoint."
        return f"The last checkpoint is {self._folder.checkpoint(self.last)}."

    def way_on(self) -> str:
        if self.last is None:
            return "There is no checkpoint, so --resume starts again at step 0."
        return f"{self.text()} Go on with --resume."

    async def settle(self) -> None:
        if self._writing and not self._writing.done():
            await asyncio.wait([self._writing])

    async def save(self, world: World) -> None:
        """Returns once training may go on. The files are written meanwhile."""
        started = time.monotonic()
        await self.settle()
        self._begun_step, self._begun_time, self._count = world.step, started, self._count + 1
        if not self.lacks(world.step):
            return
        name = f"{world.step}-{self._count}"
        try:
            path = self._folder.begin_checkpoint(name)
        except OSError as error:
            return self._give_up(world.step, error)
        try:
            leaves = await world.call(world.workers, "save", path=str(path), name=name)
        except Failed as error:
            # Other workers may be waiting for this one inside Orbax, so all must be replaced.
            if not error.report["peer"]:
                self._give_up(world.step, error)
            error.report["peer"] = True
            raise
        finishing = self._finish(world, world.step, path, name, leaves[0], started)
        self._writing = world.spawn(finishing)

    async def _finish(
        self, world: World, step: int, path: Path, name: str, leaves: object, started: float
    ) -> None:
        stall_s, keep = time.monotonic() - started, self._options.keep_checkpoints
        try:
            await world.call(world.workers, "saved", name=name)
            self._folder.commit_checkpoint(path, step, leaves, keep)
        except (Failed, OSError) as error:
            if isinstance(error, Failed) and error.report["peer"]:
                raise
            return self._give_up(step, error)
        self.last = step
        where = str(self._folder.checkpoint(step).relative_to(self._folder.path))
        seconds = time.monotonic() - started
        self._log("checkpoint", step=step, path=where, stall_s=stall_s, seconds=seconds)
        await asyncio.to_thread(self._folder.sweep)

    def _give_up(self, step: int, error: Exception) -> None:
        self._failed.add(step)
        self._folder.sweep()
        self._log("warning", message=f"The checkpoint of step {step} failed: {error}"[:1000])
