"""Seeded faults against the tiny job: `python -m tests.elastic.chaos --faults 100 --seed 0`.

A round is one job. It survives a fault if it trains on afterwards, and at its end every loss
must be NumPy's, no step skipped, its checkpoint right, and nothing of it left running.
"""

import argparse
import collections
import contextlib
import os
import random
import resource
import signal
import subprocess
import tempfile
import time
import traceback
from pathlib import Path

import psutil

from meshift import elastic
from tests.elastic import chaos_rendezvous
from tests.elastic.jobs import Job, assert_checkpoint_is_right, assert_undisturbed

HOSTS = 3
OPTIONS = {
    "hosts": HOSTS,
    "devices_per_host": 1,
    "snapshot_every": 2,
    "host_timeout": 6,
    "step_timeout": 9,
}


class Round:
    """Each fault is a method, which first adds the hosts that it needs."""

    def __init__(self, start, random, disk, triggers):
        self.start, self.random, self.disk, self.triggers = start, random, disk, triggers
        self.job = start()

    def pick(self, count=1):
        return self.random.sample(sorted(self.job.hosts()), count)

    def trains_on(self):
        """Waits for steps on a world of exactly the hosts that are there."""

        def steady():
            worlds, hosts = self.job.events("world"), self.job.hosts()
            if not worlds or set(worlds[-1]["hosts"]) != set(hosts):
                return False
            return (
                sum(e["time"] > max(since, worlds[-1]["time"]) for e in self.job.events("step")) > 2
            )

        since = time.time()
        self.job.until(steady, "training", pause=0.3)

    def has_hosts(self, count):
        if (have := len(self.job.hosts())) < count:
            most = max(count, HOSTS)
            for host in [elastic.join(self.job.out, wait=False) for _ in range(most - have)]:
                self.job.wait("host_up", host=host)
            self.trains_on()

    def kill(self, *hosts, how=signal.SIGKILL):
        self.job.hit(*hosts, how=how)
        for host in hosts:
            self.job.until(lambda host=host: host not in self.job.hosts(), f"loss of host {host}")

    def members(self, host):
        """The keeper, the fork server, the worker and its standby."""
        keeper = psutil.Process(self.job.hosts()[host])
        family = keeper.children(recursive=True)
        return [keeper, *sorted(family, key=lambda one: (one.create_time(), one.pid))]

    def recovered_from(self, source, after):
        event = self.job.wait("remesh", after=after)
        assert event["source"] == source, event
        return event

    def is_covered(self):
        """Waits for a snapshot of the present world, which one loss cannot destroy."""
        return self.job.wait("snapshot", after=self.job.events("world")[-1]["time"])["time"]

    def in_step(self):
        self.has_hosts(2)
        since = self.is_covered()
        time.sleep(self.random.uniform(0, 0.2))
        self.kill(*self.pick())
        self.recovered_from("snapshot", since)

    def in_snapshot(self):
        # With its keeper stopped, a host trains on until a snapshot is half made.
        self.has_hosts(2)
        since, (host,) = self.is_covered(), self.pick()
        self.members(host)[0].suspend()
        time.sleep(1)
        self.kill(host)
        self.recovered_from("snapshot", since)

    def in_recovery(self):
        self.has_hosts(3)
        first, second = self.pick(2)
        self.kill(first)
        time.sleep(self.random.uniform(0, 0.5))
        self.kill(second)

    def in_checkpoint(self):
        self.has_hosts(2)
        folder = self.job.out / "checkpoints"
        self.job.until(lambda: self.is_writing(folder), "checkpoint", pause=0.005)
        time.sleep(self.random.uniform(0, 0.02))
        self.kill(*self.pick())

    @staticmethod
    def is_writing(folder):
        return any(not (one.parent / "meshift.json").exists() for one in folder.glob("*/attempt-*"))

    def in_start_up(self):
        host = elastic.join(self.job.out, wait=False)
        self.job.wait("host_up", host=host)
        time.sleep(self.random.uniform(0, 3))
        self.kill(host)

    def two_at_once(self):
        self.has_hosts(3)
        self.kill(*self.pick(2))

    def third_at_once(self):
        self.has_hosts(6)
        since = self.is_covered()
        self.kill(*self.pick(2))
        self.recovered_from("snapshot", since)
        # Other faults count on the usual number of hosts.
        self.trains_on()
        self.leave()

    def wave_of_notices(self):
        self.has_hosts(3)
        since = self.is_covered()
        for host in self.pick(2):
            self.job.hit(host, how=signal.SIGTERM)
            time.sleep(self.random.uniform(0, 2))
        self.job.until(lambda: len(self.job.hosts()) == 1, "end of the wave")
        self.trains_on()
        assert not any(e["steps_lost"] for e in self.job.events("remesh") if e["time"] > since)

    def fleet_vanishes(self):
        """With the command that leads it. The same command then runs again."""
        time.sleep(self.random.uniform(0, 1))
        self.job.process.kill()
        self.job.hit(*self.job.hosts())
        self.job.process.wait()
        assert self.job.leftovers_after(10) == []
        saved = [0, *(e["step"] for e in self.job.history() if e["event"] == "checkpoint")][-1]
        self.job = self.start(resume=True)
        step = self.job.wait("world")["step"]
        # By this job, or by the last one.
        aside = f"The checkpoint of step {saved} is set aside"
        assert step >= saved or any(aside in e.get("message", "") for e in self.job.history())

    def sigstop(self):
        self.has_hosts(2)
        since = self.is_covered()
        self.kill(*self.pick(), how=signal.SIGSTOP)
        assert self.recovered_from("snapshot", since)["detect_s"] > 5

    def notice(self):
        self.has_hosts(2)
        since = self.is_covered()
        self.kill(*self.pick(), how=signal.SIGTERM)
        assert self.recovered_from("snapshot", since)["steps_lost"] == 0

    def leave(self):
        self.has_hosts(2)
        since = self.is_covered()
        elastic.leave(self.job.out, *self.pick())
        assert self.recovered_from("snapshot", since)["steps_lost"] == 0

    def device_fault(self):
        self.has_hosts(2)
        since = self.is_covered()
        (self.triggers / "ecc").touch()
        self.job.wait("host_lost", after=since, cause="device")
        self.recovered_from("snapshot", since)

    def exit_in_batch(self):
        since = self.is_covered()
        (self.triggers / "exit").touch()
        self.recovered_from("snapshot", since)

    def hung_batch(self):
        since = self.is_covered()
        (self.triggers / "stick").touch()
        assert self.recovered_from("snapshot", since)["steps_lost"] == 0

    def once_protected(self):
        self.has_hosts(3)
        since = self.is_covered()
        self.kill(*self.pick())
        since = self.job.wait(
            "protected", after=self.recovered_from("snapshot", since)["time"] - 1e-6
        )["time"]
        self.kill(*self.pick())
        self.recovered_from("snapshot", since)

    def damaged_checkpoint(self):
        self.has_hosts(3)
        newest = self.job.wait("checkpoint", after=time.time())
        files = [file for file in (self.job.out / newest["path"]).rglob("*") if file.is_file()]
        os.truncate(max(files, key=lambda file: file.stat().st_size), 100)
        self.kill(*self.pick(2))
        self.trains_on()
        # Another checkpoint may have been saved just before the hosts died.
        last = self.job.events("world")[-1]
        assert (last["source"], last["step"]) != ("checkpoint", newest["step"])

    def worker_alone(self):
        since = self.is_covered()
        victim = self.random.choice(self.members(*self.pick())[1:3])
        victim.send_signal(self.random.choice([9, 11, signal.SIGSTOP]))
        self.recovered_from("snapshot", since)

    def full_memory(self):
        # Snapshots are files in memory, so a limit on file size is to them a full /dev/shm.
        since, worker = time.time(), self.members(*self.pick())[2]
        limits = worker.rlimit(resource.RLIMIT_FSIZE)
        worker.rlimit(resource.RLIMIT_FSIZE, (64, limits[1]))
        self.job.until(lambda: self.has_warned("snapshot", since), "failed snapshot", pause=0.2)
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.rlimit(resource.RLIMIT_FSIZE, limits)

    def full_disk(self):
        # Events cannot be read while the disk is full, so wait out some checkpoints' worth.
        since, filler = time.time(), self.disk / "filler"
        for seconds in (4, 12, 36):  # On a busy machine, none may come in the first.
            with contextlib.suppress(OSError):
                filler.write_bytes(bytes(DISK_BYTES))
            time.sleep(seconds)
            filler.unlink()
            self.job.wait("checkpoint", after=time.time())
            if self.has_warned("checkpoint", since):
                return
        raise AssertionError("No warning of a failed checkpoint.")

    def has_warned(self, word, since):
        return any(word in e["message"] for e in self.job.events("warning") if e["time"] > since)


