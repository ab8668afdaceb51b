"""Goodput through a trace of deaths, notices and arrivals: meshift, a restart, and torchft.

    python benchmarks/goodput.py --torchft-python VENV/bin/python

For each seed, every system lives through the same trace, laid out in its own undisturbed steps. Its
result goes to OUT/seed-N/SYSTEM.json. The table and OUT/goodput.svg take in every result there that
is of the same job, so `--systems restart` runs one again. docs/benchmarks.md has the method.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.elastic.goodput.plot import draw
from benchmarks.elastic.goodput.score import WASTE, History, quiet_seconds, score
from benchmarks.elastic.goodput.systems import FEWEST_QUIET_STEPS, SYSTEMS
from benchmarks.elastic.goodput.trace import FIRST_HOSTS, SIZES, make_trace
from meshift.data.encoder import load_encoder

TERMS = ("model", "batch", "seq", "seed", "events", "gap", "notice_seconds")


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--out", type=Path, default=Path("build/goodput"), help="the folder for results")
    add("--systems", nargs="*", choices=SYSTEMS, default=list(SYSTEMS), help="none: only report")
    add("--torchft-python", default=sys.executable, help="a Python with torchft and transformers")
    add("--torchft-timeout", type=float, default=5.0, help="Gloo's, in seconds; more than a step")
    add("--model", default="distilbert/distilgpt2", help="a GPT-2: its name or its folder")
    add("--data", type=Path, help="a text file; by default, the pages of the manual")
    add("--batch", type=int, default=12)
    add("--seq", type=int, default=32)
    add("--seed", type=int, nargs="+", default=[0, 1, 2], help="of each trace")
    add("--events", type=int, default=12, help="changes of hosts")
    add("--gap", type=float, default=20.0, help="the mean steps between two changes")
    add("--notice-seconds", type=float, default=30.0, help="from a notice until the host is killed")
    add("--timed-steps", type=int, default=8, help="for a speed that is timed before the trace")
    add("--checkpoint-every", type=int, help="for the restart; by default, the best interval")
    given = parser.parse_args()
    sizes = ("batch", "seq", "events", "gap", "checkpoint_every")
    for name in (*sizes, "notice_seconds", "torchft_timeout"):
        if (value := getattr(given, name)) is not None and not value > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0.")
    if given.timed_steps < FEWEST_QUIET_STEPS:
        parser.error(f"--timed-steps must be at least {FEWEST_QUIET_STEPS}.")
    if any(given.batch % hosts for hosts in SIZES):
        parser.error("--batch must divide among 2, 3 and 4 hosts. Give a multiple of 12.")
    if given.data and not given.data.is_file():
        parser.error(f"--data {given.data} is not a file.")
    if "torchft" in given.systems and not has_torchft(given.torchft_python):
        parser.error(
            f"{given.torchft_python} lacks torchft or transformers. Install as docs/benchmarks.md"
            " says and give --torchft-python, or leave it out with --systems meshift restart."
        )
    return given


def has_torchft(python):
    command = [python, "-c", "import torchft, transformers"]
    return shutil.which(python) and not subprocess.run(command, timeout=300).returncode


def make_job(given, folder):
    """The job with its model in a folder, and its text as rows of tokens for the peers."""
    job = argparse.Namespace(**vars(given), tokens=folder / "tokens.npy")
    if not os.path.isdir(job.model):
        from huggingface_hub import hf_hub_download

        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            job.model = Path(hf_hub_download(given.model, name)).parent
    if json.loads(Path(job.model, "config.json").read_text()).get("n_embd", 1) % 12:
        sys.exit(f"--model {given.model} must be a GPT-2 whose n_embd divides by 2, 3 and 4 hosts.")
    if not job.data:
        pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
        job.data = folder / "text.txt"
        job.data.write_bytes(b"".join(page.read_bytes() for page in pages))
    encoder = load_encoder(Path(job.model, "tokenizer.json").read_bytes(), end_of_text=0)
    ids = np.array(encoder.encode([job.data.read_text(encoding="utf-8")])[0], "i4")
    if len(ids) <= job.seq:
        sys.exit(f"--data {job.data} has {len(ids)} tokens. Give more than --seq {job.seq}.")
    np.save(job.tokens, ids[: len(ids) - len(ids) % (job.seq + 1)].reshape(-1, job.seq + 1))
    return job


def measure(name, job, trace, folder):
    started = time.time()
    with contextlib.closing(SYSTEMS[name](job, folder / name)) as system:
        system.prepare(trace)
        times = replay(system, trace)
        return {
            "times": times,
            "undisturbed": {hosts: system.undisturbed(hosts) for hosts in sizes_of(trace)},
            "history": dataclasses.asdict(system.history),
            "tuning": system.tuning,
            "doubts": system.doubts,
            "took": time.time() - started,
        }


def sizes_of(trace):
    return sorted({FIRST_HOSTS, *(change.hosts for change in trace)})


def replay(system, trace):
    """Changes come by the clock, whatever the job is doing. Returns when they came, and the end."""

    def leave_alone(since, steps, hosts):
        system.run_until(lambda: since + steps * system.pace(hosts) <= time.time())

    system.pace(FIRST_HOSTS)
    # Or the first change would always come just as a step ends.
    leave_alone(time.time(), 0.5, FIRST_HOSTS)
    times = []
    for change in trace:
        times.append(time.time())
        system.change(change.kind, change.host)
        leave_alone(times[-1], change.steps, change.hosts)
        print(
            f"{system.folder.name}: {change.kind} of host {change.host}, then"
            f" {time.time() - times[-1]:.0f} s on {change.hosts} hosts,"
            f" to step {system.history.steps[-1].number}",
            file=sys.stderr,
        )
    times.append(time.time())
    # The next step shows whether the last ones were kept.
    system.run_until(lambda: system.history.steps[-1].end > times[-1], "step after the trace")
    return times


def speeds(trace, result, history):
    """The seconds of its quiet steps, by the number of hosts. A machine's speed drifts, so steps
    that were timed before the trace serve only where it has too few."""
    sizes = (change.hosts for change in trace)
    quiet = quiet_seconds(history, [(0.0, FIRST_HOSTS), *zip(result["times"], sizes, strict=False)])
    enough = {n: timed for n, timed in quiet.items() if len(timed) >= FEWEST_QUIET_STEPS}
    return {int(n): enough.get(int(n), timed) for n, timed in result["undisturbed"].items()}


def means(timed):
    return {int(hosts): statistics.mean(seconds) for hosts, seconds in timed.items()}


def read_results(out, terms, trace):
    results = {}
    for name in SYSTEMS:
        if not (file := out / f"{name}.json").exists():
            continue
        if (result := json.loads(file.read_text()))["terms"] != terms:
            print(f"{file} is left out, since it is of another job: {result['terms']}")
            continue
        timed = speeds(trace, result, history := History.of(**result["history"]))
        scored = score(trace, result["times"], pace := means(timed), history)
        results[name] = result | {"timed": timed, "pace": pace, "history": history}
        results[name] |= {"trace": trace, "score": scored}
    return results


def print_table(runs):
    """`runs` has each system's results by seed. Rows give the mean over its seeds."""

    def row(label, cells):
        print(f"| {label} |", *(f"{cell} |" for cell in cells))

    def mean_row(label, figure, form):
        found = ([figure(one) for one in each.values()] for each in runs.values())
        known = ([one for one in each if one is not None] for each in found)
        row(label, (form.format(statistics.mean(each)) if each else "" for each in known))

    print()
    row("", runs)
    print("|---" * (1 + len(runs)) + "|")
    mean_row("**goodput**", lambda one: one["score"].goodput, "**{:.1%}**")
    for seed in sorted({seed for each in runs.values() for seed in each}):
        cells = (f"{x[seed]['score'].goodput:.1%}" if seed in x else "" for x in runs.values())
        row(f"goodput with seed {seed}", cells)
    for part, label in WASTE.items():
        mean_row(
            label, lambda x, part=part: x["score"].waste[part] / x["score"].possible, "{:z.1%}"
        )
    mean_row("steps possible", lambda one: one["score"].possible, "{:.1f}")
    mean_row("steps kept, as a plain count", lambda one: one["score"].counted, "{:.1f}")
    for n in SIZES:
        mean_row(f"undisturbed step on {n} hosts, s", lambda x, n=n: x["pace"].get(n), "{:.3g}")
        mean_row("steps timed for that", lambda x, n=n: len(x["timed"].get(n, ())), "{:.0f}")
    mean_row("minutes that a run took", lambda one: one["took"] / 60, "{:.1f}")
    print()


