"""Messages between the controller and a keeper or worker. Imports no JAX."""

import contextlib
import queue
import socket
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from meshift.errors import PeerError
from meshift.transfer.wire import Channel

Message = dict[str, Any]
T = TypeVar("T")


class Link:
    """A channel on which nobody waits: a peer that hangs holds up only the link's own threads.

    A message is a JSON object with a `kind`, and maybe bytes under `blob`. `deliver` gets each
    in turn, and last of all one of kind "closed".
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="meshift-send", daemon=True)
        channel.set_timeout(None)
        self._writer.start()

    def listen(self, deliver: Callable[[Message], object]) -> None:
        threading.Thread(target=self._read, args=(deliver,), daemon=True).start()

    def send(self, kind: str, **fields: Any) -> None:
        self._outbox.put({"kind": kind, **fields})

    def close(self, linger: float = 0.0) -> None:
        """Closes the link, after at most `linger` seconds for what is not yet sent."""
        self._outbox.put(None)
        self._writer.join(linger)
        self._channel.close()

    def _write(self) -> None:
        try:
            while (message := self._outbox.get()) is not None:
                blob = message.pop("blob", None)
                self._channel.send([message, None if blob is None else len(blob)])
                if blob:
                    self._channel.send_buffers([blob])
        except PeerError:
            pass  # The reader hears of it too.

    def _read(self, deliver: Callable[[Message], object]) -> None:
        try:
            while True:
                message, size = self._channel.receive()
                if size is not None:
                    message["blob"] = self._channel.receive_bytes(size)
                deliver(message)
        except PeerError:
            pass
        finally:
            deliver({"kind": "closed"})


def next_item(inbox: "queue.SimpleQueue[T]") -> T:
    """Waits in short turns: a signal that another thread caught would not end a long one."""
    while True:
        with contextlib.suppress(queue.Empty):
            return inbox.get(timeout=0.1)


def give_up_after(channel: Channel, seconds: float) -> None:
    """Has the kernel end a connection whose packets go unanswered, as when a cable is cut."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        millis = int(min(seconds, 1e6) * 1000)
        channel.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, millis)


def free_port(host: str) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener:
        return int(listener.getsockname()[1])