DISK_BYTES = 16 << 20
IN_MEMORY = [
    *("in_step", "in_snapshot", "in_recovery", "in_start_up", "two_at_once"),
    *("sigstop", "notice", "worker_alone", "full_memory", "third_at_once"),
    *("leave", "device_fault", "exit_in_batch", "hung_batch", "once_protected"),
    *("wave_of_notices", "fleet_vanishes"),
]
ON_DISK = ["in_checkpoint", "two_at_once", "full_disk", "damaged_checkpoint", "fleet_vanishes"]


@contextlib.contextmanager
def small_disk(folder):
    """A file system that can be filled, if this user may mount one."""
    mount = ["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "meshift-chaos", folder]
    mounted = os.geteuid() == 0 and not subprocess.run(mount, capture_output=True).returncode
    try:
        yield folder if mounted else None
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)


def play(folder, faults, seed, survived):
    """One round. Appends each fault to `survived` once the job has trained on after it."""
    chance, out = random.Random(seed), folder / "disk" / "run"
    out.parent.mkdir(parents=True)
    every = 30 if {"in_checkpoint", "full_disk", "damaged_checkpoint"} & set(faults) else None
    options = {**OPTIONS, "checkpoint_every": every, "output": folder / "output.txt"}
    options["troubles"] = [{"kind": k, "when": str(folder / k)} for k in ("ecc", "exit", "stick")]
    shared_before = set(Path("/dev/shm").glob("*"))
    with small_disk(out.parent) as disk, contextlib.ExitStack() as jobs:

        def start(**more):
            return jobs.enter_context(Job(out, patience=240, **options, **more))

        round_ = Round(start, chance, disk, folder)
        job = round_.job
        if faults[0] == "in_start_up":
            job.wait("host_up", host=(host := chance.randrange(HOSTS)))
            time.sleep(chance.uniform(0, 3))
            round_.kill(host)
        round_.trains_on()
        for at, fault in enumerate(faults):
            if fault == "full_disk" and not disk:
                continue
            if at or fault != "in_start_up":
                getattr(round_, fault)()
            round_.trains_on()
            survived.append(fault)
        job = round_.job
        assert job.end(signal.SIGTERM) == 1 and "Stopped by SIGTERM" in job.output(), job.output()
        assert_undisturbed(job.history())
        assert_checkpoint_is_right(out, job.events("step")[-1]["step"] + 1)
        assert all(
            (one / "meshift.json").exists()
            for one in out.glob("checkpoints/*")
            if ".damaged" not in one.name
        )
        assert job.leftovers_after(5) == []
        assert set(Path("/dev/shm").glob("*meshift*")) <= shared_before


