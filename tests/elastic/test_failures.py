"""What is not a host failure stops the job with its cause."""

import signal
import sys

import pytest

from meshift import elastic
from tests.elastic import tiny
from tests.elastic.jobs import Job, assert_undisturbed


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("nan", "The loss of step 3 is nan"),
        ("raise", "KeyError: 'no such shard' (in batch, "),
        ("exhaust", "Out of memory"),
    ],
)
def test_fault_of_the_job_stops_it_at_once(tmp_path, kind, cause):
    with Job(tmp_path / "run", trouble=[kind, 3]) as job:
        assert job.end() == 1
        assert cause in job.output() and "Traceback" not in job.output()
        assert [event["step"] for event in job.events("step")] == [0, 1, 2]
        assert cause in job.events("end")[0]["message"]
        assert job.leftovers() == []


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("exit", "exit code 7"), pytest.param("stick", "No step ended", marks=pytest.mark.slow)],
)
def test_worker_that_keeps_failing_is_not_replaced_for_ever(tmp_path, kind, cause):
    limit = {"step_timeout": 3} if kind == "stick" else {}
    with Job(tmp_path / "run", trouble=[kind, 3], snapshot_every=1, **limit) as job:
        assert job.end() == 1
        assert cause in job.output() and "3 times in a row" in job.output()
        assert [event["source"] for event in job.events("world")] == ["init"] + ["snapshot"] * 2
        assert_undisturbed(job.events())
        assert job.leftovers() == []


def test_every_mesh_is_checked_before_step_0_and_no_folder_is_left(tmp_path):
    remesh = {9000: "fsdp=5", 9001: "tensor=7"}
    with Job(tmp_path / "run", devices_per_host=8, remesh=remesh) as job:
        assert job.end() == 1
        assert job.output().startswith("LayoutError: 5 leaves do not fit mesh fsdp=5")
        assert "params/up" in job.output() and "not fit mesh tensor=7" in job.output()
    assert not (tmp_path / "run").exists()


def test_hosts_exit_when_the_controller_dies(tmp_path):
    with Job(tmp_path / "run") as job:
        job.wait("step")
        job.end(signal.SIGKILL)
        assert job.leftovers_after(30) == []
    assert elastic.status(tmp_path / "run").state == "unreachable"


def test_job_whose_only_host_dies_ends(tmp_path):
    with Job(tmp_path / "run") as job:
        job.hit(job.wait("host_up")["host"])
        assert job.end() == 1 and "Every host is gone" in job.output()


@pytest.mark.parametrize(
    ("at", "error", "way_on"),
    [("host_up", ZeroDivisionError, "starts again at step 0"), ("step", SystemExit, "Go on with")],
)
def test_error_in_the_callback_loses_no_step_and_reaches_the_caller(tmp_path, at, error, way_on):
    def on_event(event):
        if event["event"] == at:
            raise error

    with pytest.raises(error):
        functions = (tiny.init, tiny.shardings, tiny.step, tiny.paced(0.05))
        elastic.run(*functions, steps=2000, out=tmp_path / "run", on_event=on_event)
    now = elastic.status(tmp_path / "run")
    assert f"{error.__name__} in on_event" in now.message and way_on in now.message
    assert (now.state, now.checkpoint or 0) == ("stopped", now.step)


@pytest.mark.parametrize("package", ["orbax", "scipy"])
def test_package_that_only_a_later_step_needs_is_missed_at_once(tmp_path, monkeypatch, package):
    for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=r"meshift\[elastic\]"):
        elastic.run(
            tiny.init, tiny.shardings, tiny.step, tiny.paced(0), steps=1, out=tmp_path / "r"
        )
    assert not (tmp_path / "r").exists()
