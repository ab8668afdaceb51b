"""Rows that each host reads, calls that run once, and child processes, on real hosts."""

import numpy as np
import pytest

from meshift import elastic
from meshift.data.loader import Loader
from tests.elastic.jobs import script_job
from tests.elastic.scripts import children, hosts_rows, own_saves
from tests.elastic.scripts.hosts_rows import ROWS, STEPS, WIDTH

pytestmark = pytest.mark.slow


def run(tmp_path, hosts, *words, kills=None, flags=()):
    for when, rank in (kills or {}).items():
        (tmp_path / f"kill-{when}").write_text(str(rank))
    flags = ["--hosts", hosts, "--devices-per-host", 1, "--snapshot-every", 3, *flags]
    with script_job(tmp_path / "run", *flags, hosts_rows.__file__, tmp_path, *words) as job:
        code = job.end()
        assert not job.leftovers_after(5)
        return code, job.output(), job.events()


def by_numpy(folder):
    """The losses, the weights after each step, and the rows of the batch before the first."""
    folder.mkdir()
    loader = Loader(hosts_rows.Noisy(folder), ROWS, shuffle=True, seed=3, epochs=None, workers=0)
    batches = loader.read(0, 0, lambda size: [range(size)])
    first, losses, weights = next(batches)["row"], [], [np.zeros((WIDTH, WIDTH))]
    for k, batch in zip(range(STEPS), batches, strict=False):
        pairs = [(batch["x"], batch["x"]), hosts_rows.rows_of(k, 0, ROWS)[::-1]]
        errors = [(x, x @ weights[-1] - y) for x, y in pairs]
        losses.append(sum((error**2).mean() for _, error in errors))
        weights.append(weights[-1] - 0.05 * sum(2 * x.T @ e / e.size for x, e in errors))
    return losses, weights[1:], first


def test_rows_logs_and_saves_are_the_undisturbed_ones_through_two_deaths(tmp_path):
    """The second comes after a save's checkpoint, and before the save."""
    kills, flags = {7: 2, "saving-9": 0}, ["--checkpoint-every", 4]
    code, said, events = run(tmp_path, 3, kills=kills, flags=flags)
    assert code == 0, said
    assert [e["to"] for e in events if e["event"] == "remesh"] == ["fsdp=2", "fsdp=1"]
    # The first recovery is checked. No worker had got to the input of the second's first step.
    kinds = [event["event"] for event in events if event["event"] in ("host_lost", "warning")]
    assert kinds[:2] == ["host_lost"] * 2
    losses, weights, first = by_numpy(tmp_path / "numpy")
    for step in (event for event in events if event["event"] == "step"):
        assert step["loss"] == pytest.approx(losses[step["step"]], rel=1e-4)

    start, *logged, end = map(str.split, (tmp_path / "log").read_text().splitlines())
    assert (start, end) == (["start"], ["end", *map(str, first)])
    np.testing.assert_allclose(np.array(logged, float), list(enumerate(losses)), rtol=1e-4)
    np.testing.assert_allclose(np.load(tmp_path / "9.npy"), weights[9], atol=1e-5)
    np.testing.assert_allclose(np.load(tmp_path / "last.npy"), weights[-1], atol=1e-5)
    saved = 0
    for event in events:
        saved = event["step"] if event["event"] == "checkpoint" else saved
        assert event["event"] != "once" or event["step"] <= saved

    stored = elastic.load_checkpoint(tmp_path / "run")
    assert stored.keys() == {"w", "b"} and (stored["b"] == hosts_rows.TRUTH).all()
    assert (stored["w"] == np.load(tmp_path / "last.npy")).all()


@pytest.mark.longest
def test_read_that_is_not_repeatable_in_a_row_of_the_last_host_stops_a_recovery(tmp_path):
    code, said, events = run(tmp_path, 3, "unseeded", kills={5: 1})
    assert code == 1
    assert "got other input" in said and "job.shard at hosts_rows.py" in said
    steps = [event["step"] for event in events if event["event"] == "step"]
    assert len(steps) == len(set(steps))


def test_row_that_one_host_cannot_read_is_named_and_every_step_before_it_is_saved(tmp_path):
    code, said, _ = run(tmp_path, 2, "broken")
    assert code == 1
    assert "Row 48 of the dataset cannot be read. OSError: truncated file" in said
    assert "The state before step 5 is saved" in said
    assert elastic.load_checkpoint(tmp_path / "run", 5)["w"].any()


@pytest.mark.longest
def test_step_that_fails_when_it_runs_again_says_so(tmp_path):
    code, said, _ = run(tmp_path, 2, "exists", kills={5: 1})
    assert code == 1
    assert "FileExistsError" in said and "Step 3 was running again" in said
    (tmp_path / "kill-5").unlink(missing_ok=True)
    code, said, _ = run(tmp_path, 2, "exists", flags=["--resume"])
    assert code == 1 and "Step 3 was running again" in said


def test_sigterm_ends_a_scripts_children_and_a_state_moves_past_an_idle_host(tmp_path):
    flags = ["--hosts", 2, "--devices-per-host", 2, "--remesh", "2:fsdp=2", "--remesh", "4:fsdp=1"]
    with script_job(tmp_path / "run", *flags, children.__file__, patience=100) as job:
        assert job.end() == 0, job.output()
        assert [step["loss"] for step in job.events("step")] == list(range(6))
        assert [move["source"] for move in job.events("remesh")] == ["live", "live"]


@pytest.mark.longest
def test_orbax_saves_of_all_hosts_happen_once_through_two_deaths(tmp_path):
    """One death undoes steps after a save, and the other a step that has asked for one."""
    import orbax.checkpoint as ocp

    (tmp_path / "kill-4").write_text("1")
    (tmp_path / "kill-5").write_text("0")
    flags = ["--hosts", 4, "--devices-per-host", 1, "-m", own_saves.__name__, tmp_path]
    with script_job(tmp_path / "run", *flags) as job:
        assert job.end() == 0, job.output()
        assert [move["to"] for move in job.events("remesh")] == ["fsdp=3", "fsdp=2"]
    for k in (2, 5, 8):
        found = ocp.StandardCheckpointer().restore(tmp_path / f"saved-{k}", {"w": np.zeros(12)})
        assert found["w"].tolist() == [k + 1] * 12
