"""The controller's decisions, as pure functions."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from meshift.elastic.snapshot import Snapshot
from meshift.errors import LayoutError, listing
from meshift.notation import counted, mesh_text, parse_mesh

# Under the 5% that is promised, since the next snapshot may cost more than the last.
_SNAPSHOT_SHARE = 0.04
CHECKPOINT_SECONDS = 600.0
MOST_CRASHES = 3


def devices_of(mesh: str) -> int:
    return math.prod(parse_mesh(mesh).values())


def scaled_meshes(basis: str, devices: int) -> Iterator[str]:
    """Meshes like `basis` on at most `devices`, best first.

    `data` and `fsdp` scale and the other axes keep their sizes. More devices are better, then
    less change, then more `fsdp`, which takes less memory. Only when no such mesh will do are
    the other axes shrunk.
    """
    sizes = named = parse_mesh(basis)
    free = [axis for axis in sizes if axis in ("data", "fsdp")]
    if not free:
        free = [axis for axis in sizes if axis != "tensor"][:1] or ["data"]
        sizes = sizes if free[0] in sizes else {"data": 1, **sizes}
    kept = {axis: size for axis, size in sizes.items() if axis not in free}

    def change(option: dict[str, int]) -> tuple[float, int]:
        distance = sum(math.log(option[axis] / sizes[axis]) ** 2 for axis in option)
        return round(distance, 9), -option.get("fsdp", 0)

    def text(option: dict[str, int]) -> str:
        return (
            mesh_text({a: n for a, n in (sizes | option).items() if a in named or n > 1}) or basis
        )

    width = math.prod(kept.values())
    for count in range(devices // width, 0, -1):
        yield from map(text, sorted(_factorings(count, free), key=change))
    for count in range(devices, 0, -1):
        smaller = (
            option
            for option in _factorings(count, list(sizes))
            if all(option[axis] <= size for axis, size in kept.items())
            and any(option[axis] < size for axis, size in kept.items())
        )
        yield from map(text, sorted(smaller, key=change))


def _factorings(count: int, axes: list[str]) -> Iterator[dict[str, int]]:
    if len(axes) == 1:
        yield {axes[0]: count}
        return
    for size in range(1, count + 1):
        if count % size == 0:
            yield from ({axes[0]: size, **rest} for rest in _factorings(count // size, axes[1:]))


def candidates(wanted: str, current: str, devices: int, *, grow: bool) -> Iterator[str]:
    """The meshes to try on `devices`, best first. `wanted` is the last that the user named.

    Unless hosts joined, a mesh that still fits stays: the user may have meant devices to idle.
    """
    if not grow and devices_of(current) <= devices:
        yield current
    yield from scaled_meshes(wanted, devices)


def in_effect(
    first: str | None, planned: Iterable[tuple[int, str]], step: int, *, since: int = -1
) -> tuple[str | None, list[tuple[int, str]]]:
    """The mesh of `step` for a job that was on `first` at `since`, and the changes after it."""
    changes = list(planned)
    past = [mesh for at, mesh in changes if since < at <= step]
    return (past[-1] if past else first), [change for change in changes if change[0] > step]


def overruled_until(mesh: str | None, events: Iterable[Mapping[str, Any]], step: int) -> int:
    """The step at which the run, now at `step`, was resumed with `mesh` in place of another, or -1.

    Changes planned up to that step yield to `mesh`, in later resumes too.
    """
    until = -1
    start: Mapping[str, Any] = {}
    for event in events:
        if event["event"] == "start":
            start = event
        # A start that was refused has no world, and does not count.
        elif event["event"] == "world":
            if start.get("mesh", mesh) != mesh:
                until = step
            elif until >= 0:
                until = min(until, start["step"])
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


class Source(NamedTuple):
    kind: Literal["snapshot", "checkpoint", "init"]
    step: int


def source(snapshot: Snapshot | None, hosts: Collection[int], checkpoint: int | None) -> Source:
    """The newest state that the keepers of `hosts` and the disk can still give."""
    if snapshot and snapshot.step >= (checkpoint or 0) and snapshot.whole_among(hosts):
        return Source("snapshot", snapshot.step)
    return Source("init", 0) if checkpoint is None else Source("checkpoint", checkpoint)


def next_multiple(step: int, every: int | None) -> float:
    return (step // every + 1) * every if every else math.inf


def is_due(step: int, last: int, every: int | None) -> bool:
    """Whether a multiple of `every` has been reached since `last`."""
    return step >= next_multiple(last, every)


def snapshot_period(cost_s: float) -> float:
    """How long to train between snapshots that each cost this much."""
    return cost_s / _SNAPSHOT_SHARE