def print_remarks(name, seed, result):
    if name == "meshift":
        before = means(result["undisturbed"])
        goodput = score(result["trace"], result["times"], before, result["history"]).goodput
        listed = ", ".join(f"{seconds:.3g}" for seconds in before.values())
        print(f"- {name}, seed {seed}, against the run before ({listed} s a step): {goodput:.1%}")
    for setting, value in result["tuning"].items():
        print(f"- {name}, seed {seed}, {setting}: {value}")
    if doubts := result["doubts"]:
        print(f"- {name}, seed {seed}, IS IN DOUBT: {'; '.join(doubts[:5])}")


def report(given, runs):
    print_table(runs)
    for name, each in runs.items():
        for seed, result in each.items():
            print_remarks(name, seed, result)
    scores = {name: {seed: x["score"] for seed, x in each.items()} for name, each in runs.items()}
    seed, shown = next(iter(next(iter(runs.values())).items()))
    job = f"{Path(given.model).name}, batch {given.batch} of {given.seq} tokens"
    title = f"{job}, on 2 to 4 CPU hosts of one machine"
    draw(shown["trace"], seed, scores, title, given.out / "goodput.svg")
    print(f"\nThe plot is {given.out / 'goodput.svg'}")


def run_seed(given, seed):
    """Every system's result with this seed, and the names of those that failed."""
    given = argparse.Namespace(**vars(given) | {"seed": seed, "out": given.out / f"seed-{seed}"})
    trace, failed = make_trace(seed, given.events, given.gap), []
    terms = {name: getattr(given, name) for name in TERMS}
    given.out.mkdir(parents=True, exist_ok=True)
    for name in given.systems:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            job = make_job(given, Path(folder))
            try:
                result = measure(name, job, trace, Path(folder))
            except Exception:
                traceback.print_exc()
                failed.append(name)
            else:
                (given.out / f"{name}.json").write_text(json.dumps({"terms": terms} | result))
    found = read_results(given.out, terms, trace)
    return {name: result for name, result in found.items() if name not in failed}, failed


def main():
    given = arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    runs, failures = {name: {} for name in SYSTEMS}, []
    for seed in given.seed:
        results, failed = run_seed(given, seed)
        failures += [f"--seed {seed} --systems {' '.join(failed)}"] if failed else []
        for name, result in results.items():
            runs[name][seed] = result
    if runs := {name: each for name, each in runs.items() if each}:
        report(given, runs)
    if failures:
        sys.exit(f"The logs are in {given.out}. Try again with {', and with '.join(failures)}.")
    if not runs:
        sys.exit(f"{given.out} has no result of this job. Name a system with --systems.")


if __name__ == "__main__":
    main()
