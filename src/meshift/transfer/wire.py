"""TCP connections that prove a job's secret, and carry JSON and raw array bytes. Imports no JAX.

Traffic is not encrypted: the secret keeps strangers from joining, not from listening.
"""

import contextlib
import errno
import hmac
import json
import os
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from meshift.errors import PeerError
from meshift.transfer import gather

Address = tuple[str, int]

_GREETING = b"meshift1"
_NONCE = 32
_HANDSHAKE_SECONDS = 30.0
# Callers that have yet to prove the secret may hold this many file descriptors. When another
# wants a place, the oldest loses its own, once it has had time for a handshake.
_MOST_STRANGERS = 256
_CROWDED_HANDSHAKE_SECONDS = 0.5
_LONGEST_MESSAGE = 1 << 30
# Strided boxes pass through a buffer that stays in the processor's cache.
_STAGE_BYTES = 1 << 19
_MOST_VECTORS = 512


class OtherSecret(PeerError):
    """What answers at an address belongs to another job."""


class Channel:
    """One connection. Any failure is a PeerError that names `peer`.

    One thread may send while another receives.
    """

    def __init__(self, connection: socket.socket, peer: str, timeout: float | None) -> None:
        self.socket, self.peer = connection, peer
        connection.setblocking(True)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.set_timeout(timeout)

    def set_timeout(self, seconds: float | None) -> None:
        """Sets how long the peer may be silent; None is for ever."""
        # The kernel's timeouts, unlike Python's, let one call move a whole buffer without the GIL.
        self.timeout = seconds
        micros = 0 if seconds is None else max(1, int(min(seconds, 1e9) * 1e6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            with self._blame():
                self.socket.setsockopt(
                    socket.SOL_SOCKET, option, struct.pack("ll", *divmod(micros, 10**6))
                )

    def close(self) -> None:
        """Closes the connection, and wakes any thread that waits on it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def send(self, message: Any) -> None:
        """Sends a JSON value."""
        body = json.dumps(message).encode()
        self.send_buffers([struct.pack("!Q", len(body)), body])

    def receive(self) -> Any:
        """Receives a JSON value."""
        (length,) = struct.unpack("!Q", self.receive_bytes(8))
        if length > _LONGEST_MESSAGE:
            raise PeerError(f"{self.peer} announced a message of {length} bytes.")
        return json.loads(self.receive_bytes(length))

    def receive_bytes(self, count: int) -> bytes:
        buffer = bytearray(count)
        self.receive_buffers([buffer])
        return bytes(buffer)

    def send_buffers(self, buffers: Iterable[Any]) -> None:
        """Sends the bytes of contiguous buffers."""
        self._drain(buffers, self.socket.sendmsg)

    def send_file(self, file: int, start: int, stop: int) -> None:
        """Sends a range of a file without a copy. It must not change until the peer has it."""
        with self._blame():
            while start < stop:
                if not (count := os.sendfile(self.socket.fileno(), file, start, stop - start)):
                    raise OSError(errno.ENODATA, "the file that was being sent is too short")
                start += count

    def receive_buffers(self, buffers: Iterable[Any]) -> None:
        """Fills contiguous buffers."""
        self._drain(
            buffers, lambda views: self.socket.recvmsg_into(views, 0, socket.MSG_WAITALL)[0]
        )

    def send_arrays(self, arrays: Iterable[np.ndarray]) -> None:
        """Sends the elements of arrays with any strides, in row-major order and nothing else.

        The dtypes must be NumPy's own: see `bits`.
        """
        for in_place, run in gather.runs(arrays):
            if in_place:
                with self._blame():
                    gather.write(self.socket, list(run))
                continue
            for buffers, staged in _batches(run):
                for array, stage in staged:
                    stage[...] = array
                self.send_buffers(buffers)

    def receive_arrays(self, arrays: Iterable[np.ndarray]) -> None:
        """Fills arrays with any strides from what `send_arrays` sent."""
        for in_place, run in gather.runs(arrays):
            if in_place:
                with self._blame():
                    gather.read(self.socket, list(run))
                continue
            for buffers, staged in _batches(run):
                self.receive_buffers(buffers)
                for array, stage in staged:
                    array[...] = stage

    def _drain(self, buffers: Iterable[Any], call: Callable[[list[memoryview]], int]) -> None:
        views = [view for buffer in buffers if (view := memoryview(buffer)).nbytes]
        at = 0
        with self._blame():
            while at < len(views):
                count = call(views[at : at + _MOST_VECTORS])
                if not count:
                    raise EOFError
                while count and count >= views[at].nbytes:
                    count -= views[at].nbytes
                    at += 1
                if count:
                    views[at] = views[at].cast("B")[count:]

    @contextlib.contextmanager
    def _blame(self) -> Iterator[None]:
        try:
            yield
        except PeerError:
            raise
        except EOFError:
            raise PeerError(f"{self.peer} closed its connection.") from None
        except BlockingIOError:
            raise PeerError(f"{self.peer} was silent for {self.timeout:.3g} s.") from None
        except OSError as error:
            raise PeerError(f"The connection to {self.peer} broke: {error}.") from error


def bits(array: np.ndarray) -> np.ndarray:
    """A view as unsigned integers, which NumPy copies at full speed and sockets accept."""
    return array.view(f"u{array.itemsize}") if array.itemsize <= 8 else array


def _batches(
    arrays: Iterable[np.ndarray],
) -> Iterator[tuple[list[np.ndarray], list[tuple[np.ndarray, np.ndarray]]]]:
    """Contiguous buffers for one system call, and which of them stand in for strided arrays."""
    stage = np.empty(_STAGE_BYTES, np.uint8)
    buffers: list[np.ndarray] = []
    staged: list[tuple[np.ndarray, np.ndarray]] = []
    used = 0
    for array in arrays:
        if array.flags.c_contiguous:
            buffers.append(array)
            continue
        for slab in slabs(array, _STAGE_BYTES):
            if used + slab.nbytes > _STAGE_BYTES:
                yield buffers, staged
                buffers, staged, used = [], [], 0
            buffers.append(np.ndarray(slab.shape, slab.dtype, stage, used))
            staged.append((slab, buffers[-1]))
            used += -(-slab.nbytes // 64) * 64
    yield buffers, staged


def slabs(array: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Views of at most `size` bytes that list the array's elements in row-major order."""
    if array.nbytes <= size:
        yield array
    elif rows := size * len(array) // array.nbytes:
        yield from (array[at : at + rows] for at in range(0, len(array), rows))
    else:
        for row in array:
            yield from slabs(row, size)


def connect(address: Address, secret: bytes, peer: str, timeout: float | None) -> Channel:
    """Opens a channel to a Server. Each side proves the secret without showing it."""
    try:
        connection = socket.create_connection((address[0], address[1]), timeout)
    except OSError as error:
        raise PeerError(f"Cannot reach {peer} at {address[0]}:{address[1]}: {error}.") from error
    channel = Channel(connection, peer, timeout)
    try:
        ours = secrets.token_bytes(_NONCE)
        channel.send_buffers([_GREETING + ours])
        reply = channel.receive_bytes(2 * _NONCE)
        nonces = ours + reply[:_NONCE]
        if not hmac.compare_digest(reply[_NONCE:], _proof(secret, b"server", nonces)):
            raise OtherSecret(f"{peer} at {address[0]}:{address[1]} has another job's secret.")
        channel.send_buffers([_proof(secret, b"client", nonces)])
    except BaseException:
        channel.close()
        raise
    return channel


class Server:
    """Listens on `host`, and hands each channel that proves the secret to `handle`.

    `handle` runs in a thread of its own and owns the channel, whose timeout it should set.
    A PeerError that it raises closes the channel quietly.
    """

    def __init__(
        self, host: str, secret: bytes, handle: Callable[[Channel], None], port: int = 0
    ) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, port), family=family, backlog=4096)
        self._secret, self._handle = secret, handle
        self._strangers: dict[socket.socket, float] = {}
        self._changed = threading.Condition()
        self.address: Address = (host, self._listener.getsockname()[1])
        threading.Thread(target=self._accept, name="meshift-accept", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                caller = self._listener.accept()
            except OSError:
                # A caller that gave up, or a moment without file descriptors.
                threading.Event().wait(0.01)
                continue
            self._seat(caller[0])
            threading.Thread(target=self._admit, args=caller, daemon=True).start()

    def _seat(self, connection: socket.socket) -> None:
        with self._changed:
            if len(self._strangers) >= _MOST_STRANGERS:
                oldest, since = next(iter(self._strangers.items()))
                left = since + _CROWDED_HANDSHAKE_SECONDS - time.monotonic()
                if not self._changed.wait_for(lambda: len(self._strangers) < _MOST_STRANGERS, left):
                    with contextlib.suppress(OSError):
                        oldest.shutdown(socket.SHUT_RDWR)
                    self._changed.wait_for(lambda: oldest not in self._strangers)
            self._strangers[connection] = time.monotonic()

    def _admit(self, connection: socket.socket, origin: Address) -> None:
        try:
            self._handle(self._handshake(connection, f"{origin[0]}:{origin[1]}"))
        except OSError:
            connection.close()

    def _handshake(self, connection: socket.socket, peer: str) -> Channel:
        try:
            channel = Channel(connection, peer, _HANDSHAKE_SECONDS)
            if channel.receive_bytes(len(_GREETING)) != _GREETING:
                raise PeerError(f"{peer} speaks another protocol.")
            nonces = channel.receive_bytes(_NONCE) + secrets.token_bytes(_NONCE)
            channel.send_buffers([nonces[_NONCE:] + _proof(self._secret, b"server", nonces)])
            proof = _proof(self._secret, b"client", nonces)
            if not hmac.compare_digest(channel.receive_bytes(_NONCE), proof):
                raise PeerError(f"{peer} has another job's secret.")
            return channel
        finally:
            with self._changed:
                del self._strangers[connection]
                self._changed.notify_all()


def parse_address(text: str) -> Address | None:
    """Reads `HOST:PORT`, with an IPv6 host in brackets. None if the text is anything else."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{text}")
        if parts.netloc == text and parts.username is None and parts.hostname and parts.port:
            return parts.hostname, parts.port
    return None


def route_to(address: Address) -> str:
    """This machine's address on the route to `address`. Sends nothing."""
    family, kind, _, _, remote = socket.getaddrinfo(*address, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(remote)
        return str(probe.getsockname()[0])


def _proof(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, role + nonces, "sha256")
