import json
import resource

import pytest

from meshift import elastic
from meshift.elastic.folder import Folder, read_events
from meshift.errors import InputError


def test_resumed_log_starts_a_new_line_after_one_cut_short(tmp_path):
    Folder(tmp_path, {}, resume=False).close()
    (tmp_path / "events.jsonl").write_text('{"event": "step", "step": 0}\n{"event": "st')
    folder = Folder(tmp_path, {}, resume=True)
    folder.log("start")
    folder.close()
    assert [event["event"] for event in read_events(tmp_path)] == ["step", "start"]


def test_events_that_found_no_room_are_written_later(tmp_path):
    folder = Folder(tmp_path, {}, resume=False)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (70, limits[1]))
    try:
        for step in range(3):
            folder.log("step", step=step)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(list(read_events(tmp_path))) == 1
    folder.log("step", step=3)
    folder.close()
    assert [event["step"] for event in read_events(tmp_path)] == [0, 1, 2, 3]


def test_only_whole_checkpoints_count_and_the_newest_are_kept(tmp_path):
    folder = Folder(tmp_path, {}, resume=False)
    for step in (9, 10, 100, 101):
        (written := folder.begin_checkpoint(str(step))).mkdir()
        if step != 101:
            folder.commit_checkpoint(written, step, {}, keep=2)
    assert folder.checkpoints() == [10, 100]
    folder.close()
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["10", "100"]


def test_refused_job_removes_its_own_files_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    Folder(tmp_path, {}, resume=False).close(refused=True)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_refused_resume_removes_nothing(tmp_path):
    Folder(tmp_path, {}, resume=False).close()
    Folder(tmp_path, {}, resume=True).close(refused=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["events.jsonl", "run.json"]


def test_every_change_of_identity_is_named(tmp_path):
    Folder(tmp_path, {"data": "ab", "seed": 0, "shape": (2, 3)}, resume=False).close()
    with pytest.raises(InputError, match=r"(?s)3 settings.*data.*seed.*batch +was None"):
        Folder(tmp_path, {"data": "cd", "shape": (2, 3), "batch": 4}, resume=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [(json.dumps({"version": 2}), "has version 2"), ("{", "damaged"), (None, "no run to resume")],
)
def test_folder_that_cannot_be_resumed_says_why(tmp_path, text, cause):
    if text:
        (tmp_path / "run.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        Folder(tmp_path, {}, resume=True)


def test_status_reads_a_log_that_an_editor_saved(tmp_path):
    events = [
        {"event": "start", "step": 0, "steps": 9},
        {"event": "world", "step": 0, "mesh": "fsdp=2"},
        {"event": "unheard_of"},
        {"event": "step", "step": 0, "loss": 2.5},
    ]
    text = "\r\n\r\n".join(map(json.dumps, events))
    (tmp_path / "events.jsonl").write_bytes(text.encode("utf-8-sig"))
    assert elastic.status(tmp_path) == elastic.Status("unreachable", 1, 9, "fsdp=2", 2.5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"event": "start"}'.encode("utf-16"), "no event.*UTF-8"),
        (json.dumps([{"event": "start"}], indent=2).encode(), "one JSON object a line"),
        (b'{"event": "step", "step": 0, "loss": "low"}', "wrong type.*low"),
        (b'{"event": "start", "version": 2}', "has version 2"),
    ],
)
def test_status_of_a_log_that_it_cannot_read_says_why(tmp_path, text, cause):
    (tmp_path / "events.jsonl").write_bytes(text)
    with pytest.raises(InputError, match=cause):
        elastic.status(tmp_path)


def test_asking_where_no_job_runs_is_refused(tmp_path):
    with pytest.raises(InputError, match="No job is running"):
        elastic.join(tmp_path)
    with pytest.raises(InputError, match="not the folder of a run"):
        elastic.status(tmp_path)
