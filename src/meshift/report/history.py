"""What happened in a run, worked out from its events. Reads no file and no clock."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

PAUSE_PARTS = ("detect_s", "world_s", "move_s", "compile_s")
_NUMBER = (int, float)
_LARGEST = 1e15


class Step(NamedTuple):
    step: int
    loss: float
    mesh: str
    end: float
    seconds: float


@dataclass(frozen=True)
class Change:
    """A change of mesh. `parts` follows `PAUSE_PARTS`, and then has what those leave of `pause`."""

    step: int
    old: str
    new: str
    reason: str
    source: str
    end: float
    pause: float
    parts: tuple[float, ...]
    steps_lost: int
    bytes_moved: float | None
    bytes_between_hosts: float | None


@dataclass(frozen=True)
class Stay:
    """A host's time in the job. `cause` is empty unless it was lost."""

    host: int
    address: str
    start: float
    end: float = math.inf
    cause: str = ""


@dataclass
class History:
    """A run. Its times are seconds of running: the clock stands still until a job resumes."""

    name: str
    status: str = "unfinished"
    message: str = ""
    platform: str = ""
    planned_steps: int | None = None
    began: float | None = None
    last_seen: float | None = None
    seconds: float = 0.0
    steps: list[Step] = field(default_factory=list)
    undone: list[Step] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    stays: list[Stay] = field(default_factory=list)
    evals: dict[int, float] = field(default_factory=dict)
    checkpoints: list[tuple[float, int]] = field(default_factory=list)
    resumes: list[tuple[float, int]] = field(default_factory=list)
    warnings: list[tuple[float, str]] = field(default_factory=list)
    starting: float = 0.0
    saving: float = 0.0
    evaluating: float = 0.0
    skipped: int = 0

    def spent(self) -> dict[str, float]:
        """Seconds by what they were spent on; they add up to `seconds` or just over."""
        known = {
            "useful": sum(step.seconds for step in self.steps),
            "undone": sum(step.seconds for step in self.undone),
            "paused": sum(change.pause for change in self.changes),
            "saving": self.saving,
            "evaluating": self.evaluating,
            "starting": self.starting,
        }
        return known | {"other": max(0.0, self.seconds - sum(known.values()))}

    def useful_share(self, *, after_start: bool = False) -> float:
        """The share of time in steps whose result was kept."""
        spent = self.spent()
        total = sum(spent.values()) - after_start * spent["starting"]
        return spent["useful"] / total if total > 0 else 0.0


class Difference(NamedTuple):
    """The largest difference in loss between two runs, over the steps that both have."""

    size: float
    step: int
    shared: int
    first: str
    second: str


def differences(runs: Sequence[History]) -> list[Difference]:
    """One for each pair of runs with a step in common, largest first."""
    losses = [{step.step: step.loss for step in run.steps} for run in runs]
    found = []
    for (first, ours), (second, theirs) in itertools.combinations(
        zip(runs, losses, strict=True), 2
    ):
        gaps = {step: abs(loss - theirs[step]) for step, loss in ours.items() if step in theirs}
        gaps |= {step: math.inf for step, gap in gaps.items() if math.isnan(gap)}
        if gaps:
            worst = max(gaps, key=gaps.__getitem__)
            found.append(Difference(gaps[worst], worst, len(gaps), first.name, second.name))
    return sorted(found, key=lambda difference: -difference.size)


def replay(name: str, events: Iterable[Any]) -> History:
    """Goes through events in order. Those that make no sense are counted in `skipped`."""
    state = _Replay(History(name))
    for event in events:
        try:
            state.take(event)
        except _Malformed:
            state.run.skipped += 1
    state.close()
    return state.run


class _Malformed(Exception):
    pass


def _field(event: Any, name: str, kinds: Any, *default: Any) -> Any:
    if not isinstance(event, Mapping):
        raise _Malformed
    value = event.get(name)
    if isinstance(value, kinds) and (not isinstance(value, _NUMBER) or 0 <= value < _LARGEST):
        return value
    if default:
        return default[0]
    raise _Malformed


def _loss(value: Any) -> float:
    return float(value) if isinstance(value, _NUMBER) and abs(value) < 1e300 else math.nan


