"""Real commands under rendezvous, of which several die at once."""

import pytest

from meshift import elastic
from meshift.errors import InputError
from tests.elastic import tiny
from tests.elastic.jobs import Machines, assert_checkpoint_is_right, assert_undisturbed
from tests.worlds import kill_group

DEFAULTS = {"snapshot_every": None, "pace": 0.2}


def lose(machines, jobs, after):
    """Kills these commands once a snapshot is whole, and gives the event that says so."""
    whole = machines.wait("snapshot", after=after)
    for job in jobs:
        kill_group(job.process.pid)
    for job in jobs:
        job.process.wait()
    return whole


@pytest.mark.slow
def test_two_of_six_die_with_the_leader_and_then_the_state_is_saved_from_pieces(tmp_path):
    with Machines(tmp_path / "run", hosts=6, min_hosts=4, **DEFAULTS) as machines:
        jobs = [machines.start() for _ in range(6)]
        since = machines.wait("step", step=2)["time"]
        machines.wait("snapshot", after=since)
        assert elastic.status(machines.out).can_lose == 2
        by_group = {job.process.pid: job for job in jobs}
        ranked = [by_group[jobs[0].hosts()[host]] for host in machines.events("world")[0]["hosts"]]
        at = ranked.index(machines.leader())
        whole = lose(machines, [ranked[at], ranked[at - 1]], since)
        recovery = machines.wait("remesh")
        assert (recovery["source"], recovery["hosts"]) == ("snapshot", 4)
        assert recovery["step"] >= whole["step"] > 0
        assert machines.wait("protected")["can_lose"] == 1
        since = machines.wait("step", after=recovery["time"])["time"]
        running = [job for job in jobs if job.process.poll() is None]
        whole = lose(machines, [next(j for j in running if j is not machines.leader())], since)
        step = machines.wait("waiting", after=since)["step"]
        assert step >= whole["step"]
        assert_checkpoint_is_right(machines.out, step)
        assert_undisturbed(machines.events())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shared", "other"), [("address", "127.0.0.2", "127.0.0.3"), ("domain", "a", "b")]
)
def test_two_of_three_commands_die_with_their_machine_or_domain(tmp_path, name, shared, other):
    with Machines(tmp_path / "run", hosts=3, **DEFAULTS) as machines:
        *doomed, _ = [machines.start(**{name: place}) for place in (shared, shared, other)]
        whole = lose(machines, doomed, machines.wait("step", step=2)["time"])
        assert (whole["can_lose"], whole["can_lose_domain"]) == (1, True)
        recovery = machines.wait("remesh")
        assert (recovery["source"], recovery["hosts"]) == ("snapshot", 1)
        assert recovery["step"] >= whole["step"] > 0
        machines.wait("step", after=recovery["time"])
        assert_undisturbed(machines.events())


@pytest.mark.slow
def test_first_machine_to_come_back_waits_for_the_memory_of_a_second(tmp_path):
    """The step needs about 16 KiB on one device, and 13 on each of two."""
    options = {"hosts": 2, "hbm": 15 << 10, "host_timeout": 4, "checkpoint_every": 4}
    with Machines(tmp_path / "run", **options, **DEFAULTS) as machines:
        jobs = [machines.start() for _ in range(2)]
        since = lose(machines, jobs, machines.wait("checkpoint")["time"])["time"]
        machines.start()
        back = machines.wait("start", after=since)["time"]
        refused = machines.wait("warning", after=back)
        assert "cannot go on with 1 host" in refused["message"]
        assert machines.wait("waiting", after=refused["time"])["min_hosts"] == 2
        machines.start()
        world = machines.wait("world", after=back)
        assert (world["source"], len(world["hosts"])) == ("checkpoint", 2) and world["step"]
        machines.wait("step", after=world["time"])
        assert_undisturbed(machines.events())


@pytest.mark.parametrize(
    ("options", "words"),
    [({"domain": "a"}, "only for rendezvous"), ({"domain": "", "rendezvous": True}, "be a name")],
)
def test_domain_that_could_not_be_heeded_is_refused(tmp_path, options, words):
    functions = (tiny.init, tiny.plan(), tiny.step, tiny.paced(0))
    with pytest.raises(InputError, match=words):
        elastic.run(*functions, steps=1, out=tmp_path, **options)
