"""Why work failed: as a worker reports it, and as the user gets to read it. Imports no JAX."""

import re
import signal
import sysconfig
import traceback
from pathlib import Path
from typing import Any

from meshift.elastic.job import Stopped, TrainingError
from meshift.errors import InputError, LayoutError, MeshiftError, MissingExtraError, PeerError

_KEPT = (LayoutError, InputError, MissingExtraError, Stopped, TrainingError)
_LIBRARIES = (*(sysconfig.get_path(n) for n in ("stdlib", "purelib")), str(Path(__file__).parent))
# XLA's errors have no types of their own: these words mean that another process is at fault.
_PEER_WORDS = re.compile(r"\b(Gloo|NCCL|[Cc]oordination service|DEADLINE_EXCEEDED|UNAVAILABLE)\b")


def failure_report(error: BaseException) -> dict[str, Any]:
    """An exception as JSON. `peer` says that it is what the loss of another host looks like."""
    frames = traceback.extract_tb(error.__traceback__)
    message = str(error)
    exhausted = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in message
    peer = isinstance(error, PeerError) or (bool(_PEER_WORDS.search(message)) and not exhausted)
    if not isinstance(error, MeshiftError):
        message = f"{'Out of memory: ' if exhausted else ''}{type(error).__name__}: {message}"
        if own := [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]:
            message += f" (in {own[-1].name}, {own[-1].filename}:{own[-1].lineno})"
    return {
        "message": message,
        "type": next((kind.__name__ for kind in _KEPT if isinstance(error, kind)), None),
        "peer": peer,
        "trace": ""
        if isinstance(error, MeshiftError)
        else "".join(traceback.format_exception(error)),
    }


def raised(report: dict[str, Any], before: str = "", after: str = "") -> MeshiftError:
    """The error for the caller. Python shows the worker's traceback; the command line does not."""
    kind = next((kind for kind in _KEPT if kind.__name__ == report.get("type")), TrainingError)
    message = report["message"] if report.get("type") else before + report["message"]
    error = kind("\n".join(filter(None, [message, after if kind is TrainingError else ""])))
    if report.get("trace"):
        error.add_note(f"\nIn the worker:\n{report['trace']}")
    return error


def crash_text(broken: Exception, fate: dict[str, Any] | None) -> str:
    """A sentence on a generation's end, with the worker's exit code if its keeper saw one."""
    if not fate or (code := fate["code"]) is None:
        return f"{str(broken).rstrip('.')}."
    how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
    return f"{broken} with {how}."