def rounds(count, seed, kinds_of_round):
    """Shuffled rounds with `count` faults in all."""
    chance = random.Random(seed)
    for kinds in kinds_of_round * count:
        if count > 0:
            yield chance.sample(kinds, len(kinds))[:count]
        count -= len(kinds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rendezvous", action="store_true", help="Any host may lead, and die.")
    parser.add_argument("--only", nargs="+", metavar="FAULT", help="Deal just these kinds.")
    given = parser.parse_args()
    kinds = [chaos_rendezvous.FAULTS * 2] if given.rendezvous else [IN_MEMORY, ON_DISK * 2]
    kinds = [given.only] if given.only else kinds
    play_round = chaos_rendezvous.play if given.rendezvous else play
    tally, failed = collections.Counter(), 0
    for number, faults in enumerate(rounds(given.faults, given.seed, kinds)):
        survived, started = [], time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            try:
                play_round(Path(folder), faults, f"{given.seed}/{number}", survived)
                tally.update(survived)
            except Exception:
                failed += 1
                print(f"FAILED after {survived} of {faults}\n{traceback.format_exc()}")
        print(
            f"round {number}: {len(survived)} faults, {time.monotonic() - started:.0f} s",
            flush=True,
        )
    print(f"survived {tally.total()} of {given.faults}: {dict(tally)}")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
