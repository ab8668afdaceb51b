"""The controller's decisions, as pure functions."""

import enum
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from meshift.elastic.protocol.failure import Cause, Failure
from meshift.elastic.protocol.snapshot import ShardedState
from meshift.errors import LayoutError, listing
from meshift.mesh_axes import ROWS
from meshift.notation import counted, mesh_text, parse_mesh
from meshift.runs.events import Event, Source, Start, WorldFormed

MOST_CRASHES = 3
REFUSALS = (Cause.PROGRAM, Cause.NO_MESH, Cause.MEMORY)
"""The causes with which a job turns down a mesh, and can go on without it."""
_MAY_PASS = (Cause.PEER, Cause.CRASH, Cause.STUCK)


@functools.lru_cache(256)
def devices_of(mesh: str) -> int:
    return math.prod(parse_mesh(mesh).values())


def scaled_meshes(basis: str, devices: int) -> Iterator[list[str]]:
    """Meshes like `basis` on at most `devices`, in groups of one size, the largest first.

    The axes that split rows scale, and the others keep their sizes. Only when no such mesh will do
    are the others shrunk. Within a group, those that differ least from `basis` come first.

    `fsdp` may take devices from `expert`, since few sizes share the experts evenly. `expert` grows
    only if it is the one axis that was named to scale.
    """
    sizes = named = parse_mesh(basis)
    free = [axis for axis in sizes if axis in ROWS]
    largest_expert = sizes.get("expert", 1) if len(free) > 1 else devices
    if "expert" in free and "fsdp" not in free:
        sizes, free = {"fsdp": 1, **sizes}, ["fsdp", *free]
    if not free:
        free = [axis for axis in sizes if axis != "tensor"][:1] or ["data"]
        sizes = sizes if free[0] in sizes else {"data": 1, **sizes}
    fixed = {axis: size for axis, size in sizes.items() if axis not in free}

    def change(option: dict[str, int]) -> tuple[float, int, int]:
        distance = sum(math.log(option[axis] / sizes[axis]) ** 2 for axis in option)
        return round(distance, 9), -option.get("expert", 0), -option.get("fsdp", 0)

    def text(option: dict[str, int]) -> str:
        return (
            mesh_text({a: n for a, n in (sizes | option).items() if a in named or n > 1}) or basis
        )

    def in_order(options: Iterable[dict[str, int]]) -> list[str]:
        allowed = (one for one in options if one.get("expert", 1) <= largest_expert)
        return list(map(text, sorted(allowed, key=change)))

    width = math.prod(fixed.values())
    for count in range(devices // width, 0, -1):
        yield in_order(_factorings(count, free))
    for count in range(devices, 0, -1):
        smaller = (
            option
            for option in _factorings(count, list(sizes))
            if all(option[axis] <= size for axis, size in fixed.items())
            and any(option[axis] < size for axis, size in fixed.items())
        )
        yield in_order(smaller)


def _factorings(count: int, axes: list[str]) -> Iterator[dict[str, int]]:
    if len(axes) == 1:
        yield {axes[0]: count}
        return
    for size in range(1, count + 1):
        if count % size == 0:
            yield from ({axes[0]: size, **rest} for rest in _factorings(count // size, axes[1:]))


def candidates(wanted: str, current: str, devices: int, *, grow: bool) -> Iterator[list[str]]:
    """The meshes to try on `devices`, best first. `wanted` is the last that the user named.

    Unless hosts joined, a mesh that still fits stays: the user may have meant devices to idle.
    """
    if not grow and devices_of(current) <= devices:
        yield [current]
    for group in scaled_meshes(wanted, devices):
        if wanted in group:
            yield [wanted]
        yield group


def mesh_cost(sharded: ShardedState, now: ShardedState | None) -> tuple[int, int]:
    """The state's bytes on a device, and then those of the leaves that would be cut anew."""
    before = [layout.grid for layout in now.by_device] if now else []
    leaves = zip(sharded.leaves, sharded.by_device, before, strict=False)
    moved = (math.prod(x.shape) * x.itemsize for x, layout, grid in leaves if layout.grid != grid)
    return sharded.bytes_per_device, sum(moved)


def even_share(devices: Sequence[int]) -> int:
    """The count that puts the most devices to work, if every host that works must have it."""
    return max(sorted(devices), key=lambda share: share * sum(n >= share for n in devices))


def in_effect(
    first: str | None, planned: Iterable[tuple[int, str]], step: int, *, since: int = -1
) -> tuple[str | None, list[tuple[int, str]]]:
    """The mesh of `step` for a job that was on `first` at `since`, and the changes after it."""
    changes = list(planned)
    past = [mesh for at, mesh in changes if since < at <= step]
    return (past[-1] if past else first), [change for change in changes if change[0] > step]


def overruled_until(mesh: str | None, events: Iterable[Event], step: int) -> int:
    """The step at which the run, now at `step`, was resumed with `mesh` in place of another, or -1.

    Changes planned up to that step yield to `mesh`, in later resumes too.
    """
    until = -1
    start = Start()
    for event in events:
        if isinstance(event, Start):
            start = event
        # A start that was refused has no world, and does not count.
        elif isinstance(event, WorldFormed):
            if start.mesh not in (msgspec.UNSET, mesh):
                until = step
            elif until >= 0:
                until = min(until, start.step)
    return until if mesh else -1


def check_sizes(meshes: Iterable[str], devices: int) -> None:
    rows = [
        (mesh, f"needs {counted(devices_of(mesh), 'device')}")
        for mesh in dict.fromkeys(meshes)
        if devices_of(mesh) > devices
    ]
    if rows:
        headline = f"The job has {counted(devices, 'device')}, too few for"
        headline += f" {counted(len(rows), 'mesh', 'meshes')}"
        raise LayoutError(listing(headline, rows, "Shrink an axis, or add hosts or devices."))


class Origin(NamedTuple):
    source: Source
    step: int


def origin(snapshot: int | None, checkpoint: int | None) -> Origin:
    """The newest state, given the steps of the newest whole snapshot and checkpoint."""
    if snapshot is not None and snapshot >= (checkpoint or 0):
        return Origin(Source.SNAPSHOT, snapshot)
    return Origin(Source.INIT, 0) if checkpoint is None else Origin(Source.CHECKPOINT, checkpoint)


def next_multiple(step: int, every: int | None) -> float:
    return (step // every + 1) * every if every else math.inf


def is_due(step: int, last: int, every: int | None) -> bool:
    """Whether a multiple of `every` has been reached since `last`."""
    return step >= next_multiple(last, every)


class Action(enum.Enum):
    GO_ON = enum.auto()
    """With the hosts that are left."""
    REPLACE_WORKERS = enum.auto()
    DROP_FAULTY = enum.auto()
    DROP_NEWCOMERS = enum.auto()
    EVEN_OUT = enum.auto()
    """Use the same number of devices on every host."""
    WAIT = enum.auto()
    """Save the state, and wait for another host."""
    END = enum.auto()
    """Save the state, and raise."""


@dataclass(frozen=True)
class Abort:
    """How a generation ended.

    Attributes:
        repeats: How many in a row have ended so, without a new step in between.
        hosts: Those of the world.
        lost_hosts: Whether any of those is gone.
        faulty: Those that are `blamed` for a fault of their devices.
        everywhere: Whether all that did the same work reported one.
        newcomers: Those that were being added to the job.
        unequal: The world was forming, of hosts with different numbers of devices.
        shrunk: It has fewer devices than the last that ran a step, and has run none. Where none
            has since the job's start, it has fewer hosts than were asked for, or are there now.
        replaceable: Whether workers can be started anew.
    """

    cause: Cause
    repeats: int = 1
    hosts: Collection[int] = ()
    lost_hosts: bool = False
    faulty: Collection[int] = ()
    everywhere: bool = False
    newcomers: Collection[int] = ()
    unequal: bool = False
    shrunk: bool = False
    replaceable: bool = True


def repeats(causes: Sequence[Cause]) -> int:
    """How many are of the last one's kind. A crash shows as any of the causes that may pass."""
    return sum(c is causes[-1] or {c, causes[-1]} <= set(_MAY_PASS) for c in causes)


def blamed(
    faults: Mapping[int, Failure], suspects: Collection[int], *, in_a_row: bool
) -> dict[int, Failure]:
    """The faults that are their hosts' own.

    One that a peer can have caused counts only from `suspects`, which had such a fault on their
    last workers too. If steps have succeeded in between, that must single out one host.
    """
    if own := {host: fault for host, fault in faults.items() if not fault.may_be_a_peers}:
        return own
    again = {host: fault for host, fault in faults.items() if host in suspects}
    return again if in_a_row or len(again) == 1 else {}


def after_abort(abort: Abort) -> Action:
    cause, worn_out = abort.cause, abort.repeats >= MOST_CRASHES
    if not abort.replaceable or cause in (Cause.STOP, Cause.NOT_FINITE):
        return Action.END
    # A fault that follows the job from host to host is the program's too.
    if abort.faulty and not abort.everywhere and not (worn_out and cause is Cause.DEVICE):
        return Action.DROP_FAULTY
    if abort.lost_hosts:
        return Action.GO_ON
    if abort.shrunk and cause in (Cause.MEMORY, Cause.NO_MESH):
        return Action.WAIT
    if abort.unequal:
        return Action.EVEN_OUT
    # Here the fault of a device is one for which no host is blamed yet.
    if (cause in _MAY_PASS or (cause is Cause.DEVICE and not abort.faulty)) and not worn_out:
        return Action.REPLACE_WORKERS
    if 0 < len(abort.newcomers) < len(abort.hosts):
        return Action.DROP_NEWCOMERS
    return Action.END
