import json
import math
import random
from collections import Counter

import msgspec
import pytest
from typer.testing import CliRunner

from meshift.cli import build
from meshift.report.history import differences, replay
from meshift.report.run_page import run_page
from meshift.runs import events
from meshift.runs.goodput import PARTS, goodput
from meshift.runs.log import read_events
from meshift.runs.status import _replay, goodput_sentence, logged_status
from tests.report.logs import EPOCH, calm, event, remesh, save, steps, stormy

KINDS = {kind.__struct_config__.tag: kind for kind in events.Event.__subclasses__()}


def typed(logged):
    return [msgspec.convert(one, KINDS[one["event"]]) for one in logged]


def parts(logged):
    found = goodput(typed(logged)).parts
    return pytest.approx({part: spent for part, spent in found.items() if spent > 1e-4}, abs=1e-4)


def begun(hosts, at=0, step=0):
    """A start that takes two seconds."""
    return [
        event("start", at, step=step, hosts=hosts),
        *(event("host_up", at + 1, host=host) for host in range(hosts)),
        event("world", at + 2, step=step, hosts=list(range(hosts))),
    ]


def test_each_second_counts_once_for_every_host_that_was_there():
    assert parts(stormy()) == {
        "starting": 4 * 3,
        "kept": 4 * 3 + 4 * 2 + 4 * 3,
        "undone": 2 * 3,
        "detect": 0.5 * 3,
        "world": 2 * 2 + 1.5 * 3,
        "move": 1 * 2 + 0.5 * 3,
        "compile": 0.5 * 2,
        "checkpoints": 1 * 3,
    }


def test_step_that_a_death_cut_short_is_run_again():
    logged = [*begun(2), *steps(0, 3, 2, ""), event("host_lost", 5.75, host=1)]
    logged += [remesh(6.75, 3, "", "", "host_lost", [0, 1, 0, 0], hosts=1)]
    assert parts(logged) == {"starting": 4, "kept": 6, "undone": 1.5, "world": 1}


def test_snapshot_in_a_pause_or_in_start_up_is_not_counted_twice():
    logged = [*begun(1), event("snapshot", 2.5, step=0, stall_s=0.5, seconds=1)]
    logged += steps(0, 2, 2, "")
    logged += [*steps(2, 3, 4.25, ""), event("snapshot", 5.25, step=2, stall_s=0.25, seconds=1.25)]
    logged += [remesh(7.25, 3, "", "", "planned", [0, 0, 2, 0]), *steps(3, 4, 7.25, "")]
    logged += [event("snapshot", 8.25, step=3, stall_s=1, seconds=2)]
    assert parts(logged) == {"starting": 2, "kept": 4, "snapshots": 0.25, "move": 2}


def test_stall_within_a_step_is_not_taken_for_work():
    logged = [*begun(1), *steps(0, 4, 2, ""), event("snapshot", 6, step=2, stall_s=0.5, seconds=2)]
    assert parts(logged) == {"starting": 2, "kept": 3.5, "snapshots": 0.5}


def test_pause_to_tune_a_step_counts_as_compiling_and_a_compile_beside_steps_does_not():
    logged = [*begun(1), *steps(0, 2, 2, ""), event("compiled", 4, mesh="", seconds=2)]
    logged += [event("compiled", 7, mesh="", seconds=3, stall_s=3), *steps(2, 3, 7, "")]
    assert parts(logged) == {"starting": 2, "kept": 3, "compile": 3}


def test_steps_that_the_controller_hears_of_late_lose_no_time():
    late = [one | {"time": EPOCH + 6} for one in steps(1, 4, 3, "")]
    assert parts([*begun(1), *steps(0, 1, 2, ""), *late]) == {"starting": 2, "kept": 4}


