"""The run folder: its identity, its events and its checkpoints. docs/events.md is the format."""

import contextlib
import fcntl
import functools
import json
import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from meshift.errors import InputError, listing
from meshift.notation import counted
from meshift.transfer.wire import Address

VERSION = 1
RUN, EVENTS, CONTROLLER = "run.json", "events.jsonl", "controller.json"
CHECKPOINTS, LOGS, CONTENTS = "checkpoints", "logs", "meshift.json"


def read_versioned(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_text(encoding="utf-8-sig"))
        version = fields["version"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or was not written by meshift.") from error
    _check_version(path, version)
    return dict(fields)


def _check_version(path: Path, version: Any) -> None:
    if version not in range(VERSION + 1):
        raise InputError(
            f"{path} has version {version!r}, and this meshift reads up to {VERSION}."
            " Upgrade meshift if the file is newer."
        )


def read_events(run: Path) -> Iterator[dict[str, Any]]:
    """The events of a run, live or not, without any line that was cut short."""
    if not (run / EVENTS).is_file():
        raise InputError(f"{run} is not the folder of a run: it has no {EVENTS}.")
    if (run / RUN).is_file():
        read_versioned(run / RUN)
    with (run / EVENTS).open(encoding="utf-8-sig", errors="replace") as lines:
        for line in lines:
            try:
                event = json.loads(line)
            except ValueError:
                continue
            if isinstance(event, dict) and "event" in event:
                # The log is often copied without the rest of the folder.
                if event["event"] == "start":
                    _check_version(run / EVENTS, event.get("version", VERSION))
                yield event


class Folder:
    """A run's folder, locked for one controller."""

    def __init__(
        self, path: Path, identity: Mapping[str, Any], *, resume: bool, steps: float = math.inf
    ) -> None:
        self.path = path.absolute()
        try:
            identity = json.loads(json.dumps(dict(identity)))
        except (TypeError, ValueError) as error:
            raise InputError(f"identity must hold JSON values by name: {error}.") from error
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file. Name a folder for the run.")
        self.is_new, self._made = not resume, not path.exists()
        if resume:
            _check_identity(path, identity)
            if (last := max(self.checkpoints(), default=0)) > steps:
                raise InputError(f"The run in {path} is at step {last}, past steps={steps}.")
        elif any((path / name).exists() for name in (RUN, EVENTS, CHECKPOINTS)):
            raise InputError(
                f"{path} already holds a run. Name another folder, or go on with --resume."
            )
        path.mkdir(parents=True, exist_ok=True)
        self._events = os.open(path / EVENTS, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._events, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._events)
            raise InputError(f"The job in {path} is still running. Stop it first.") from None
        except OSError:
            pass  # Some cluster file systems have no locks.
        size = os.fstat(self._events).st_size
        self._unwritten = b"\n" if size and os.pread(self._events, 1, size - 1) != b"\n" else b""
        if not resume:
            _write(path / RUN, {"identity": identity})
        (path / LOGS).mkdir(exist_ok=True)

    @functools.cached_property
    def past(self) -> list[dict[str, Any]]:
        """The events of earlier starts, without their steps. Ask before logging this start."""
        return [event for event in read_events(self.path) if event["event"] != "step"]

    def log(self, event: str, **fields: Any) -> dict[str, Any]:
        """Appends an event. On a full disk, lines wait in memory for the next attempt."""
        record = {"event": event, "time": time.time(), **fields}
        self._unwritten += json.dumps(record).encode() + b"\n"
        with contextlib.suppress(OSError):
            while self._unwritten:
                self._unwritten = self._unwritten[os.write(self._events, self._unwritten) :]
        return record

    def publish(self, address: Address, secret: bytes) -> None:
        _write(self.path / CONTROLLER, {"address": address, "secret": secret.hex()}, mode=0o600)

    def checkpoints(self) -> list[int]:
        found = (self.path / CHECKPOINTS).glob(f"[0-9]*/{CONTENTS}")
        return sorted(int(file.parent.name) for file in found if file.parent.name.isdecimal())

    def checkpoint(self, step: int) -> Path:
        return self.path / CHECKPOINTS / str(step)

    def begin_checkpoint(self, name: str) -> Path:
        """Where to write a checkpoint until it is whole."""
        partial = self.path / CHECKPOINTS / f".partial-{name}"
        partial.mkdir(parents=True)
        return partial / "state"

    def commit_checkpoint(self, written: Path, step: int, leaves: Any, keep: int) -> None:
        _write(written / CONTENTS, {"step": step, "leaves": leaves})
        written.rename(self.checkpoint(step))
        for old in self.checkpoints()[:-keep]:
            # Hidden first, so that a kill halfway leaves no numbered folder with parts missing.
            self.checkpoint(old).rename(written.with_name(str(old)))

    def sweep(self) -> None:
        """Removes checkpoints that were never finished, or are no longer kept."""
        for partial in (self.path / CHECKPOINTS).glob(".partial-*"):
            shutil.rmtree(partial, ignore_errors=True)

    def close(self, *, refused: bool = False) -> None:
        """Unlocks the folder. A new job that was refused must not block the mended command."""
        self.sweep()
        (self.path / CONTROLLER).unlink(missing_ok=True)
        discard = refused and self.is_new
        for log in (self.path / LOGS).glob("host-*.log"):
            if discard or not log.stat().st_size:
                log.unlink()
        if discard:
            (self.path / RUN).unlink(missing_ok=True)
            (self.path / EVENTS).unlink(missing_ok=True)
        os.close(self._events)
        for folder in [self.path / LOGS, *([self.path] if discard and self._made else [])]:
            with contextlib.suppress(OSError):
                folder.rmdir()


def _write(path: Path, fields: Mapping[str, Any], mode: int = 0o666) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
        json.dump({"version": VERSION, **fields}, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _check_identity(path: Path, identity: Mapping[str, Any]) -> None:
    if not (path / RUN).is_file():
        raise InputError(f"{path} holds no run to resume. Check the name, or drop --resume.")
    stored = read_versioned(path / RUN).get("identity", {})
    rows = [
        (name, f"was {stored.get(name)!r}", f"is now {identity.get(name)!r}")
        for name in stored | identity
        if stored.get(name) != identity.get(name)
    ]
    if rows:
        headline = f"Cannot resume {path}: {counted(len(rows), 'setting')} changed"
        raise InputError(listing(headline, rows, "Restore them, or start a run in a new folder."))
