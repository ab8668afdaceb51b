"""Whole jobs of GRPO, on hosts that are harmed and with rewards that fail."""

import collections
import signal

import numpy as np
import pytest

from meshift import elastic
from tests.data.chatting import write_records
from tests.elastic.jobs import Job, Machines
from tests.train.rollouts import USUAL, calls_in, job_in, records, run_steps, write_inputs

pytestmark = pytest.mark.slow


def words_of(folder, out, *more, **flags):
    given = USUAL | {"model": folder / "model", "data": folder / "prompts.jsonl"} | flags
    words = ["-m", "meshift", "train", "--out", folder / out, "--no-shuffle", *more]
    for name, value in given.items():
        for one in () if name == "shuffle" else value if isinstance(value, tuple) else [value]:
            words += [f"--{name.replace('_', '-')}", one]
    return words


def command(folder, out="run", *more, **flags):
    return Job(folder / out, command=words_of(folder, out, *more, **flags), patience=400)


def assert_undisturbed(steps, job):
    count = 1 + max(event["step"] for event in steps)
    expected = [one["reward"] for _, one in run_steps(job, "fsdp=1", count)[1:]]
    assert {event["step"] for event in steps} == {*range(count)} and len({*expected}) > 3
    found = [event["metrics"]["reward"] for event in steps]
    np.testing.assert_allclose(found, [expected[event["step"]] for event in steps], atol=1e-9)


def test_rewards_through_two_killed_hosts_and_a_new_one_are_those_of_an_undisturbed_run(
    inputs, tmp_path, monkeypatch
):
    write_inputs(tmp_path, inputs / "llama")
    settings = {"lora": 2, "held_out": 2, "steps": 100_000}
    monkeypatch.setenv("MARKS_LOG", str(tmp_path / "calls"))
    monkeypatch.setenv("MARKS_PACE", "0.3")
    hosts = {"hosts": 3, "devices_per_host": 1, "snapshot_every": 3, "sample_mesh": "tensor=3"}
    with command(tmp_path, evaluate_every=5, **settings, **hosts) as job:
        job.wait("snapshot", job.wait("step", step=3)["time"])
        job.wait("protected", first := job.hit(0))
        job.wait("step", job.hit(2), mesh="fsdp=1")
        elastic.join(job.out)
        job.wait("step", job.wait("step", job.events("host_up")[-1]["time"], mesh="fsdp=2")["time"])
        job.end(signal.SIGTERM)
        steps, evaluations = job.events("step"), job.events("eval")
        assert "reward 0." in job.output() and job.leftovers_after(5) == []

    # Every host has every completion, and each is scored on one.
    calls = [call for call in calls_in(tmp_path / "calls") if call[0] == 2]
    assert len({call[1] for call in calls}) == len({call[3] for call in calls}) == len(calls) == 3
    assert any(event["time"] > first for event in evaluations)
    held_out = collections.defaultdict(set)
    for event in evaluations:
        held_out[event["step"]].add(event["metrics"]["held_out_reward"])
    assert 0 in held_out and {*map(len, held_out.values())} == {1}

    monkeypatch.setenv("MARKS_PACE", "0")
    assert_undisturbed(steps, job_in(tmp_path, **settings))


@pytest.mark.longest
def test_rewards_through_the_deaths_of_two_leaders_are_those_of_an_undisturbed_run(
    inputs, tmp_path, monkeypatch
):
    write_inputs(tmp_path, inputs / "llama")
    monkeypatch.setenv("MARKS_LOG", str(tmp_path / "calls"))
    monkeypatch.setenv("MARKS_PACE", "0.3")
    settings = {"kl": 0.1, "steps": 100_000}
    flags = {"address": "127.0.0.1", "hosts": 3, "devices_per_host": 1, "snapshot_every": 3}
    words = words_of(tmp_path, "run", "--rendezvous", **settings, **flags)
    with Machines(tmp_path / "run", command=words, patience=400) as machines:
        for _ in range(3):
            machines.start()
        since = machines.wait("step", step=3)["time"]
        for mesh in ("fsdp=2", "fsdp=1"):
            machines.wait("step", machines.wait("snapshot", since)["time"])
            leader = machines.leader()
            since = leader.hit(machines.events("leader")[-1]["host"])
            leader.end()
            since = machines.wait("step", since, mesh=mesh)["time"]
        machines.wait("step", since)
        machines.leader().end(signal.SIGTERM)
        assert [event["source"] for event in machines.events("remesh")] == ["snapshot"] * 2
        steps = machines.events("step")
    monkeypatch.setenv("MARKS_PACE", "0")
    assert_undisturbed(steps, job_in(tmp_path, **settings))


@pytest.mark.parametrize(
    ("fault", "cause", "saved"),
    [
        ("raises", "raised ConnectionError: the judge is UNAVAILABLE", 3),
        pytest.param("sleeps", "on host 1 did not return within", 3, marks=pytest.mark.longest),
        pytest.param("spins", "on host 1 did not return within", 2, marks=pytest.mark.longest),
    ],
)
def test_reward_that_fails_on_one_host_ends_the_job_saved(inputs, tmp_path, fault, cause, saved):
    given = [one | {"fault": fault * (at == 10)} for at, one in enumerate(records())]
    write_inputs(tmp_path, inputs / "llama", given)
    flags = {"hosts": 2, "devices_per_host": 1, "snapshot_every": 2}
    flags |= {"reward": "tests.train.marks:faulty"} | (
        {} if fault == "raises" else {"function_timeout": 15}
    )
    with command(tmp_path, **flags) as job:
        assert job.end() == 1
        said = " ".join(job.output().split())
        prompt = " ".join(repr(given[10]["prompt"]).split())
        assert f"--reward tests.train.marks:faulty, for the prompt {prompt} (record 11)" in said
        assert cause in said and f"before step {saved} is saved" in said
        assert "Traceback" not in said and len(job.events("world")) == 1
        assert job.leftovers() == [] and (job.out / "checkpoints" / str(saved)).is_dir()


@pytest.mark.longest
def test_reward_that_hangs_on_a_held_out_prompt_is_named_and_the_mended_run_goes_on(
    inputs, tmp_path
):
    write_inputs(tmp_path, inputs / "llama")
    held = [one | {"fault": "sleeps" * (at == 1)} for at, one in enumerate(records(4))]
    flags = {"hosts": 2, "devices_per_host": 1, "kl": 0.1, "steps": 2, "function_timeout": 20}
    flags["validation"] = write_records(tmp_path / "held.jsonl", held)
    with command(tmp_path, reward="tests.train.marks:faulty", **flags) as job:
        assert job.end() == 1
        assert "marks:faulty, for the prompt '1 " in job.output() and "on host 1" in job.output()
    with command(tmp_path, "run", "--resume", reward="tests.train.marks:even", **flags) as job:
        assert job.end() == 0
        rewards = {one["step"]: one["metrics"]["held_out_reward"] for one in job.events("eval")}
        assert f"held-out reward of {rewards[2]:.4f}" in job.output()
        assert ("better before it was trained" in job.output()) == (rewards[0] > rewards[2])
        assert "Samples" in (job.out / "report.html").read_text()
    with command(tmp_path, "run", "--resume", **flags | {"kl": 0, "steps": 3}) as job:
        assert job.end() == 1 and "--kl" in job.output().split("Cannot resume")[-1]
