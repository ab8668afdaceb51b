"""Finds, from their tallies, hosts whose scripts have made different calls. Pure.

Hosts that agree are only ahead of or behind each other, so tallies of different moments compare.
A host has parted from another if it has made a call that the other can no longer make in order:
the other is in a later step, has made a call of its own instead, has made as many calls without it,
or rests at the same place.
"""

import collections
from collections.abc import Mapping

from meshift.elastic.controller.roster import hosts_text
from meshift.elastic.job import TrainingError
from meshift.elastic.protocol.failure import Cause, Failure
from meshift.elastic.protocol.messages import BEGINS_STEP, COMMITS, LEAVES_LOOP, Counted, Tally

_MEND = (
    "Every host must make the same calls. Compute on all hosts, and use job.is_first only to print"
    " or write the result."
)
_LOOP_MEND = (
    "Let all decide by the same values, such as a loss, and not by the clock or job.is_first."
)


def find_divergence(tallies: Mapping[int, Tally], *, at_rest: bool = False) -> Failure | None:
    """`tallies` are in rank order. The failure's `step` is the first in which they differ."""
    alike: dict[Tally, list[int]] = {}
    for host, tally in sorted(tallies.items()):
        alike.setdefault(tally, []).append(host)
    if len(alike) < 2:
        return None
    # Where any two differ, one of them differs from the host that has got furthest.
    furthest = max(alike, key=lambda one: (one.step, sum(call.count for call in one.calls)))
    found = [
        (call, ahead)
        for tally in alike
        for ahead, behind in ((tally, furthest), (furthest, tally))
        for call in _unmatched(ahead, behind, at_rest)
    ]
    if not found:
        return None
    totals = {tally: _totals(tally) for tally in alike}

    def lacking_hosts(call: Counted, maker: Tally) -> list[int]:
        fewer = (one for one in alike if totals[one][call.what] < totals[maker][call.what])
        return [host for one in fewer for host in alike[one]]

    soonest = min(call.last_turn for call, _ in found)

    def blame(pair: tuple[Counted, Tally]) -> tuple[object, ...]:
        """The earliest; then one that the others never made, that few made, or the first host."""
        call, lacking = pair[0], lacking_hosts(*pair)
        # A host that is stuck in a call of its own leaves no loop either.
        is_break = call.what == LEAVES_LOOP and call.last_turn <= soonest
        kind = (not is_break, call.what in (BEGINS_STEP, COMMITS, LEAVES_LOOP))
        return call.first_step, kind, call.count, -len(lacking), next(iter(tallies)) in lacking

    call, maker = min(found, key=blame)
    lacking = lacking_hosts(call, maker)
    makers, others = hosts_text(tallies.keys() - lacking), hosts_text(lacking)
    if call.what == LEAVES_LOOP:
        message = (
            f"The script left its loop at {call.line} after {call.first_step} steps on {makers},"
            f" and not on {others}. {_LOOP_MEND}"
        )
    else:
        name = call.what.partition("#")[0]
        message = (
            f"At step {call.first_step}, {call.line} called {name} on {makers}, and not on"
            f" {others}. {_MEND}"
        )
    return Failure(Cause.DIVERGED, message, step=call.first_step, kind=TrainingError.__name__)


def _totals(tally: Tally) -> collections.Counter[str]:
    """Two branches of an `if` may make the same call from different lines."""
    totals = collections.Counter[str]()
    for call in tally.calls:
        totals[call.what] += call.count
    return totals


def _unmatched(tally: Tally, other: Tally, at_rest: bool) -> list[Counted]:
    """With `count` as what the other made at that line, and `first_step` as the step to blame."""
    mine, theirs = _totals(tally), _totals(other)
    is_final = at_rest or bool(theirs - mine)
    there = {(call.what, call.line): call.count for call in other.calls}
    found = []
    for what in mine - theirs:
        calls = [call for call in tally.calls if call.what == what]
        is_passed = max(call.last_turn for call in calls) <= theirs.total()
        if is_final or is_passed or max(call.last_step for call in calls) < other.step:
            for call in calls:
                if (count := there.get((what, call.line), 0)) < call.count:
                    step = call.last_step if count else call.first_step
                    found.append(call._replace(count=count, first_step=step))
    return found
