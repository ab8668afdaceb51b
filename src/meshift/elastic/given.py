"""A job in a JAX world that someone else started: each process is a worker, and none is replaced.

Process 0 also runs the controller.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import queue
import secrets
import socket
import threading
from collections.abc import Callable
from typing import Any

import jax

from meshift import jax_private
from meshift.elastic import causes, client
from meshift.elastic.folder import Folder
from meshift.elastic.job import Functions, Options, Result, TrainingError
from meshift.elastic.link import Link, Message, next_item
from meshift.elastic.local import LocalCluster
from meshift.elastic.roster import Host, Peer, Roster
from meshift.elastic.session import Session, signals
from meshift.elastic.trainer import Trainer
from meshift.elastic.worker import Worker
from meshift.errors import InputError, MeshiftError
from meshift.transfer import wire

_ARRIVAL_SECONDS = 600
_calls = itertools.count()


class GivenRoster(Roster):
    """Hosts without keepers, which are there from the start."""

    elastic = False

    def __init__(self, log: Callable[..., object], first_number: int) -> None:
        super().__init__(LocalCluster(0), {}, {}, log, first_number)
        self._first = first_number
        self._workers: dict[int, Peer] = {}

    def present(self) -> list[Host]:
        return [self.hosts[number] for number in sorted(self.hosts)]

    def admit(self, hello: Message, channel: wire.Channel) -> None:
        number = self._first + hello["rank"]
        if number in self.hosts:
            return channel.close()
        self.hosts[number], self._workers[number] = Host(number), Peer(number, 0, channel)
        self._log("host_up", host=number, pgid=hello["pgid"], address=hello["address"])
        self.changed.set()

    async def worker(self, host: Host) -> Peer:
        return self._workers[host.number]

    def add_host(self, platform: str) -> Host:
        raise InputError("This job runs in a world that it did not start, and cannot add a host.")

    async def watch(self) -> None:
        await asyncio.Future()

    def close(self, ending: Message) -> None:
        for worker in self._workers.values():
            worker.link.send("end", **ending)
        for worker in self._workers.values():
            worker.link.close(linger=5)


def run_in_given_world(
    functions: Functions,
    options: Options,
    open_folder: Callable[[], Folder],
    on_event: Callable[[Message], object] | None,
) -> Result:
    options = dataclasses.replace(options, hosts=jax.process_count(), devices_per_host=None)
    session = None
    offer: dict[str, Any] = {}
    if jax.process_index() == 0:
        try:
            secret = secrets.token_bytes(32)
            session = Session(options, open_folder(), _own_address(), secret)
            offer = {"address": session.server.address, "secret": secret.hex()}
        except (MeshiftError, OSError) as error:
            offer = {"error": causes.failure_report(error) | {"trace": ""}}
    if jax.process_count() > 1:
        offer = jax_private.exchange(f"elastic/{next(_calls)}", offer, _ARRIVAL_SECONDS)[0]
    if "error" in offer:
        raise causes.raised(offer["error"])

    address, secret = offer["address"], bytes.fromhex(offer["secret"])
    ended: queue.SimpleQueue[Message] = queue.SimpleQueue()
    work = (functions, options, address, secret, ended.put)
    threading.Thread(target=_work, args=work, name="meshift-worker", daemon=True).start()
    if session:
        return session.run(GivenRoster(session.log, session.first_host()), on_event)

    def pass_on(name: str) -> None:
        with contextlib.suppress(MeshiftError):
            client.ask(address, secret, ask="stop", signal=name)

    with signals(pass_on):
        ending = next_item(ended)
    if ending["kind"] == "closed":
        raise TrainingError("Process 0 ended the job, or was lost. See its message.")
    if ending["error"]:
        raise causes.raised(ending["error"])
    return Result({}, ending["mesh"])


def _own_address() -> str:
    host, _, port = (jax_private.coordinator_address() or "").rpartition(":")
    if jax.process_count() == 1 or host in ("localhost", "127.0.0.1"):
        return "127.0.0.1"
    return host.strip("[]") if host and port else socket.gethostname()


def _work(
    functions: Functions, options: Options, address: Any, secret: bytes, on_end: Callable[..., None]
) -> None:
    try:
        channel = wire.connect(address, secret, "process 0", _ARRIVAL_SECONDS)
        here = {"pgid": os.getpgrp(), "address": channel.socket.getsockname()[0]}
        channel.send({"role": "worker", "rank": jax.process_index(), **here})
        link = Link(channel)
    except MeshiftError as error:
        return on_end({"kind": "end", "error": causes.failure_report(error)})
    mesh = options.mesh or "fsdp=1"
    with contextlib.closing(link):
        Worker(link, lambda: Trainer(functions, mesh, options.steps, link.send)).serve(on_end)
