"""The process that is a host: it holds snapshots, and starts and ends workers. Imports no JAX."""

import contextlib
import os
import queue
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from meshift.elastic import children
from meshift.elastic.link import Link, Message, give_up_after, next_item
from meshift.elastic.snapshot import Snapshot
from meshift.elastic.store import Store, keeper_channel, open_files, pull
from meshift.errors import PeerError
from meshift.transfer import wire

_BEAT_SECONDS = 0.5
_OOM_BLAME_SECONDS = 5.0
_TAIL_BYTES = 1500


class Transfers:
    """The connections that touch snapshot memory, so that none outlives its generation."""

    def __init__(self) -> None:
        self.epoch = 0
        self._open: set[wire.Channel] = set()
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def using(self, channel: wire.Channel, epoch: int) -> Iterator[wire.Channel]:
        with contextlib.closing(channel):
            with self._changed:
                if epoch != self.epoch:
                    raise PeerError("The generation is over.")
                self._open.add(channel)
            try:
                yield channel
            finally:
                with self._changed:
                    self._open.discard(channel)
                    self._changed.notify_all()

    def end_all(self) -> None:
        with self._changed:
            self.epoch += 1
            for channel in self._open:
                channel.close()
            self._changed.wait_for(lambda: not self._open)


class Keeper:
    def __init__(self, settings: dict[str, Any], inbox: "queue.SimpleQueue[Message]") -> None:
        self._settings, self._inbox = settings, inbox
        self._secret = bytes.fromhex(settings["secret"])
        self._store = Store(settings["host"], open_files())
        self._transfers = Transfers()
        self._workers: dict[int, subprocess.Popen[bytes]] = {}
        self._oom_kills, self._last_oom_kill = _count_oom_kills(), -_OOM_BLAME_SECONDS
        self._log = _open_log(Path(settings["logs"], f"host-{settings['host']}.log"))
        self._terminal = [os.dup(1), os.dup(2)]
        channel = wire.connect(settings["controller"], self._secret, "the controller", 120)
        give_up_after(channel, 2 * settings["timeout"])
        self._address = channel.socket.getsockname()[0]
        server = wire.Server(self._address, self._secret, self._serve)
        hello = {"host": settings["host"], "pgid": os.getpgrp(), "address": server.address}
        channel.send({"role": "keeper", **hello})
        self._link = Link(channel)

    def run(self) -> None:
        self._link.listen(self._inbox.put)
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            while (message := next_item(self._inbox))["kind"] != "closed":
                getattr(self, f"on_{message.pop('kind')}")(**message)
        finally:
            for worker in self._workers.values():
                children.end(worker)

    def on_notice(self) -> None:
        self._link.send("notice")

    def on_spawn(self, worker: int) -> None:
        own = {"worker": worker, "address": self._address, "terminal": self._terminal}
        self._workers[worker] = children.start(
            "meshift.elastic.worker",
            {**self._settings, **own, "files": self._store.files},
            stdout=self._log,
            stderr=self._log,
            pass_fds=[*self._store.files, *self._terminal],
        )

    def on_retire(self, call: int, worker: int, live: bool) -> None:
        """Ends a worker, with its generation's transfers if it was live, and tells its fate."""
        process = self._workers.pop(worker, None)
        code = children.end(process) if process else None
        if live:
            self._transfers.end_all()
        self._note_oom_kills()
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), _TAIL_BYTES, max(0, size - _TAIL_BYTES))
        recent = time.monotonic() - self._last_oom_kill < _OOM_BLAME_SECONDS
        fate = {"code": code, "oom": recent and code == -signal.SIGKILL}
        self._link.send("reply", call=call, value={**fate, "tail": tail.decode(errors="replace")})

    def on_copy(self, call: int, snapshot: dict[str, Any], keepers: dict[str, Any]) -> None:
        """Fetches this host's copies of other hosts' shards, while training goes on."""
        taken, epoch, store = Snapshot.read(snapshot), self._transfers.epoch, self._store

        @contextlib.contextmanager
        def reach(host: int) -> Iterator[wire.Channel]:
            opened = keeper_channel(keepers, host, self._secret, 3 * self._settings["timeout"])
            with opened as channel, self._transfers.using(channel, epoch):
                yield channel

        def fail(error: OSError) -> None:
            cause = {"message": str(error), "peer": isinstance(error, PeerError)}
            self._link.send("reply", call=call, error=cause)

        def copy() -> None:
            try:
                wanted = store.shards(taken, taken.shelves(store.host)[1].offsets)
                cpu_s = pull(store, taken, taken.own, taken.kept, wanted, reach).cpu_s
            except OSError as error:
                return fail(error)
            value = {"cpu_s": cpu_s, "held_bytes": store.held_bytes()}
            self._link.send("reply", call=call, value=value)

        try:
            store.make_room_for_copies(taken)
        except OSError as error:
            return fail(error)
        threading.Thread(target=copy, daemon=True).start()

    def _serve(self, channel: wire.Channel) -> None:
        channel.set_timeout(3 * self._settings["timeout"])
        with self._transfers.using(channel, self._transfers.epoch):
            self._store.serve(channel)

    def _watch(self) -> None:
        """Beats for the host. A worker cannot: a long compile may hold its interpreter."""
        frozen: dict[int, float] = {}
        beat = min(_BEAT_SECONDS, self._settings["timeout"] / 4)
        while True:
            self._note_oom_kills()
            workers = dict(self._workers)
            self._link.send("beat", ended=[n for n, p in workers.items() if p.poll() is not None])
            frozen = {
                n: frozen.get(n, 0) + beat for n, p in workers.items() if children.is_frozen(p)
            }
            for number, seconds in frozen.items():
                if seconds > self._settings["timeout"]:
                    workers[number].kill()
            time.sleep(beat)

    def _note_oom_kills(self) -> None:
        if self._oom_kills < (count := _count_oom_kills()):
            self._oom_kills, self._last_oom_kill = count, time.monotonic()


def _count_oom_kills() -> int:
    with contextlib.suppress(OSError, ValueError):
        words = Path("/proc/vmstat").read_text().split()
        return int(words[words.index("oom_kill") + 1])
    return 0


def _open_log(path: Path) -> IO[bytes]:
    """Where workers' native output goes: XLA is loud when a peer dies."""
    try:
        return path.open("a+b")
    except OSError:
        return tempfile.TemporaryFile()


def main() -> None:
    inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
    signal.signal(signal.SIGTERM, lambda *_: inbox.put({"kind": "notice"}))
    settings = children.settings(lambda: inbox.put({"kind": "closed"}))
    with contextlib.suppress(PeerError):
        Keeper(settings, inbox).run()
    # Takes along whatever the user's functions started.
    os.killpg(os.getpid(), signal.SIGKILL)
