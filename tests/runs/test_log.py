import json
import math
import resource
import tracemalloc
from pathlib import Path

import msgspec
import numpy as np
import pytest
from typer.testing import CliRunner

from meshift.cli import build
from meshift.errors import InputError
from meshift.runs import events
from meshift.runs.events import Remesh, Start, Step, as_dict
from meshift.runs.log import read_events
from meshift.runs.log_writer import LogWriter
from meshift.runs.status import Status, logged_status
from meshift.storage import open_storage
from tests.report.logs import save, stormy

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests" / "released" / "v1" / "run"


def test_released_log_reads_and_would_be_written_the_same():
    lines = (RELEASED / "events.jsonl").read_text().splitlines()
    added = {"options", "data", "is_first", "is_staged", "can_lose", "can_lose_domain"}
    written = list(map(as_dict, read_events(RELEASED)))
    assert {one.pop("stall_s") for one in written if one["event"] == "compiled"} == {0}
    kept = ({k: v for k, v in one.items() if k not in added} for one in written)
    assert list(map(json.dumps, kept)) == lines


def test_appended_event_is_stamped_and_returned_as_its_line(tmp_path):
    log = LogWriter(open_storage(tmp_path))
    told = [
        log.append(Start(steps=3, mesh=None)),
        log.append(events.Protected(step=2, hosts=(0, 2))),
        log.append(
            Remesh(step=2, from_="a=2", reason=events.Reason.PLANNED, bytes_in_rank_order=0)
        ),
        log.append(Step(step=np.int64(2), loss=math.inf, metrics={"lr": np.float32(0.5)})),
        log.append(events.Warned(message="a name that is not UTF-8: \udcff")),
    ]
    log.close()
    assert told == list(map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines()))
    assert told == [as_dict(event) for event in read_events(tmp_path)]
    assert all(one["time"] > 1e9 for one in told)
    assert (told[0]["mesh"], told[2]["from"], type(told[2]["reason"])) == (None, "a=2", str)


def test_event_after_the_close_reaches_no_other_file(tmp_path):
    log = LogWriter(open_storage(tmp_path))
    log.close()
    with (tmp_path / "other").open("w"):
        log.append(Start())
    assert not (tmp_path / "other").read_text()


def test_resumed_log_starts_a_new_line_after_one_cut_short(tmp_path):
    (tmp_path / "events.jsonl").write_text('{"event": "step", "step": 0}\n{"event": "st')
    log = LogWriter(open_storage(tmp_path))
    log.append(Start())
    log.close()
    assert [type(event) for event in read_events(tmp_path)] == [Step, Start]


@pytest.mark.parametrize("more", [0, 1])
def test_events_that_found_no_room_are_written_later(tmp_path, more):
    log, limits = LogWriter(open_storage(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150, limits[1]))
    try:
        for step in range(3):
            log.append(Step(step=step, loss=1.0))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(list(read_events(tmp_path))) == 1
    if more:
        log.append(Step(step=3, loss=1.0))
    log.flush() if more else log.close()
    assert [event.step for event in read_events(tmp_path)] == list(range(3 + more))
    log.close()


def test_lines_that_are_no_event_are_skipped_in_little_memory(tmp_path):
    good = '{"event": "step", "step": %d, "loss": 1, "later": [1]}'
    lines = [good % 0, "[" * 100_000, '{"event": "step", "a":' + '{"a":' * 100_000, "9" * 9999]
    lines += ['{"event": []}', '{"event": "later"}', '"event"', "null", "\0" * 99]
    lines += [" " * 2**26 + good % 7, good % 1]
    (tmp_path / "events.jsonl").write_text("\n".join(lines))
    tracemalloc.start()
    try:
        assert [event.step for event in read_events(tmp_path)] == [0, 1]
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_unreadable_field_takes_its_default_unless_the_event_needs_it(tmp_path):
    logged = [
        {"event": "start", "steps": "many", "step": 4},
        {"event": "host_lost", "host": 1, "cause": "later"},
        {"event": "host_lost", "host": -1},
    ]
    faults = []
    found = list(read_events(save(tmp_path, logged), faults.append))
    assert found == [Start(step=4, mesh=msgspec.UNSET), events.HostLost(host=1)]
    assert faults == ["`host` of a `host_lost` event is -1"]


def test_status_follows_the_log(tmp_path):
    logged = stormy()
    now = logged_status(save(tmp_path, logged[:-1]))
    assert [host["host"] for host in now.hosts] == [0, 2, 3]
    assert now == Status("running", 12, 12, "fsdp=6", 4 - 11 / 8, now.hosts, None, 12)
    logged[-1] |= {"status": "failed", "message": "why"}
    now = logged_status(save(tmp_path, logged))
    assert (now.state, now.message, now.hosts) == ("failed", "why", ())
    logged += [{"event": "start", "step": 12, "steps": 20}]
    assert logged_status(save(tmp_path, logged)) == Status("starting", 12, 20, checkpoint=12)
    logged += [{"event": "snapshot", "step": 12}, {"event": "waiting"}]
    now = logged_status(save(tmp_path, logged))
    assert (now.state, now.snapshot) == ("waiting", 12)
    logged += [{"event": "end", "status": "stopped"}]
    assert logged_status(save(tmp_path, logged)).snapshot is None
    assert logged_status(save(tmp_path, [])) == Status()


def test_status_reads_a_log_that_an_editor_saved(tmp_path):
    logged = [
        {"event": "start", "step": 0, "steps": 9},
        {"event": "world", "step": 0, "mesh": "fsdp=2"},
        {"event": "unheard_of"},
        {"event": "step", "step": 0, "loss": 2.5},
    ]
    text = "\r\n\r\n".join(map(json.dumps, logged))
    (tmp_path / "events.jsonl").write_bytes(text.encode("utf-8-sig"))
    assert logged_status(tmp_path) == Status("running", 1, 9, "fsdp=2", 2.5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"event": "start"}'.encode("utf-16"), "no event.*UTF-8"),
        (json.dumps([{"event": "start"}], indent=2).encode(), "one JSON object a line"),
        (b'{"event": "step", "step": 0, "loss": "low"}', "wrong type.*low"),
        (b'{"event": "start", "version": 2}', "has version 2"),
        (None, "not the folder of a run"),
    ],
)
def test_status_of_a_log_that_it_cannot_read_says_why(tmp_path, text, cause):
    if text:
        (tmp_path / "events.jsonl").write_bytes(text)
    with pytest.raises(InputError, match=cause):
        logged_status(tmp_path)


def test_events_command_prints_whole_events_alone(tmp_path):
    lines = ['{"event": "step", "step": 0, "loss": NaN}', '{"event": "later", "a": "ü"}']
    text = f'\ufeff{lines[0]}\r\n{{"event": "st\n[]\n{lines[1]}\n{{"eve'
    (tmp_path / "events.jsonl").write_text(text, encoding="utf-8")
    assert CliRunner().invoke(build(), ["events", str(tmp_path)]).stdout.splitlines() == lines
