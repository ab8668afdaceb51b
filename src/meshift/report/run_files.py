"""Reads run folders and writes their page."""

import json
import os
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from meshift.errors import InputError, listing
from meshift.notation import counted
from meshift.report.history import History, replay
from meshift.report.run_page import run_page

VERSION = 1
_LONGEST_LINE = 2**24


def write_report(
    runs: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str] | None = None
) -> tuple[Path, list[History]]:
    """Writes the page of runs that are finished, live or killed, and returns it with the runs.

    Args:
        runs: Run folders, or their `events.jsonl`.
        out: An HTML file, or a folder for `report.html`. By default that is the run's folder,
            or the current one for several runs.
    """
    logs = [Path(run, "events.jsonl") if Path(run).is_dir() else Path(run) for run in runs]
    if missing := [(str(log), "no such file") for log in logs if not log.is_file()]:
        mend = "Give the folder that was passed to meshift train as --out."
        raise InputError(listing(f"Cannot find {counted(len(missing), 'run')}", missing, mend))
    page = Path(out) if out is not None else logs[0].parent if len(logs) == 1 else Path()
    page = page / "report.html" if page.is_dir() else page
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"Will not write a page to {page}. Give a name that ends in .html.")
    histories = [_read(name, log) for name, log in zip(_names(logs), logs, strict=True)]
    # Renamed into place, for a browser that reloads the page of a live run.
    partial = page.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(run_page(histories), encoding="utf-8", errors="replace")
        partial.replace(page)
    except OSError as error:
        raise InputError(f"Cannot write {page}: {error.strerror}. Choose another --out.") from error
    finally:
        if partial.exists():
            partial.unlink()
    return page, histories


def _names(logs: Sequence[Path]) -> list[str]:
    """The shortest ends of the runs' paths that tell them apart."""
    paths = [Path(os.path.abspath(log)) for log in logs]
    paths = [path.parent if path.name == "events.jsonl" else path for path in paths]
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*path.parts[-depth:])) for path in paths]


def _read(name: str, log: Path) -> History:
    history = replay(name, _events(log))
    if history.skipped and history.began is None:
        raise InputError(f"{log} holds no events. Give a run's folder, or its events.jsonl.")
    return history


def _events(log: Path) -> Iterator[Any]:
    """Each line's value, or None for one that is not JSON."""
    with log.open(encoding="utf-8-sig", errors="replace") as file:
        for line in iter(lambda: file.readline(_LONGEST_LINE), ""):
            try:
                event = json.loads(line)
            except (ValueError, RecursionError):
                # An unfinished last line is being written, or was when the job was killed.
                if line.strip() and line.endswith("\n"):
                    yield None
                continue
            is_start = isinstance(event, dict) and event.get("event") == "start"
            if is_start and event.get("version", VERSION) != VERSION:
                raise InputError(
                    f"{log} has version {event['version']}, and this meshift reads version"
                    f" {VERSION}. Upgrade meshift."
                )
            yield event
