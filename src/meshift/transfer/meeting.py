"""Where process 0 gathers one note from every process, and answers them all alike."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from meshift.errors import absence


class Meeting:
    """Concludes when all are waiting at once; fails for all when one is gone or time runs out."""

    def __init__(self, count: int, conclude: Callable[[list[Any]], Any]) -> None:
        self._count, self._conclude = count, conclude
        self._changed = threading.Condition()
        self._notes: dict[int, Any] = {}
        self._replies: list[Any] = []
        self._lines: dict[int, int] = {}

    @contextlib.contextmanager
    def present(self, rank: int) -> Iterator[None]:
        """Spans the life of a process's line. A process whose lines have all ended is gone."""
        with self._changed:
            self._lines[rank] = self._lines.get(rank, 0) + 1
        try:
            yield
        finally:
            with self._changed:
                self._lines[rank] -= 1
                self._changed.notify_all()

    def attend(self, rank: int, note: Any, timeout: float) -> Any:
        """Waits for the others; returns the conclusion, or `{"failure": message}`."""
        with self._changed:
            notes, replies = self._notes, self._replies
            notes[rank] = note
            try:
                self._changed.wait_for(
                    lambda: replies or len(notes) == self._count or self._gone(), timeout
                )
            except BaseException:
                del notes[rank]
                raise
            if not replies:
                replies.append(self._outcome(timeout))
                self._notes, self._replies = {}, []
                self._changed.notify_all()
            return replies[0]

    def _gone(self) -> list[int]:
        return sorted(rank for rank, lines in self._lines.items() if not lines)

    def _outcome(self, timeout: float) -> Any:
        if gone := self._gone():
            names = ", ".join(f"process {rank}" for rank in gone)
            return {"failure": f"Lost {names}: the connection closed before the move began."}
        if len(self._notes) < self._count:
            return {"failure": absence(set(range(self._count)) - set(self._notes), timeout)}
        return self._conclude([self._notes[rank] for rank in range(self._count)])
