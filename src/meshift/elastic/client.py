"""Asks things of a running job, by its folder. Imports no JAX."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshift.elastic import causes
from meshift.elastic.folder import CONTROLLER, EVENTS, read_events, read_versioned
from meshift.elastic.job import tidy_mesh
from meshift.errors import InputError, PeerError
from meshift.transfer import wire

_CONNECT_SECONDS = 15


@dataclass(frozen=True)
class Status:
    """Where a run stands.

    Attributes:
        state: "starting", "running", "waiting", "finished", "stopped", "failed", or
            "unreachable" if the job logged no end and its controller does not answer.
        step: The next step.
        steps: The number of steps in all.
        mesh: The mesh in use.
        loss: That of the last step.
        hosts: The `host_up` event of each host that is there.
        snapshot: The step of the last snapshot.
        checkpoint: The step of the last checkpoint.
        message: Why the job stopped or failed.
    """

    state: str = "starting"
    step: int = 0
    steps: int = 0
    mesh: str | None = None
    loss: float | None = None
    hosts: tuple[dict[str, Any], ...] = ()
    snapshot: int | None = None
    checkpoint: int | None = None
    message: str = ""


def status(run: str | os.PathLike[str]) -> Status:
    """The state of the run in a folder, live or not."""
    folder = Path(run).expanduser()
    events, log = list(read_events(folder)), folder / EVENTS
    mend = "It must hold one JSON object a line, in UTF-8, as meshift wrote it."
    if not events and log.stat().st_size:
        raise InputError(f"{log} has no event. {mend}")
    try:
        now = _replay(events)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{log} has a field of the wrong type: {error}. {mend}") from error
    if "message" not in now:
        try:
            _ask_job(folder, ask="nothing")
        except (InputError, OSError):
            now["state"] = "unreachable"
    return Status(**now)


def _replay(events: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """The fields of a Status. Only a job that has ended has a `message`."""
    now: dict[str, Any] = {}
    hosts: dict[int, dict[str, Any]] = {}
    for event in events:
        match event:
            case {"event": "start", "step": step, "steps": steps}:
                now = {"step": int(step), "steps": int(steps), "checkpoint": now.get("checkpoint")}
                hosts = {}
            case {"event": "host_up", "host": host}:
                hosts[int(host)] = event
            case {"event": "host_lost", "host": host}:
                hosts.pop(int(host), None)
            case {"event": "step", "step": step, "loss": loss}:
                now |= {"step": int(step) + 1, "loss": float(loss)}
            case {"event": "world", "step": step, "mesh": mesh} | {"step": step, "to": mesh}:
                now |= {"state": "running", "step": int(step), "mesh": mesh}
            case {"event": "snapshot" | "checkpoint" as kind, "step": step}:
                now[kind] = int(step)
            case {"event": "waiting"}:
                now["state"] = "waiting"
            case {"event": "end", "status": state, "message": message}:
                now, hosts = now | {"state": state, "message": message, "snapshot": None}, {}
    return now | {"hosts": tuple(hosts[host] for host in sorted(hosts))}


def join(run: str | os.PathLike[str], *, wait: bool = True) -> int:
    """Adds a host on this machine to a running local job, and returns its number.

    With `wait`, returns once the job trains on it, or waits for further hosts.
    """
    return int(_ask_job(run, ask="join", wait=wait))


def remesh(run: str | os.PathLike[str], mesh: str) -> dict[str, Any]:
    """Moves a running job to a mesh, and returns the fields of the `remesh` event.

    Training goes on while the step compiles.

    Raises:
        LayoutError: The job does not accept the mesh, and goes on as it was.
    """
    return dict(_ask_job(run, ask="remesh", mesh=tidy_mesh(mesh)))


def _ask_job(run: str | os.PathLike[str], **request: Any) -> Any:
    if not (file := Path(run, CONTROLLER).expanduser()).is_file():
        raise InputError(f"No job is running in {run}.")
    found = read_versioned(file)
    return ask(found["address"], bytes.fromhex(found["secret"]), **request)


def ask(address: wire.Address, secret: bytes, **request: Any) -> Any:
    try:
        channel = wire.connect(address, secret, "the job's controller", _CONNECT_SECONDS)
    except PeerError as error:
        raise InputError(f"The job is not running, or not on this machine. {error}") from error
    with contextlib.closing(channel):
        channel.set_timeout(None)
        try:
            channel.send({"role": "client", **request})
            answer = channel.receive()
        except PeerError as error:
            raise InputError("The job ended before it could do that.") from error
    if "error" in answer:
        raise causes.raised(answer["error"])
    return answer["value"]
