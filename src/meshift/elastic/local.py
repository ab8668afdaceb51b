"""Hosts on this machine: one process group each."""

import itertools
import subprocess
import threading
from typing import Any

from meshift.elastic import children

GRACE_SECONDS = 10.0


class LocalCluster:
    address = "127.0.0.1"
    finds_hosts = False

    def __init__(self, hosts: int) -> None:
        self._vacancies = hosts
        self._keepers: dict[int, subprocess.Popen[bytes]] = {}
        self._seats: dict[int, int] = {}
        self._endings: list[threading.Thread] = []

    def vacancies(self) -> int:
        count, self._vacancies = self._vacancies, 0
        return count

    def launch(self, settings: dict[str, Any]) -> None:
        # The seat picks the host's share of the machine's accelerators.
        seat = next(seat for seat in itertools.count() if seat not in self._seats.values())
        self._seats[settings["host"]] = seat
        self._keepers[settings["host"]] = children.start(
            "meshift.elastic.keeper", {**settings, "seat": seat}, process_group=0
        )

    def is_up(self, host: int) -> bool:
        return self._keepers[host].poll() is None

    def end(self, host: int, cause: str) -> None:
        """Ends a host's whole group. One that is well gets time to collect its workers."""
        del self._seats[host]
        how = {"group": True, "grace": GRACE_SECONDS if cause == "notice" else 0.0}
        ending = threading.Thread(target=children.end, args=(self._keepers.pop(host),), kwargs=how)
        self._endings.append(ending)
        ending.start()

    def close(self) -> None:
        for host in list(self._keepers):
            self.end(host, "notice")
        for ending in self._endings:
            ending.join()