def test_host_that_is_there_and_does_not_train_is_idle():
    logged = [*begun(2), *steps(0, 1, 2, ""), event("host_up", 3, host=2), *steps(1, 4, 3, "")]
    logged += [remesh(7, 4, "", "", "host_joined", [0, 1, 0, 0], hosts=3), *steps(4, 5, 7, "")]
    assert parts(logged) == {"starting": 4, "kept": 4 * 2 + 3, "idle": 3, "world": 3}


def test_wait_for_hosts_ends_with_the_last_arrival_and_is_no_part_of_the_new_world():
    logged = [*begun(3), *steps(0, 2, 2, "")]
    logged += [event("host_lost", 4, host=1), event("host_lost", 4, host=2), event("waiting", 5)]
    logged += [event("host_up", 50, host=3), event("host_up", 60, host=4)]
    known = {"starting": 6, "kept": 6, "waiting": 45 + 2 * 10}
    assert parts(logged) == known | {"undone": 1}
    logged += [remesh(63, 2, "", "", "host_lost", [0, 58, 1, 0], hosts=3)]
    assert parts(logged) == known | {"world": 1 + 2 * 3, "move": 3}


def test_time_after_the_last_step_is_evaluation_and_finishing():
    logged = [*begun(2), *steps(0, 2, 2, ""), event("eval", 7, step=2, seconds=3)]
    logged += [event("end", 11, status="finished")]
    assert parts(logged) == {"starting": 4, "kept": 4, "evaluating": 6, "finishing": 8}


def test_resume_undoes_the_steps_since_its_checkpoint_and_the_time_between_is_free():
    logged = [*begun(2), *steps(0, 5, 2, ""), *begun(1, 9000, step=3), *steps(3, 6, 9002, "")]
    assert parts(logged) == {"starting": 4 + 2, "kept": 3 * 2 + 3, "undone": 2 * 2}


def invented_run(rng):
    """A log, and the host-seconds that went on each part as it was made up."""
    logged, truth, hosts = [], Counter(), list(range(rng.randint(2, 5)))
    now, step, safe, newest, kept = 0.0, 0, 0, len(hosts), {}

    def spend(part, most=2.0):
        nonlocal now
        now += (seconds := rng.uniform(most / 10, most))
        truth[part] += seconds * len(hosts)
        return seconds

    def train():
        nonlocal step
        seconds = spend("kept")
        kept[step], step = seconds * len(hosts), step + 1
        logged.append(event("step", now, step=step - 1, loss=1.0, seconds=seconds))

    logged += [event("start", 0), *(event("host_up", 0.1, host=host) for host in hosts)]
    spend("starting", 9)
    train()
    for what in rng.choices(
        ["step", "snapshot", "eval", "death", "arrival"], [9, 4, 1, 1, 1], k=80
    ):
        if what == "snapshot":
            stall, safe = spend("snapshots", 0.3), step
            began = now - stall
            train()
            logged.append(event("snapshot", now, step=safe, stall_s=stall, seconds=now - began))
        elif what == "eval":
            seconds = spend("evaluating")
            logged.append(event("eval", now, step=step, seconds=seconds))
        elif what == "death" and len(hosts) > 1:
            spend("undone")
            detect = spend("detect")
            logged.append(event("host_lost", now, host=hosts.pop(rng.randrange(len(hosts)))))
            lengths = [detect, spend("world"), spend("move"), spend("compile")]
            logged.append(remesh(now, safe, "", "", "host_lost", lengths, hosts=len(hosts)))
            lost, step = sum(kept[one] for one in range(safe, step)), safe
            truth.update(kept=-lost, undone=lost)
        elif what == "arrival":
            hosts.append(newest := newest + 1)
            logged.append(event("host_up", now, host=newest))
            lengths = [0, spend("world"), spend("move"), spend("compile")]
            logged.append(remesh(now, step, "", "", "host_joined", lengths, hosts=len(hosts)))
        else:
            train()
    train()
    spend("finishing")
    return [*logged, event("end", now, status="finished")], truth


