"""Where a run's machine time went, worked out from its events. Reads no file and no clock.

The run's time is cut into spans that neither overlap nor leave a gap, so the parts add up whatever
the log says. Steps and stalls share out the span that they fall in, and are not laid on the clock
one by one: an event is stamped when the controller hears of it, which may be late.
"""

import bisect
import itertools
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from meshift.runs import events

PARTS = {
    "kept": "kept steps",
    "detect": "detection",
    "world": "new worlds",
    "move": "moves",
    "compile": "compiling",
    "undone": "steps run again",
    "snapshots": "snapshots",
    "checkpoints": "checkpoints",
    "evaluating": "evaluation",
    "starting": "start-up",
    "finishing": "finishing",
    "waiting": "waiting for hosts",
    "idle": "idle hosts",
    "other": "other",
}
"""Each part's key, and its name in a sentence."""

_STALLS = ("snapshots", "checkpoints", "evaluating", "compile")
_LEAST_SHOWN = 0.0005
_MOST_IN_A_SENTENCE = 4


@dataclass(frozen=True)
class Goodput:
    """A run's machine time, which counts each second once for every host that was there.

    Attributes:
        share: The part of it that went on steps whose result was kept, from 0 to 1.
        share_after_start: The same, with start-up left out.
        host_seconds: All of it.
        parts: Host-seconds by what they went on. They add up to `host_seconds`.
    """

    share: float
    share_after_start: float
    host_seconds: float
    parts: dict[str, float]

    def waste(self) -> list[tuple[str, float]]:
        """The name and share of each other part that rounds to 0.1% or more, largest first."""
        least = _LEAST_SHOWN * self.host_seconds
        found = [
            (PARTS[part], spent / self.host_seconds)
            for part, spent in self.parts.items()
            if part != "kept" and spent > least
        ]
        return sorted(found, key=lambda pair: -pair[1])

    def headline(self) -> str:
        whole, after = f"{self.share:.1%}", f"{self.share_after_start:.1%}"
        return whole if whole == after else f"{whole}, or {after} after start-up"

    def sentence(self) -> str:
        waste = self.waste()
        if len(waste) > _MOST_IN_A_SENTENCE + 1:
            small = sum(share for _, share in waste[_MOST_IN_A_SENTENCE:])
            waste[_MOST_IN_A_SENTENCE:] = [("smaller parts", small)]
        named = [f"{name} ({share:.1%})" for name, share in waste]
        listed = " and ".join(filter(None, [", ".join(named[:-1]), *named[-1:]]))
        return f"Goodput was {self.headline()}{listed and '; the rest went on '}{listed}."


def goodput(logged: Iterable[events.Event]) -> Goodput | None:
    """The goodput of a run, live or not, or None if no time has passed in its log."""
    ledger = Ledger()
    for event in logged:
        ledger.take(event)
    return ledger.goodput()


class _Fleet(NamedTuple):
    """The hosts from `since` until the next change."""

    since: float
    hosts: int
    waits: bool = False


@dataclass
class _Span:
    """The time from `since` until the next span.

    Attributes:
        rest: The part that gets what no step and no stall accounts for.
        members: The hosts that train, or None while there is no world to train in.
        steps, seconds: The steps that are kept so far, and the time of each.
        undone: The time of the others.
    """

    since: float
    rest: str
    members: float | None = None
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    seconds: "array[float]" = field(default_factory=lambda: array("d"))
    undone: float = 0.0


