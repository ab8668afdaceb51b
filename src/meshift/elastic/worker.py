"""The disposable process that runs JAX on a host, for one generation."""

import contextlib
import functools
import importlib
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax

from meshift.elastic import children, joining
from meshift.elastic.causes import failure_report
from meshift.elastic.link import Link, Message, free_port
from meshift.elastic.store import Store, keeper_channel
from meshift.elastic.trainer import Trainer
from meshift.transfer import wire

_IN_BACKGROUND = {"survey", "export", "adopt", "saved"}


class Worker:
    """Carries out the controller's calls on a Trainer, each in the thread where it belongs."""

    def __init__(self, link: Link, make_trainer: Callable[[], Trainer]) -> None:
        self.link, self._make_trainer = link, make_trainer
        self._foreground: queue.SimpleQueue[Message] = queue.SimpleQueue()

    @functools.cached_property
    def trainer(self) -> Trainer:
        return self._make_trainer()

    def serve(self, on_end: Callable[[Message], object]) -> None:
        """Works until the job or the link ends. `on_end` hears of that even during a step."""

        def deliver(message: Message) -> None:
            if message["kind"] in ("end", "closed"):
                self._foreground.put(message)
                on_end(message)
            elif message["kind"] == "halt":
                self._answer(message)
            elif message["kind"] in _IN_BACKGROUND:
                threading.Thread(target=self._answer, args=(message,), daemon=True).start()
            else:
                if message["kind"] == "advance":
                    self.trainer.limit(message.pop("until"))
                self._foreground.put(message)

        self.link.listen(deliver)
        while (message := self._foreground.get())["kind"] not in ("end", "closed"):
            self._answer(message)

    def _answer(self, message: Message) -> None:
        kind, call = message.pop("kind"), message.pop("call")
        try:
            value = (getattr(self, f"on_{kind}", None) or getattr(self.trainer, kind))(**message)
        except BaseException as error:
            self.link.send("reply", call=call, error=failure_report(error))
        else:
            self.link.send(
                "reply", call=call, **{"blob" if type(value) is bytes else "value": value}
            )


class KeptWorker(Worker):
    """A worker under a keeper: it gets the job by message, and makes its own JAX world."""

    def __init__(self, link: Link, settings: dict[str, Any]) -> None:
        super().__init__(link, self._unpack)
        self._settings, self._store = settings, Store(settings["host"], settings["files"])
        self._job: dict[str, Any] = {}
        self._connected = False

    def _unpack(self) -> Trainer:
        job = self._job
        with contextlib.nullcontext() if self._connected else _no_devices():
            return Trainer(pickle.loads(job["blob"]), job["mesh"], job["steps"], self.link.send)

    def on_prepare(self, **job: Any) -> None:
        """Imports all that the job needs, without touching a device."""
        self._job = job
        sys.path[:] = [*job["path"], *(entry for entry in sys.path if entry not in job["path"])]
        with contextlib.suppress(OSError):
            os.chdir(job["directory"])
        for name, value in job["config"].items():
            if jax.config.values.get(name, value) != value:
                jax.config.update(name, value)
        joining.use_cpu_devices(job["devices_per_host"], shares_machine=job["shares_machine"])
        if job["checkpoints"]:
            importlib.import_module("meshift.elastic.checkpoint")
        # A job that holds JAX arrays, or is faulty, is unpacked again once there are devices.
        with contextlib.suppress(Exception):
            _ = self.trainer

    def on_port(self) -> int:
        return free_port(self._settings["address"])

    def on_connect(self, coordinator: str, count: int, rank: int) -> None:
        ids = None
        if self._job["shares_machine"]:
            share = self._job["devices_per_host"] or 1
            ids = list(range(self._settings["seat"] * share, (self._settings["seat"] + 1) * share))
        if count > 1:
            joining.join_world(coordinator, count, rank, local_device_ids=ids)
        elif ids:
            for option in ("jax_cuda_visible_devices", "jax_rocm_visible_devices"):
                jax.config.update(option, ",".join(map(str, ids)))
        self._connected = True
        jax.devices()

    def on_from_snapshot(self, **fields: Any) -> int:
        secret, timeout = bytes.fromhex(self._settings["secret"]), 3 * self._settings["timeout"]
        reach = functools.partial(keeper_channel, secret=secret, timeout=timeout)
        return self.trainer.from_snapshot(self._store, reach, **fields)

    def on_snapshot(self, **fields: Any) -> int:
        return self.trainer.snapshot(self._store, **fields)


@contextlib.contextmanager
def _no_devices() -> Iterator[None]:
    """Makes JAX raise rather than claim devices, which the host's live worker may hold."""
    platforms = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", "standby")
    try:
        yield
    finally:
        jax.config.update("jax_platforms", platforms)


def main() -> None:
    # A notice to the host's group is the keeper's business.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    settings = children.settings(lambda: os._exit(1))
    # What Python prints reaches the user. What XLA prints stays in the host's log.
    sys.stdout, sys.stderr = (open(fd, "w", buffering=1) for fd in settings["terminal"])  # noqa: SIM115
    os.environ["MESHIFT_SECRET"] = settings["secret"]
    try:
        secret = bytes.fromhex(settings["secret"])
        channel = wire.connect(settings["controller"], secret, "the controller", 120)
        channel.send({"role": "worker", "host": settings["host"], "worker": settings["worker"]})
        KeptWorker(Link(channel), settings).serve(lambda _: os._exit(0))
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    # JAX's own exit would wait for the other workers.
    os._exit(1)
