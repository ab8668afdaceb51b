"""What the controller has learnt about meshes: which the job accepts, and their compiled steps."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from meshift.elastic.controller import decide
from meshift.elastic.controller.state import Context
from meshift.elastic.controller.world import World
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.failure import Cause, Failed, Failure
from meshift.elastic.protocol.futures import shielded
from meshift.elastic.protocol.messages import MOST_STEPS, CompiledStep, Depth
from meshift.elastic.protocol.snapshot import ShardedState
from meshift.errors import LayoutError
from meshift.notation import bytes_text, counted
from meshift.runs.events import Compiled, Event

_MOST_PROGRAMS = 128
_Key = tuple[str, tuple[int, ...]]


@dataclass(frozen=True)
class Choice:
    """A mesh that the job accepts, and why it refused the best before it, if it did.

    If it is `meant`, the user has asked for it or been warned of it, idle devices and all.
    """

    sharded: ShardedState
    refusal: Failure | None
    meant: bool = False


class MeshCatalog:
    """Outlives generations, so that a new world finds its step compiled.

    Attributes:
        longest_compile_s: Of the `past` too, as a leader that inherits its steps may compile none.
    """

    def __init__(self, context: Context, past: Iterable[Event]) -> None:
        self._context = context
        self._verdicts: dict[tuple[str, Depth], messages.Surveyed | Failure] = {}
        self._compiled: dict[_Key, CompiledStep] = {}
        self._compiling: dict[tuple[int, str], asyncio.Task[None]] = {}
        # The generation, and the number of a script's calls, that each was last compiled for.
        self._covers: dict[_Key, tuple[int, int]] = {}
        self._loads: dict[str, int] = {}
        compiles = (event.seconds for event in past if isinstance(event, Compiled))
        self.longest_compile_s = max(compiles, default=0.0)

    @property
    def is_compiling(self) -> bool:
        return not all(task.done() for task in self._compiling.values())

    def has_step_for(self, devices: int) -> bool:
        return any(sum(used) == devices for _, used in self._compiled)

    def _accepted(self, mesh: str) -> messages.Surveyed:
        verdict = self._verdicts[mesh, Depth.TRACED]
        assert isinstance(verdict, messages.Surveyed), f"{mesh} was refused."
        return verdict

    def sharded(self, mesh: str) -> ShardedState:
        """How the state lies on a mesh that was accepted."""
        return self._accepted(mesh).sharded

    def spare_steps(self) -> list[messages.SpareStep]:
        """All that are compiled, with the one that was used last at the end."""
        return [
            messages.SpareStep(mesh, used, step, self._accepted(mesh))
            for (mesh, used), step in self._compiled.items()
        ]

    def inherit(self, spares: Iterable[messages.SpareStep]) -> None:
        for spare in spares:
            self._compiled[spare.mesh, spare.used] = spare.compiled
            self._verdicts[spare.mesh, Depth.TRACED] = spare.survey

    def remark(self, mesh: str) -> None:
        """Passes on, once, what the plan has to say about a mesh that is now in use."""
        for note in self._accepted(mesh).notes:
            self._context.warn_once(note)

    async def _verdict(self, world: World, mesh: str, depth: Depth) -> messages.Surveyed | Failure:
        for known in sorted(Depth, reverse=True):
            if known >= depth and (mesh, known) in self._verdicts:
                return self._verdicts[mesh, known]
        request, seconds = messages.Survey(mesh, world.step, depth), self._context.deadlines.compile
        verdict: messages.Surveyed | Failure
        try:
            (verdict,) = await world.call(world.workers[:1], request, seconds)
        except Failed as error:
            if error.failure.cause not in (Cause.PROGRAM, Cause.PEER, Cause.MEMORY):
                raise
            verdict = error.failure.but(cause=Cause.PROGRAM, host=None)
            if not verdict.kind:
                # Not remembered: a batch may have failed for a passing reason.
                return verdict.but(message=f"On mesh {mesh}: {verdict.message}")
        self._verdicts[mesh, depth] = verdict
        return verdict

    async def check(self, world: World, meshes: Iterable[str]) -> None:
        """Raises one failure for all the meshes that the job cannot take."""
        verdicts = [await self._verdict(world, mesh, Depth.TRACED) for mesh in meshes]
        if refusals := {v.message: v for v in verdicts if isinstance(v, Failure)}:
            raise Failed(next(iter(refusals.values())).but(message="\n".join(refusals)))

    async def choose(
        self, world: World, groups: Iterable[list[str]], now: str, depth: Depth = Depth.TRACED
    ) -> Choice:
        """The cheapest accepted mesh of the first group that has one. The state is on `now`."""
        refusals: dict[str, Failure] = {}
        before = self.sharded(now) if (now, Depth.TRACED) in self._verdicts else None
        for group in groups:
            placed = []
            for mesh in (mesh for mesh in group if mesh not in refusals):
                verdict = await self._verdict(world, mesh, min(depth, Depth.PLACED))
                if isinstance(verdict, Failure):
                    refusals[mesh] = verdict
                else:
                    placed.append(verdict.sharded)
            for sharded in sorted(placed, key=lambda one: decide.mesh_cost(one, before)):
                verdict = await self._verdict(world, sharded.mesh, depth)
                if not isinstance(verdict, Failure):
                    return Choice(sharded, next(iter(refusals.values()), None))
                refusals[sharded.mesh] = verdict
        first = next(iter(refusals.values())).but(cause=Cause.NO_MESH)
        messages = (refusal.message for refusal in refusals.values())
        if first.kind == LayoutError.__name__ or (first.kind and len(set(messages)) > 1):
            tried = counted(len(refusals), "mesh", "meshes")
            message = f"The job accepts none of the {tried} that fit its hosts. {first.message}"
            first = first.but(message=message, kind=LayoutError.__name__)
        raise Failed(first)

    async def compiled(self, world: World, mesh: str, *, idle: bool = False) -> CompiledStep:
        """The step for a mesh, compiled once, by the first host, for all. It must fit a device."""
        context, key = self._context, (mesh, world.used(mesh))

        async def compile_() -> None:
            started, calls = context.clock.now(), world.calls
            old = self._compiled.get(key, CompiledStep({}))
            request = messages.Compile(mesh, world.step, world.memory, idle, tuple(old.code))
            (new,) = await world.call(world.workers[:1], request, context.deadlines.compile)
            seconds = context.clock.now() - started
            self.longest_compile_s = max(self.longest_compile_s, seconds)
            if new.code or not context.options.scripted:
                context.log(Compiled(mesh=mesh, seconds=seconds))
            code = dict([*old.code.items(), *new.code.items()][-_MOST_PROGRAMS:])
            memory = max(old.memory, new.memory)
            self._compiled[key] = CompiledStep(code, new.variant, memory, new.needs_new_workers)
            self._covers[key] = world.generation, calls

        while key not in self._compiled or (
            world.calls and self._covers.get(key) != (world.generation, world.calls)
        ):
            self._compiling = {k: task for k, task in self._compiling.items() if not task.done()}
            if (world.generation, mesh) not in self._compiling:
                self._compiling[world.generation, mesh] = world.spawn(compile_(), vital=False)
            await shielded(self._compiling[world.generation, mesh])
        self._compiled[key] = step = self._compiled.pop(key)
        if len(self._compiled) > MOST_STEPS:
            del self._compiled[next(iter(self._compiled))]
        if world.memory and step.memory > world.memory:
            message = (
                f"On mesh {mesh} the step needs {bytes_text(step.memory)} of memory on a device,"
                f" which has {bytes_text(world.memory)}. Add hosts, shard more of the state, or"
                " make the batch smaller."
            )
            raise Failed(Failure(Cause.MEMORY, message, kind=LayoutError.__name__))
        if step.variant:
            context.warn_once(
                f"On mesh {mesh} the step needs more memory than a device has, so there it runs"
                f" with {step.variant}."
            )
        return step

    def ready(self, world: World, mesh: str, *, idle: bool = False) -> "asyncio.Task[None]":
        """Has every host of a mesh load its step, in the background. `idle`: nothing trains.

        Nobody starts the step before this is done, so no collective times out while one host
        still compiles.
        """

        async def load(earlier: "asyncio.Task[None] | None") -> None:
            if earlier:
                await asyncio.wait([earlier])
            await self._adopt(world, mesh, await self.compiled(world, mesh, idle=idle))

        task = world.adopted.get(mesh)
        # Hosts that run on a mesh must not be given programs for it at different moments.
        is_stale = mesh != world.mesh and self._loads.get(mesh) != world.calls
        if task is None or is_stale or (task.done() and task.exception()):
            decide.check_sizes([mesh], sum(world.devices))
            task = world.adopted[mesh] = world.spawn(load(task), vital=False)
            self._loads[mesh] = world.calls
        return task

    async def swap(self, world: World, step: CompiledStep) -> bool:
        """Between steps: has this world and later ones use these programs, if new and they fit."""
        key = (world.mesh, world.used(world.mesh))
        old = self._compiled.get(key, CompiledStep({}))
        if step.code.items() <= old.code.items() or step.memory > (world.memory or step.memory):
            return False
        self._compiled[key] = msgspec.structs.replace(step, code=old.code | step.code)
        await self._adopt(world, world.mesh, step)
        return True

    async def _adopt(self, world: World, mesh: str, step: CompiledStep) -> None:
        """If any host cannot load the step, each compiles it."""
        for offered in (step, CompiledStep({}, step.variant, step.memory)):
            request = messages.Adopt(mesh, world.step, offered)
            answers = await world.call(world.on(mesh), request, self._context.deadlines.compile)
            if all(one.loaded for one in answers):
                return
