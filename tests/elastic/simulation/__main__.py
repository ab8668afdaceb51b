"""The real controller and keepers on a virtual clock and network, under seeded faults.

A seed decides the whole run: whether any host may lead, and whether the job is a script.

python -m tests.elastic.simulation --faults 100000 --processes 2
python -m tests.elastic.simulation --replay SEED
"""

import argparse
import collections
import itertools
import multiprocessing
import random
import signal
import time

from meshift.runs.events import WorldFormed
from tests.elastic.simulation.rendezvous import Rendezvous
from tests.elastic.simulation.scenario import Run, play

_MOST_SECONDS = 600


def play_seed(seed):
    return play(seed, kind=random.Random(f"kind {seed}").choice([Run, Rendezvous]))


def _spins(*_):
    raise SystemExit(f"It has used {_MOST_SECONDS} s of CPU.")


def outcome(seed):
    """Its kind, hosts, faults, first violation, counts of how it went, and seconds of CPU."""
    started = time.process_time()
    signal.signal(signal.SIGVTALRM, _spins)
    signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_SECONDS)
    try:
        run = play_seed(seed)
    except (Exception, SystemExit) as error:
        return "crashed", 0, [], repr(error), {}, time.process_time() - started
    kind = f"{'script' if run.options.scripted else 'run'}, {run.leadership}"
    violation = next(iter(run.judge.violations), "")
    counts = {}
    if run.script:
        worlds = (one for one in run.judge.events if isinstance(one, WorldFormed) and one.step)
        counts = {"runs": 1, "finished": int(run.is_done), "stopped for a slip": run.refusals}
        counts |= {"recoveries": len([*worlds]), "unchecked, with a warning": run.judge.unchecked}
    return kind, run.options.hosts, run.faults, violation, counts, time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="That of the first run.")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--replay", type=int, help="Print everything that happens in one run.")
    given = parser.parse_args()
    if given.replay is not None:
        run = play_seed(given.replay)
        print(run.leadership, run.options, run.script, *run.story, *run.judge.violations, sep="\n")
        raise SystemExit(bool(run.judge.violations))
    faults, kinds, scripts = (collections.Counter() for _ in range(3))
    sizes, failed, seconds = [], 0, 0.0
    # Runs leave tasks behind, which would slow a process that lasted.
    with multiprocessing.get_context("fork").Pool(given.processes, maxtasksperchild=100) as pool:
        # No run has no faults unless it fails, so these seeds are enough.
        seeds = range(given.seed, given.seed + given.faults)
        for seed, found in zip(itertools.count(given.seed), pool.imap(outcome, seeds)):
            kind, hosts, dealt, violation, counts, spent = found
            scripts.update(counts)
            faults.update(dealt)
            kinds[kind] += len(dealt)
            sizes.append(hosts)
            failed, seconds = failed + bool(violation), seconds + spent
            if violation:
                print(f"seed {seed}, {kind}, {hosts} hosts: {violation}", flush=True)
            if len(sizes) % 100 == 0:
                print(f"{faults.total()} faults so far, up to seed {seed}", flush=True)
            if faults.total() >= given.faults:
                break
    print(f"{faults.total()} faults in {len(sizes)} runs of {min(sizes)} to {max(sizes)} hosts,")
    print(f"{seconds:.0f} s of CPU: {failed} runs failed.", f"Faults: {dict(kinds)}", sep="\n")
    print(f"Scripts: {dict(scripts)}", dict(faults), sep="\n")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