class _Replay:
    def __init__(self, run: History) -> None:
        self.run = run
        self._origin = 0.0
        # When the job was last started, until it takes a step.
        self._starting_since: float | None = 0.0
        self._free_since = 0.0
        self._hosts: dict[int, Stay] = {}

    def take(self, event: Any) -> None:
        run, kind, time = self.run, _field(event, "event", str), _field(event, "time", _NUMBER)
        if run.began is None:
            run.began = self._origin = time
        elif kind == "start":
            self.close()
            run.resumes.append((run.seconds, _field(event, "step", int, 0)))
            self._origin = time - run.seconds
            self._starting_since = self._free_since = run.seconds
        now = max(0.0, time - self._origin)
        run.last_seen, run.seconds = time, max(run.seconds, now)
        match kind:
            case "start":
                run.status, run.message = "unfinished", ""
                run.planned_steps = _field(event, "steps", int, None)
                self._roll_back(_field(event, "step", int, 0))
            case "host_up":
                host = _field(event, "host", int)
                self._hosts.setdefault(host, Stay(host, _field(event, "address", str, ""), now))
            case "host_lost":
                if stay := self._hosts.pop(_field(event, "host", int), None):
                    cause = _field(event, "cause", str, "") or "lost"
                    run.stays.append(replace(stay, end=now, cause=cause))
            case "world":
                run.platform = _field(event, "platform", str, "")
            case "step":
                self._step(event, now)
            case "remesh":
                self._change(event, now)
            case "eval":
                metrics = _field(event, "metrics", Mapping, {})
                losses = [value for name, value in metrics.items() if "loss" in name]
                if losses and not math.isnan(_loss(losses[0])):
                    run.evals[_field(event, "step", int)] = _loss(losses[0])
                run.evaluating += _field(event, "seconds", _NUMBER, 0.0)
            case "snapshot" | "checkpoint":
                run.saving += _field(event, "stall_s", _NUMBER, 0.0)
                if kind == "checkpoint":
                    run.checkpoints.append((now, _field(event, "step", int)))
            case "warning":
                run.warnings.append((now, _field(event, "message", str)))
            case "waiting":
                run.warnings.append((now, "Too few hosts were left, so the job waited for more."))
            case "end":
                run.status = _field(event, "status", str)
                run.message = _field(event, "message", str, "")

    def close(self) -> None:
        """Ends one start of the job."""
        self.run.stays += [replace(stay, end=self.run.seconds) for stay in self._hosts.values()]
        self._hosts = {}
        self._started(self.run.seconds)

    def _started(self, now: float) -> None:
        if self._starting_since is not None:
            self.run.starting += max(0.0, now - self._starting_since)
            self._starting_since = None

    def _roll_back(self, step: int) -> None:
        run = self.run
        while run.steps and run.steps[-1].step >= step:
            run.undone.append(run.steps.pop())

    def _step(self, event: Any, now: float) -> None:
        step = _field(event, "step", int)
        seconds = _field(event, "seconds", _NUMBER, max(0.0, now - self._free_since))
        self._started(now - seconds)
        self._roll_back(step)
        mesh = _field(event, "mesh", str, "")
        self.run.steps.append(Step(step, _loss(event.get("loss")), mesh, now, seconds))
        self._free_since = now

    def _change(self, event: Any, now: float) -> None:
        step, pause = _field(event, "step", int), _field(event, "pause_s", _NUMBER, 0.0)
        parts = [_field(event, part, _NUMBER, 0.0) for part in PAUSE_PARTS]
        old, new, reason, source = (
            _field(event, name, str, "") for name in ("from", "to", "reason", "source")
        )
        self._started(now - pause)
        self._roll_back(step)
        self._free_since = now
        self.run.changes.append(
            Change(
                step,
                old,
                new,
                reason,
                source,
                now,
                pause,
                (*parts, max(0.0, pause - sum(parts))),
                _field(event, "steps_lost", int, 0),
                _field(event, "bytes_moved", _NUMBER, None),
                _field(event, "bytes_between_hosts", _NUMBER, None),
            )
        )
