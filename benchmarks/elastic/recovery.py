"""Times growth and recovery from `kill -9` beside a restart from a checkpoint.

    python benchmarks/elastic/recovery.py --data TEXT [--model distilbert/distilgpt2] [--kills 3]

`meshift train` runs on three hosts of one device. Once a standby is ready, rank 0's whole group is
killed, and the clock stops when the next step starts. A host is added back after each kill, and at
last a fourth. The peer is the same job, restarted from its checkpoint on two hosts, with warm file
caches, no snapshots, and no time counted for noticing the death.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from meshift import elastic
from meshift.notation import bytes_text

DEADLINE_SECONDS = 600


def read_events(out):
    log = out / "events.jsonl"
    return list(map(json.loads, log.read_text().split("\n")[:-1])) if log.exists() else []


def training(out, given, *flags):
    command = [sys.executable, "-m", "meshift", "train", "--model", given.model, "--out", out]
    command += ["--data", given.data, "--steps", "10000", "--batch", "6", "--seq", "32"]
    return watched([*command, "--devices-per-host", "1", *flags], out)


@contextlib.contextmanager
def watched(command, out):
    """Yields a job's process, and a function that waits for an event."""
    job = subprocess.Popen(command, stdout=subprocess.DEVNULL)

    def wait(kind, after=0.0):
        end = time.monotonic() + DEADLINE_SECONDS
        while job.poll() is None and time.monotonic() < end:
            for event in read_events(out):
                if event["event"] == kind and event["time"] > after:
                    return event
            time.sleep(0.1)
        sys.exit(f"The job gave no {kind} event.")

    try:
        yield job, wait
    finally:
        job.kill()
        job.wait()


def recover(out, wait, since):
    """Kills rank 0, and returns the seconds in all and in each part."""
    world = wait("world", since)
    wait("step", wait("standby", world["time"])["time"])
    pgid = next(h["pgid"] for h in elastic.status(out).hosts if h["host"] == world["hosts"][0])
    killed = time.time()
    os.killpg(pgid, signal.SIGKILL)
    event = wait("remesh", killed)
    if event["source"] != "snapshot":
        sys.exit(f"The job did not recover from memory: {event}")
    total, first = event["time"] - killed, wait("step", event["time"])
    parts = {part: event[f"{part}_s"] for part in ("world", "move", "compile")}
    return {"all": total, "detect": total - sum(parts.values()), **parts, "step": first["seconds"]}


def describe_snapshots(events):
    """Their cost in the first world, leaving out the first in each slot, which maps its pages."""
    first_loss = next(e["time"] for e in events if e["event"] == "host_lost")
    taken = [e for e in events if e["event"] == "snapshot" and e["time"] < first_loss]
    later = taken[2:] or taken[-1:]
    stall, cpu = (statistics.median(e[name] for e in later) for name in ("stall_s", "cpu_s"))
    print(f"snapshot: training stands still for {stall:.2f} s, copying takes {cpu:.2f} s of a core")
    if len(taken) > 1:
        cost = sum(event["stall_s"] + event["cpu_s"] for event in taken[:-1])
        share = cost / (taken[-1]["time"] - taken[0]["time"])
        print(f"  both together: {share:.1%} of the time, over {len(taken)} snapshots")
    share, held = taken[-1]["bytes"], taken[-1]["held_bytes"]
    print(
        f"  a keeper holds {bytes_text(held)}: {held / share:.2f} x its {bytes_text(share)} share"
    )


def describe_placement(events):
    for event in events:
        if event["event"] == "remesh" and "bytes_in_rank_order" in event:
            placed, plain = event["bytes_between_hosts"], event["bytes_in_rank_order"]
            print(f"{event['reason']}: {bytes_text(placed)} sent, {bytes_text(plain)} unplaced")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--kills", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        out, pauses, since = Path(folder, "run"), [], 0.0
        with training(out, given, "--hosts", "3") as (job, wait):
            for _ in range(3):
                since = wait("snapshot", since)["time"]
            since = 0.0
            for _ in range(given.kills):
                pauses.append(recover(out, wait, since))
                print("kill:", ", ".join(f"{name} {s:.2f} s" for name, s in pauses[-1].items()))
                since = time.time()
                elastic.join(out)
            wait("standby", wait("world", since)["time"])
            since = time.time()
            elastic.join(out)
            growth = wait("remesh", since)
            parts = (f"{part} {growth[f'{part}_s']:.2f} s" for part in ("world", "move", "compile"))
            print(f"growth to {growth['to']}: all {growth['pause_s']:.2f} s,", ", ".join(parts))
            job.terminate()
            job.wait(DEADLINE_SECONDS)
        # Keepers leave a checkpoint out of the page cache.
        for file in filter(Path.is_file, Path(out, "checkpoints").rglob("*")):
            file.read_bytes()
        events, started = read_events(out), time.time()
        flags = ("--hosts", "2", "--mesh", "fsdp=2", "--resume", "--snapshot-every", "0")
        with training(out, given, *flags) as (job, wait):
            restart, first = wait("world", started)["time"] - started, wait("step", started)
    recovery = statistics.median(pause["all"] for pause in pauses)
    print(f"restart: all {restart:.2f} s, step {first['seconds']:.2f} s")
    print(f"recovery takes {recovery / restart:.2f} of the time of a restart (median)")
    print(f"growth takes {growth['pause_s'] / restart:.2f} of it")
    describe_snapshots(events)
    describe_placement(events)


if __name__ == "__main__":
    main()