class Ledger:
    """Takes a run's events in order. Its clock stands still until a job resumes."""

    def __init__(self) -> None:
        self._origin: float | None = None
        self._now = self._rested = 0.0
        self._spans = [_Span(0.0, "starting")]
        self._with_steps: list[_Span] = []
        self._fleets = [_Fleet(0.0, 1)]
        self._hosts: set[int] = set()
        self._members = float("inf")
        self._last_arrival: int | None = None
        self._stalls = {part: (array("d"), array("d")) for part in _STALLS}

    def take(self, event: events.Event) -> None:
        if not event.time:
            return
        if self._origin is None or type(event) is events.Start:
            self._origin = event.time - self._now
        now = self._now = max(self._now, event.time - self._origin)
        match event:
            case events.Step():
                self._step(event.step, event.seconds or now - self._rested)
            case events.SnapshotTaken():
                self._stall("snapshots", event.stall_s, event.seconds)
            case events.CheckpointSaved():
                self._stall("checkpoints", event.stall_s, event.seconds)
            case events.Eval():
                self._stall("evaluating", event.seconds, event.seconds)
            case events.Compiled():
                self._stall("compile", event.stall_s, event.seconds)
            case events.Start():
                self._start(event)
            case events.HostUp():
                self._arrive(event.host)
            case events.HostLost() if event.host in self._hosts:
                self._break_off("undone")
                self._hosts.remove(event.host)
                self._fleets.append(_Fleet(now, len(self._hosts), self._fleets[-1].waits))
            case events.Waiting():
                self._fleets.append(_Fleet(now, self._fleets[-1].hosts, waits=True))
                self._last_arrival = None
            case events.WorldFormed():
                self._members = len(event.hosts) or self._members
            case events.Remesh():
                self._pause(event)
            case events.End():
                self._break_off("finishing")

    def _cut(self, span: _Span) -> None:
        span.since = min(max(span.since, self._spans[-1].since), self._now)
        self._spans.append(span)

    def _break_off(self, part: str) -> None:
        """Gives the time since the last step to a part. A step that is cut short has no event."""
        if members := self._spans[-1].members:
            self._cut(_Span(self._rested, part, members))

    def _start(self, event: events.Start) -> None:
        self._cut(_Span(self._now, "starting"))
        self._fleets.append(_Fleet(self._now, event.hosts or 1))
        self._hosts, self._members, self._rested = set(), float("inf"), self._now
        self._roll_back(event.step)

    def _arrive(self, host: int) -> None:
        self._hosts.add(host)
        last = self._fleets[-1]
        if self._spans[-1].rest == "starting" and not last.waits:
            # A job's first hosts were there from its start, though they answer later.
            self._fleets[-1] = last._replace(hosts=len(self._hosts))
        else:
            self._last_arrival = len(self._fleets)
            self._fleets.append(_Fleet(self._now, len(self._hosts), last.waits))

    def _go_on(self, since: float) -> None:
        """Training begins. A wait for hosts was over when the last of them came."""
        if (last := self._fleets[-1]).waits:
            self._fleets.append(_Fleet(max(since, last.since), last.hosts))
            for at in range(self._last_arrival or len(self._fleets), len(self._fleets)):
                self._fleets[at] = self._fleets[at]._replace(waits=False)
        self._cut(_Span(since, "other", self._members))

    def _step(self, step: int, seconds: float) -> None:
        if self._spans[-1].rest != "other":
            self._go_on(self._now - seconds)
        self._roll_back(step)
        span, self._rested = self._spans[-1], self._now
        if not span.steps:
            self._with_steps.append(span)
        span.steps.append(step)
        span.seconds.append(seconds)

    def _roll_back(self, step: int) -> None:
        while self._with_steps and (span := self._with_steps[-1]).steps[-1] >= step:
            span.steps.pop()
            span.undone += span.seconds.pop()
            if not span.steps:
                self._with_steps.pop()

    def _stall(self, part: str, stall: float, seconds: float) -> None:
        """Notes a stall at the start of work that took `seconds` and has just ended."""
        middles, lengths = self._stalls[part]
        middles.append(self._now - max(stall, seconds) + stall / 2)
        lengths.append(stall)

    def _pause(self, event: events.Remesh) -> None:
        since = self._now - event.pause_s
        if event.reason is events.Reason.HOST_LOST:
            self._break_off("undone")
        lengths = (event.detect_s, event.world_s, event.move_s, event.compile_s)
        starts = itertools.accumulate(lengths, initial=since)
        for part, start in zip(
            ("detect", "world", "move", "compile", "other"), starts, strict=True
        ):
            self._cut(_Span(max(start, self._rested), part))
        self._members, self._rested = event.hosts or self._members, self._now
        self._go_on(self._now)
        self._roll_back(event.step)

    def goodput(self) -> Goodput | None:
        """That of the events so far, or None if no time has passed."""
        parts = dict.fromkeys(PARTS, 0.0)
        for span, stalls, fleets in zip(self._spans, self._stalled(), self._manned(), strict=True):
            seconds = working = 0.0
            for length, fleet in fleets:
                if fleet.waits:
                    parts["waiting"] += length * fleet.hosts
                    continue
                members = min(fleet.hosts, span.members or fleet.hosts)
                parts["idle"] += length * (fleet.hosts - members)
                seconds, working = seconds + length, working + length * members
            for part, share in _shared_out(span, stalls, seconds):
                parts[part] += share * working
        if not (total := sum(parts.values())):
            return None
        running = sum(spent for part, spent in parts.items() if part != "starting")
        return Goodput(parts["kept"] / total, parts["kept"] / (running or 1), total, parts)

    def _stalled(self) -> list[dict[str, float]]:
        """The stalls of each span. One that falls in a pause or in start-up is counted there."""
        starts = [span.since for span in self._spans]
        found = [dict.fromkeys(_STALLS, 0.0) for _ in starts]
        for part, (middles, lengths) in self._stalls.items():
            for middle, length in zip(middles, lengths, strict=True):
                at = bisect.bisect(starts, middle, lo=1) - 1
                if self._spans[at].members:
                    found[at][part] += length
        return found

    def _manned(self) -> Iterator[list[tuple[float, _Fleet]]]:
        """For each span, the fleets that it had, and for how long."""
        starts = [fleet.since for fleet in self._fleets]
        for since, until in itertools.pairwise([*(span.since for span in self._spans), self._now]):
            first = bisect.bisect(starts, since) - 1
            stop = max(first + 1, bisect.bisect_left(starts, until))
            cuts = itertools.pairwise([since, *starts[first + 1 : stop], until])
            yield list(zip((b - a for a, b in cuts), self._fleets[first:stop], strict=True))


def _shared_out(
    span: _Span, stalls: dict[str, float], seconds: float
) -> Iterator[tuple[str, float]]:
    """Shares that add up to 1. Stalls come first, so one within a step is not taken for work."""
    left = seconds
    for claims in (stalls, {"kept": sum(span.seconds), "undone": span.undone}):
        claimed = sum(claims.values())
        if granted := min(claimed, left):
            yield from ((part, one / claimed * granted / seconds) for part, one in claims.items())
            left -= granted
    if left:
        yield span.rest, left / seconds
