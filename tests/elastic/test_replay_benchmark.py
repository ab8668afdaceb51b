"""The trace and the model of benchmarks/replay.py, against sums by hand."""

import json

import pytest

from benchmarks.elastic.replaying import quiet_parts, replay
from benchmarks.elastic.spot_trace import Change, host_seconds, kept_by_restarts, read_trace
from meshift.runs import events

TRACE = "\ufefftime,what,who\r\n0,add,a\r\n0, add, b\r\n0,add,c\r\n\r\n600000,remove,a\r\n"
TRACE += "600000,remove,a\r\n900000,remove,b\r\n"


@pytest.fixture
def changes(tmp_path):
    (tmp_path / "trace.csv").write_text(TRACE)
    return read_trace(tmp_path / "trace.csv").changes


def test_restarts_keep_what_the_sum_by_hand_gives(changes):
    assert host_seconds(changes, 900) == 3 * 600 + 2 * 300
    assert kept_by_restarts(changes, 900, 60, 30) == 3 * (600 - 60 - 30) + 2 * (300 - 60)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_trace_as_a_spreadsheet_saves_it_reads_the_same(tmp_path, changes, encoding):
    text = '\n,,\n"ms","event","node"\n9.05E+05,Remove,b,\n5000,ADD,"a"\n5000,add,b\n,,\n'
    (tmp_path / "saved.csv").write_text(text + "5000,add,c\r605000,remove,a", encoding)
    assert read_trace(tmp_path / "saved.csv") == (changes, False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("0,add,a\n5,gone,a\n", "Line 2"),
        ("0;add;a\n5;remove;a\n", "Line 1"),
        ("noon,add,a\n5,remove,a\n", "Line 1"),
        ("0,add,a\n", "No machine is up"),
        ('[{"node_id": 1}]', "event_time"),
    ],
)
def test_what_is_wrong_with_a_trace_is_named(tmp_path, text, words):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(ValueError, match=words):
        read_trace(tmp_path / "trace")


def test_machine_is_down_until_the_last_of_its_faults_ends(tmp_path):
    marks = [(1, "start"), (2, "start"), (3, "end"), (5, "end")]
    faults = [{"node_id": "x", "event_time": at, "event_type": f"fault_{x}"} for at, x in marks]
    (tmp_path / "faults.json").write_text(json.dumps(faults))
    changes, is_of_faults = read_trace(tmp_path / "faults.json", machines=3)
    assert is_of_faults and host_seconds(changes, 5 * 86400) == (3 * 5 - 4) * 86400


def test_machine_that_is_back_in_the_same_instant_costs_a_restart():
    changes = [Change(0, True, "a"), Change(500, False, "a"), Change(500, True, "a")]
    assert kept_by_restarts(changes, 900, 60, 30) == (500 - 60 - 30) + (400 - 60)


def test_replay_goes_on_from_memory_and_keeps_no_more_than_its_costs_allow(changes):
    run = replay(changes, 900, notices=False)
    sources = [e.source.value for e in run.log if isinstance(e, events.WorldFormed)]
    assert not run.violations and sources == ["init", "snapshot"] and not run.fall_backs
    most = 3 * (600 - 30 - 10 - 120) + 2 * (300 - 10)
    assert 0.75 * most < run.kept < most


@pytest.mark.slow
@pytest.mark.parametrize("notices", [False, True])
def test_fleet_falls_to_one_host_and_to_none_and_its_machines_come_back(notices):
    marks = ["0+a", "0+b", "700-a", "1200-b", "1500+a", "1530+b", "1560-b", "1570+b"]
    changes = [Change(float(mark[:-2]), mark[-2] == "+", mark[-1]) for mark in marks]
    run = replay(changes, 2500, notices=notices)
    last = [e for e in run.log if isinstance(e, events.WorldFormed)][-1]
    assert not run.violations and run.fall_backs == 1 and len(last.hosts) == 2
    assert 0.6 < run.kept / host_seconds(changes, 2500) < 0.9


@pytest.mark.parametrize("notices", [False, True])
@pytest.mark.parametrize("gone_at", [0.01, 30.0])
def test_job_starts_although_one_of_its_first_machines_goes_at_once(notices, gone_at):
    changes = [*(Change(0.0, True, name) for name in "abc"), Change(gone_at, False, "b")]
    assert replay(changes, 400, notices=notices).kept > 2 * 150


@pytest.mark.slow
@pytest.mark.parametrize("notices", [False, True])
def test_skipping_changes_neither_the_worlds_nor_the_tuning_and_the_goodput_little(notices):
    marks = ["0+a", "0+b", "0+c", "0+d", "1200-a", "4300+a", "4310+e", "4700-b", "4720-c"]
    changes = [Change(float(mark[:-2]), mark[-2] == "+", mark[-1]) for mark in marks]
    possible, quiet = host_seconds(changes, 5200), quiet_parts(4, 5200 / 4)
    whole, short = (replay(changes, 5200, notices=notices, skips=x) for x in (False, True))
    assert short.skipped > 0.6 * possible and not whole.skipped and not short.violations

    def story(run):
        tuned = [e.mesh for e in run.log if isinstance(e, events.Compiled) and e.stall_s]
        return [e.mesh for e in run.log if isinstance(e, events.WorldFormed)], tuned

    assert story(short) == story(whole) and story(whole)[1] == ["fsdp=3"]
    exact, shares = whole.shares(possible, {}), short.shares(possible, quiet)
    assert shares["kept"] == pytest.approx(exact["kept"], abs=0.02)
    assert shares["idle"] == pytest.approx(exact["idle"], rel=0.2)
