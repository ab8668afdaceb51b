"""What the controller has learnt about meshes: which the job accepts, and their compiled steps."""

import asyncio
import functools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from meshift.elastic import causes, decide
from meshift.elastic.job import TrainingError
from meshift.elastic.roster import Failed, Peer
from meshift.elastic.snapshot import Sharded
from meshift.elastic.world import World
from meshift.errors import LayoutError, MeshiftError
from meshift.notation import counted

_MOST_EXPORTS = 8


@dataclass(frozen=True)
class Verdict:
    """A mesh that the job accepts, or the error with which it refuses it."""

    sharded: Sharded | None = None
    notes: tuple[str, ...] = ()
    refusal: MeshiftError | None = None


class Meshes:
    """Outlives generations, so that a new world finds its step compiled."""

    def __init__(self, log: Callable[..., object]) -> None:
        self._log = log
        self._verdicts: dict[str, Verdict] = {}
        self._exports: dict[str, bytes] = {}
        self._exporting: dict[tuple[int, str], asyncio.Task[bytes]] = {}
        self._noted: set[str] = set()

    def sharded(self, mesh: str) -> Sharded:
        """How the state lies on a mesh that was accepted."""
        sharded = self._verdicts[mesh].sharded
        if sharded is None:
            raise KeyError(mesh)
        return sharded

    async def verdict(self, worker: Peer, mesh: str, step: int | None) -> Verdict:
        """Asks a worker. Without a step only the shardings are asked, which needs no devices."""
        if mesh in self._verdicts:
            return self._verdicts[mesh]
        try:
            found = await worker.call("survey", mesh=mesh, step=step)
            verdict = Verdict(Sharded.read(found["sharded"]), tuple(found["notes"]))
        except Failed as error:
            verdict = Verdict(refusal=causes.raised(error.report, f"On mesh {mesh}: "))
            if not error.report["type"]:
                return verdict  # Not remembered: a batch may have failed for a passing reason.
        if step is not None:
            self._verdicts[mesh] = verdict
        return verdict

    async def check(self, world: World, meshes: Iterable[str], step: int) -> None:
        """Raises one error for all the meshes that the devices or the job cannot take."""
        meshes = list(dict.fromkeys(meshes))
        verdicts = [await self.verdict(world.workers[0], mesh, step) for mesh in meshes]
        refusals = {str(v.refusal): v.refusal for v in verdicts if v.refusal}
        if refusals:
            first = next(iter(refusals.values()))
            first.args = ("\n".join(refusals),)
            raise first

    async def first_accepted(
        self, worker: Peer, meshes: Iterable[str], step: int | None
    ) -> Sharded:
        refusals = []
        for mesh in dict.fromkeys(meshes):
            verdict = await self.verdict(worker, mesh, step)
            if verdict.sharded:
                return verdict.sharded
            refusals.append(verdict.refusal)
        if isinstance(refusals[0], TrainingError):
            raise refusals[0]
        tried = counted(len(refusals), "mesh", "meshes")
        raise LayoutError(f"The job accepts none of the {tried} that fit its hosts. {refusals[0]}")

    def remark(self, mesh: str) -> None:
        """Passes on, once, what the plan has to say about a mesh that is now in use."""
        for note in self._verdicts[mesh].notes:
            if note not in self._noted:
                self._noted.add(note)
                self._log("warning", message=note)

    async def export(self, world: World, mesh: str) -> bytes:
        """The step for a mesh, compiled once, by the first host, for all."""

        async def compile_() -> bytes:
            started = time.monotonic()
            exported = await world.workers[0].call("export", mesh=mesh, step=world.step)
            self._log("compiled", mesh=mesh, seconds=time.monotonic() - started)
            return bytes(exported)

        if mesh not in self._exports:
            key = (world.generation, mesh)
            if key not in self._exporting:
                self._exporting = {k: v for k, v in self._exporting.items() if not v.done()}
                self._exporting[key] = world.spawn(compile_(), vital=False)
            self._exports[mesh] = await asyncio.shield(self._exporting[key])
        self._exports[mesh] = exported = self._exports.pop(mesh)
        if len(self._exports) > _MOST_EXPORTS:
            del self._exports[next(iter(self._exports))]
        return exported

    def ready(self, world: World, mesh: str) -> "asyncio.Task[None]":
        """Has every host of a mesh load its step, in the background.

        Nobody starts the step before this is done, so no collective times out while one host
        still compiles.
        """

        async def adopt() -> None:
            blob = await self.export(world, mesh)
            call = functools.partial(
                world.call, world.on(mesh), "adopt", mesh=mesh, step=world.step
            )
            if not all(await call(blob=blob)):
                await call(blob=b"")

        if mesh not in world.adopted:
            decide.check_sizes([mesh], sum(world.devices))
            world.adopted[mesh] = world.spawn(adopt(), vital=False)
        return world.adopted[mesh]
