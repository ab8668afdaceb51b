"""A short round of faults. `python -m tests.elastic.chaos` runs many."""

import signal
import sys

import pytest

from meshift import elastic
from tests.elastic import chaos
from tests.elastic.jobs import Job, assert_undisturbed

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]


def test_job_survives_a_round_of_faults(tmp_path):
    faults, survived = ["full_memory", "in_snapshot", "in_start_up", "sigstop"], []
    chaos.play(tmp_path, faults, 0, survived)
    assert survived == faults


def test_job_saves_and_waits_below_min_hosts_and_falls_back_to_that_checkpoint(tmp_path):
    options = {"hosts": 2, "min_hosts": 2, "devices_per_host": 1, "snapshot_every": 2}
    with Job(tmp_path / "run", **options) as job:
        job.wait("step", step=5)
        job.hit(1)
        waiting = job.wait("waiting")
        assert [event["step"] for event in job.events("checkpoint")] == [waiting["step"]]
        assert waiting["step"] >= 2 and elastic.status(job.out).state == "waiting"
        # With both first hosts gone, so is every copy in memory.
        elastic.join(job.out, wait=False)
        job.hit(0)
        job.wait("host_lost", host=0)
        elastic.join(job.out)
        resumed = job.wait("remesh")
        assert (resumed["source"], resumed["step"]) == ("checkpoint", waiting["step"])
        job.wait("step", step=waiting["step"] + 12)
        job.end(signal.SIGKILL)
        assert_undisturbed(job.events())
