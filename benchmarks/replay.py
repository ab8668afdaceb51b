"""Modelled goodput on a trace of machines: the real controller and keepers, on simulated hosts.

python benchmarks/replay.py --trace aws-p3-spot.csv

A line of the trace is `milliseconds,add or remove,machine`. A JSON file lists the starts and ends
of faults instead. Goodput is the share of the machines' time that goes on steps which are kept.
"""

import argparse
import math
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.elastic import modelled_fleet
from benchmarks.elastic.replaying import quiet_parts, replay
from benchmarks.elastic.spot_trace import host_seconds, kept_by_restarts, read_trace
from meshift.runs.goodput import PARTS

RESTARTS_S, UNSAVED_S = (60, 300, 900), 30
MOST_HOST_SECONDS = 1.5e6
"""In a longer trace, the time in which the job only trains is skipped."""


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", required=True, metavar="FILE")
    parser.add_argument("--hours", type=float, help="Replay only the first so many.")
    parser.add_argument("--skip", action="store_true", help="Skip quiet time, as in a long trace.")
    parser.add_argument("--machines", type=int, default=400, help="Of a cluster with faults.")
    parser.add_argument("--free", choices=modelled_fleet.COSTS, help="Set this cost to zero.")
    parser.add_argument("--in-pause", action="store_true", help="Connect no world beforehand.")
    given = parser.parse_args()
    if given.hours is not None and not given.hours > 0:
        parser.error("--hours must be more than 0.")
    try:
        return given, read_trace(given.trace, given.machines)
    except (OSError, ValueError) as error:
        parser.error(str(error))


def _span(seconds):
    return f"{seconds / 3600:.1f} hours" if seconds < 2 * 86400 else f"{seconds / 86400:.1f} days"


def main():
    given, (changes, is_of_faults) = _arguments()
    end = min(changes[-1].seconds, (given.hours or math.inf) * 3600)
    possible = host_seconds(changes, end)
    skips = given.skip or possible > MOST_HOST_SECONDS
    print("MODELLED. No cluster has run this. Assumed:", modelled_fleet.ASSUMED, sep="\n")
    print(f"a job that restarts does so only on a loss, and runs {UNSAVED_S} s of steps again")
    if given.free:
        print(f"but here, the cost of {given.free} is zero")
    print("\n| system | goodput | fall-backs to a checkpoint | most of the rest |")
    print("|---|---|---|---|", flush=True)

    def report(seconds):
        if skips:
            print(f"{_span(seconds)} of {_span(end)} are replayed.", file=sys.stderr)

    runs, hosts = [], max(1, round(possible / end))
    losses = {one.seconds for one in changes if not one.arrives and one.seconds < end}
    with modelled_fleet.assuming(given.free, in_pause=given.in_pause):
        quiet = quiet_parts(hosts, end / (1 + len(losses))) if skips else {}
        for name, notices in (("without", False), ("with", True))[: 1 if is_of_faults else 2]:
            runs.append(run := replay(changes, end, notices=notices, skips=skips, report=report))
            shares = run.shares(possible, quiet)
            kept, digits = shares.pop("kept"), 3 if skips else 1
            rest = ", ".join(f"{PARTS[part]} {x:.{digits}%}" for part, x in shares.most_common(6))
            row = f"| meshift, {name} notices | {kept:.2%} | {run.fall_backs} | {rest} |"
            print(row, flush=True)
    for seconds in RESTARTS_S:
        share = kept_by_restarts(changes, end, seconds, UNSAVED_S) / possible
        print(f"| restarts of {seconds} s | {share:.2%} | at each loss | |")
    count = sum(0 < change.seconds < end for change in changes)
    print(f"\nThat is over {_span(end)}, in which a machine came or went {count} times.")
    if skips:
        print(
            f"In {runs[0].skipped / possible:.1%} of that time the hosts only trained. That was"
            f" skipped, and counts at {quiet['kept']:.2%}, as simulated for {hosts} hosts."
        )
    if violations := [violation for run in runs for violation in run.violations]:
        raise SystemExit(f"That is not to be trusted: {violations[0]}")


if __name__ == "__main__":
    main()
