"""Training that goes on, from memory, while hosts die and join and the mesh changes."""

from meshift.elastic.api import run
from meshift.elastic.client import Status, join, remesh, status
from meshift.elastic.job import Result, Stopped, TrainingError

__all__ = ["Result", "Status", "Stopped", "TrainingError", "join", "remesh", "run", "status"]
