import io
import os
import sys

from rich.text import Text

from meshift.cli._progress import Display
from meshift.train.settings import Settings


def test_a_reader_that_goes_away_does_not_stop_the_job(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        Display(Settings(model="m", data=())).say("nobody reads this")
        assert os.path.samestat(os.fstat(writer), os.stat(os.devnull))


def test_a_long_jobs_log_gets_a_line_a_minute_from_where_it_resumed(capsys):
    display = Display(Settings(model="m", data=(), steps=10**6))
    fields = {"event": "step", "loss": 1.5, "mesh": "fsdp=2", "seconds": 25}
    for step in range(11, 18):
        display(fields | {"step": step, "time": 25 * step})
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines] == ["step 11", "step 14", "step 17"]


def test_a_terminal_gets_a_bar_and_text_stays_text(monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := io.StringIO())
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    display = Display(Settings(model="m", data=(), steps=9, batch=10, seq=50))
    display({"event": "start", "step": 0})
    display({"event": "step", "step": 2, "loss": 1.5, "mesh": "fsdp=2", "seconds": 0.25})
    display({"event": "warning", "message": "[red]f32[/3] :smile:"})
    display.close()
    shown = Text.from_ansi(screen.getvalue()).plain
    assert "3/9 loss 1.5000  fsdp=2  2,000 tokens/s" in shown
    assert "[red]f32[/3] :smile:" in shown
