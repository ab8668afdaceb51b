"""What a worker does with JAX: one method for each thing that the controller asks."""

import collections
import contextlib
import functools
import importlib
import math
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from meshift import jax_private
from meshift.elastic.form import Form, abstract_mesh
from meshift.elastic.job import Functions, TrainingError
from meshift.elastic.program import Batch, Program
from meshift.elastic.snapshot import Snapshot
from meshift.elastic.store import Store, pull, shard_in
from meshift.mesh.assemble import assemble
from meshift.transfer.memory import carve
from meshift.transfer.reshard import reshard
from meshift.transfer.schedule import schedule


class Trainer:
    """One host's part of the state, and the loop over steps.

    Methods that touch the state run in one thread, in the order asked. `survey`, `export`, `adopt`
    and `saved` may run beside them, and `limit` and `halt` at any time.
    """

    def __init__(
        self, functions: Functions, mesh: str, steps: int, tell: Callable[..., object]
    ) -> None:
        self._functions, self._steps, self._tell = functions, steps, tell
        self._form = Form(functions.init, abstract_mesh(mesh, explicit=functions.explicit))
        self._programs: dict[str, Program] = {}
        self._program: Program
        self._state: list[jax.Array] = []
        self._ahead: dict[int, Batch] = {}
        self._saving: dict[str, Callable[[], None]] = {}
        self._lock = threading.Lock()
        self._next = self._limit = 0

    def _on(self, mesh: str) -> Program:
        if mesh not in self._programs:
            self._programs.setdefault(mesh, Program(self._functions, self._form, mesh))
        return self._programs[mesh]

    def describe(self) -> dict[str, Any]:
        """This host's devices."""
        return {"devices": jax.local_device_count(), "platform": jax.default_backend()}

    def survey(self, mesh: str, step: int | None) -> dict[str, Any]:
        """How the state lies on a mesh. Given a step, also tries its batch and traces the step."""
        if step is None:
            described = abstract_mesh(mesh, explicit=self._functions.explicit)
            shardings, notes = self._form.shardings(self._functions.shardings, described)
        else:
            program = self._on(mesh)
            program.trace(program.batch(min(step, self._steps - 1)))
            shardings, notes = program.shardings, program.notes
        sharded = vars(self._form.sharded(mesh, shardings))
        return {"sharded": sharded, "notes": notes + self._form.warnings()}

    def export(self, mesh: str, step: int) -> bytes:
        return self._on(mesh).export(min(step, self._steps - 1))

    def adopt(self, mesh: str, step: int, blob: bytes) -> bool:
        return self._on(mesh).adopt(blob, min(step, self._steps - 1))

    def _hold(self, program: Program, state: list[jax.Array], step: int) -> None:
        self._program, self._state, self._ahead = program, state, {}
        self._next = self._limit = step
        # CPU collectives allow only 30 s for all to reach the first, so nothing slow may be left.
        if not program.is_idle:
            self._prefetch(step)
        jax.block_until_ready(state)

    def _prefetch(self, step: int) -> None:
        # If it fails, it will again in its turn, once the steps before it are on record.
        with contextlib.suppress(Exception):
            if step < self._steps:
                self._ahead[step] = self._program.batch(step)

    def from_init(self, mesh: str) -> None:
        program = self._on(mesh)
        if program.is_idle:
            state = [_assembled(like, []) for like in program.like]
        else:
            state = program.first_state()
        self._hold(program, state, 0)

    def from_checkpoint(self, mesh: str, step: int, path: str, leaves: dict[str, str]) -> None:
        self._form.check_contents(leaves)
        program = self._on(mesh)
        read = _checkpoints().restore(path, self._form.paths, program.like)
        state = [
            _assembled(like, [np.empty(0, like.dtype)] * len(program.mesh.local_devices))
            if leaf is None
            else leaf
            for leaf, like in zip(read, program.like, strict=True)
        ]
        self._hold(program, state, step)

    def from_snapshot(
        self,
        store: Store,
        reach: Callable[..., Any],
        mesh: str,
        snapshot: dict[str, Any],
        hosts: list[int],
        keepers: dict[str, Any],
    ) -> int:
        """Pulls this host's shards from the keepers. Returns the bytes that came from others."""
        taken, program = Snapshot.read(snapshot), self._on(mesh)
        sharded = self._form.sharded(mesh, program.shardings)
        targets = sharded.layouts(hosts, jax.local_device_count())
        wanted = [
            (at, shard, leaf, target)
            for at, (leaf, target) in enumerate(zip(sharded.leaves, targets, strict=True))
            for shard in target.shards_of.get(store.host, ())
        ]
        buffers = carve([leaf.shard_bytes(target) for _, _, leaf, target in wanted])
        into = {
            (at, shard): shard_in(buffer, leaf, target)
            for (at, shard, leaf, target), buffer in zip(wanted, buffers, strict=True)
        }
        sources = taken.among({int(host) for host in keepers})
        pulled = pull(store, taken, sources, targets, into, functools.partial(reach, keepers))
        places = _local_places(program)
        state = [
            _assembled(like, [into[at, targets[at].shards[place]] for place in places.values()])
            for at, like in enumerate(program.like)
        ]
        self._hold(program, state, taken.step)
        return pulled.bytes_between_hosts

    def snapshot(self, store: Store, snapshot: dict[str, Any]) -> int:
        """Copies this host's shards to its keeper's memory, and returns their bytes."""
        taken, places = Snapshot.read(snapshot), _local_places(self._program)
        shards = {
            (at, taken.own[at].shards[places[device]]): shard
            for at, leaf in enumerate(self._state)
            for device, shard in jax_private.local_shards(leaf).items()
        }
        for shard in shards.values():
            shard.copy_to_host_async()
        return store.write_own(taken, lambda at, number: np.asarray(shards[at, number]))

    def remesh(self, mesh: str, step: int) -> dict[str, int]:
        program, cost = self._on(mesh), {}
        if jax.process_index() == 0:
            plan = schedule(self._program.like, program.shardings)
            cost = {
                "bytes_moved": plan.bytes_moved,
                "bytes_between_hosts": plan.bytes_between_hosts,
            }
        self._hold(program, reshard(self._state, program.shardings, donate=True), step)
        return cost

    def limit(self, until: int) -> None:
        with self._lock:
            self._limit = until

    def halt(self) -> int:
        """Starts no further step, and returns the first that has not been started."""
        with self._lock:
            self._limit = self._next
            return self._next

    def advance(self) -> None:
        """Runs steps up to the limit."""
        program, reports = self._program, jax.process_index() == 0
        # An accelerator is kept one step ahead. On a CPU the call may itself run the step.
        depth = 0 if jax.default_backend() == "cpu" else 1
        running: collections.deque[tuple[int, Any]] = collections.deque()
        last = time.perf_counter()
        while (step := self._claim()) is not None or running:
            if step is not None:
                batch = self._ahead.pop(step, None) or program.batch(step)
                self._state, metrics = program(self._state, batch)
                running.append((step, metrics))
                self._prefetch(step + 1)
            if step is None or len(running) > depth:
                done, metrics = running.popleft()
                values = _floats(metrics)
                if (loss := values.pop("loss")) is None:
                    raise TrainingError(f"The loss of step {done} is {float(metrics['loss'])}.")
                seconds, last = time.perf_counter() - last, time.perf_counter()
                if reports:
                    self._tell("step", step=done, loss=loss, seconds=seconds, metrics=values)
        jax.block_until_ready(self._state)

    def _claim(self) -> int | None:
        with self._lock:
            if self._next >= self._limit:
                return None
            self._next += 1
            return self._next - 1

    def evaluate(self) -> dict[str, float | None]:
        evaluate, mesh = self._functions.evaluate, self._program.mesh
        with jax.set_mesh(mesh):
            return _floats(evaluate(self._form.wrap(self._state), mesh) if evaluate else {})

    def save(self, path: str, name: str) -> dict[str, str]:
        self._saving[name] = _checkpoints().save(path, name, self._form.paths, self._state)
        return self._form.contents()

    def saved(self, name: str) -> None:
        self._saving.pop(name)()

    def finish(self) -> bytes:
        finish = self._functions.finish
        value = finish(self._form.wrap(self._state), self._program.mesh) if finish else None
        if jax.process_index() or value is None:
            return pickle.dumps(None)
        import cloudpickle

        # The calling process must not be made to claim devices.
        host = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, value)
        return bytes(cloudpickle.dumps(host))


def _checkpoints() -> Any:
    """Orbax takes seconds to import, and many workers never need it."""
    return importlib.import_module("meshift.elastic.checkpoint")


def _local_places(program: Program) -> dict[jax.Device, int]:
    local = set(program.mesh.local_devices)
    return {device: at for at, device in enumerate(program.mesh.devices.flat) if device in local}


def _assembled(like: jax.ShapeDtypeStruct, shards: list[np.ndarray]) -> jax.Array:
    """An array from the bytes for each local device, in the mesh's order."""
    sharding, shape = like.sharding, like.sharding.shard_shape(like.shape)
    if not shards:
        return assemble(like.shape, sharding, [], dtype=like.dtype)
    buffers = [shard.view(like.dtype).reshape(shape) for shard in shards]
    return jax_private.adopt(like.shape, like.dtype, sharding, buffers)


def _floats(metrics: Any) -> dict[str, float | None]:
    """Scalars for JSON, which has no NaN or infinity."""
    values = {str(name): float(value) for name, value in metrics.items()}
    return {name: value if math.isfinite(value) else None for name, value in values.items()}