@pytest.mark.parametrize("seed", range(4))
def test_parts_of_an_invented_run_are_what_it_spent(seed):
    rng = random.Random(seed)
    for _ in range(25):
        logged, truth = invented_run(rng)
        found = goodput(typed(logged))
        assert found.parts == pytest.approx({part: truth[part] for part in PARTS}, abs=1e-3)
        assert found.share == pytest.approx(truth["kept"] / truth.total(), abs=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_parts_add_up_to_the_time_that_passed_whatever_the_log_claims(seed):
    rng = random.Random(seed)
    for _ in range(50):
        logged = [one for one in invented_run(rng)[0][1:] if not one["event"].startswith("host")]
        logged += [event("waiting", rng.uniform(0, 99)) for _ in range(2)]
        for one in rng.sample(logged, 20):
            name = rng.choice(["seconds", "stall_s", "pause_s", "move_s", "step"])
            one[name] = rng.choice([0, 1, 50, 10**9])
        for _ in range(rng.randrange(9)):
            logged.insert(rng.randrange(1, len(logged)), logged.pop(rng.randrange(len(logged))))
        found = goodput(typed([event("start", 0), *logged]))
        assert min(found.parts.values()) >= 0
        assert sum(found.parts.values()) == pytest.approx(max(e["time"] for e in logged) - EPOCH)


def test_last_line_names_the_largest_parts(tmp_path):
    assert goodput_sentence(save(tmp_path, stormy())) == (
        "Goodput was 47.4%, or 57.7% after start-up; the rest went on start-up (17.8%), new worlds"
        " (12.6%), steps run again (8.9%), moves (5.2%) and smaller parts (8.1%)."
    )
    assert goodput_sentence(save(tmp_path, calm())) == "Goodput was 100.0%."
    assert goodput_sentence(save(tmp_path, calm()[:1])) == ""
    assert goodput_sentence(tmp_path / "nothing") == ""


def status_of(folder, *flags):
    done = CliRunner().invoke(build(), ["status", str(folder), *flags])
    assert done.exit_code == 0, done.output
    return done.stdout


def test_status_shows_goodput_and_the_rest(tmp_path):
    lines = status_of(save(tmp_path, stormy())).splitlines()
    assert "goodput          47.4%, or 57.7% after start-up" in lines
    assert any(line.startswith("  the rest       start-up 17.8%, new worlds") for line in lines)
    found = json.loads(status_of(tmp_path, "--json"))["goodput"]
    assert (found["share"], found["parts"]["undone"]) == pytest.approx((32 / 67.5, 6))


def test_run_of_unknown_length_with_odd_values_has_a_status_and_a_page(tmp_path):
    odd = {"losses": [1, 2], "loss_kind": "mean", "val_loss": 0.5}
    logged = [event("start", 0, steps=0), *(one | {"metrics": odd} for one in steps(0, 3, 0, ""))]
    logged[-1]["loss"] = math.nan
    logged += [event("log", 3, step=3, values=odd), event("eval", 3, step=3, metrics=odd)]
    save(tmp_path, [*logged, event("end", 3, status="finished")])
    assert {"step             3", "loss             nan"} <= {*status_of(tmp_path).splitlines()}
    assert json.loads(status_of(tmp_path, "--json"), parse_constant=pytest.fail)["loss"] is None
    assert logged_status(tmp_path).goodput.share == 1
    run = replay("a", read_events(tmp_path))
    assert run.evals == {3: 0.5}
    assert "not finite in 1 step, first in step 2" in run_page([run])


def test_step_without_a_loss_is_no_fault():
    logged = calm()
    for one in logged[2::2]:
        one["loss"] = None
    run = replay("a", typed(logged))
    assert _replay(typed(logged))["loss"] == 4 - 10 / 8
    assert differences([run, replay("b", typed(calm()))]) == [(0, 0, 6, "a", "b")]
    assert "not finite" not in run_page([run])
    silent = replay("a", typed([one | {"loss": None} for one in logged]))
    assert "No step gave a loss." in run_page([silent])
