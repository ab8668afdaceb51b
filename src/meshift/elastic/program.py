"""The user's step on one mesh: traced, compiled, and passed between hosts."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshift.elastic import thunks
from meshift.elastic.form import Form, with_shardings
from meshift.elastic.job import Functions
from meshift.errors import InputError
from meshift.mesh.make import make_mesh
from meshift.notation import mesh_text


class Batch(NamedTuple):
    """A batch on a mesh. Batches of one `signature` share a compiled step."""

    leaves: list[jax.Array]
    tree: Any
    signature: tuple[Any, ...]


class Program:
    """Everything about a job that depends on its mesh."""

    def __init__(self, functions: Functions, form: Form, text: str) -> None:
        self._functions, self._form = functions, form
        # In plain order, so that the controller knows who holds what without asking JAX.
        devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
        self.mesh = make_mesh(text, devices, explicit=functions.explicit)
        self.shardings, self.notes = form.shardings(functions.shardings, self.mesh)
        self.like = with_shardings(form.plain, self.shardings)
        self.is_idle = not self.mesh.local_devices
        self._traced: dict[tuple[Any, ...], Any] = {}
        self._compiled: dict[tuple[Any, ...], Any] = {}
        self._ready: dict[tuple[Any, ...], Any] = {}

    def batch(self, step: int) -> Batch:
        given, tree = jax.tree.flatten(self._functions.batch(step, self.mesh))
        leaves: list[Any] = [_on_mesh(leaf, self.mesh) for leaf in given]
        signature = (str(tree), *((x.shape, x.dtype, x.sharding.spec) for x in leaves))
        return Batch(leaves, tree, signature)

    def __call__(self, state: list[jax.Array], batch: Batch) -> tuple[list[jax.Array], Any]:
        compiled = self._ready.get(batch.signature) or self._compile(batch)
        return compiled(state, batch.leaves)

    def trace(self, batch: Batch) -> Any:
        form, tree = self._form, batch.tree

        def step(state: list[Any], rows: list[Any]) -> tuple[list[Any], dict[str, Any]]:
            result = self._functions.step(form.wrap(state), tree.unflatten(rows))
            if not isinstance(result, tuple) or len(result) != 2:
                raise InputError("step must return two things: the state and the loss.")
            return form.unwrap(result[0], "step"), _metrics(result[1])

        if batch.signature not in self._traced:
            out = (self.shardings, NamedSharding(self.mesh, PartitionSpec()))
            rows = with_shardings(batch.leaves, [leaf.sharding for leaf in batch.leaves])
            with jax.set_mesh(self.mesh):
                jitted = jax.jit(step, donate_argnums=0, out_shardings=out)
                self._traced[batch.signature] = jitted.trace(self.like, rows)
        return self._traced[batch.signature]

    def _compile(self, batch: Batch) -> Any:
        if batch.signature not in self._compiled:
            # By default a GPU compile waits for every other process to compile the same.
            on_gpu = self.mesh.devices.flat[0].platform == "gpu"
            options = {"xla_gpu_shard_autotuning": False} if on_gpu else None
            with jax.set_mesh(self.mesh):
                self._compiled[batch.signature] = self.trace(batch).lower().compile(options)
        return self._compiled[batch.signature]

    def export(self, step: int) -> bytes:
        """The compiled step, for any world with this mesh's devices; empty if it cannot travel."""
        batch = self.batch(step)
        compiled = self._compile(batch)
        try:
            code, *trees = serialize_executable.serialize(compiled)
            if self.mesh.devices.flat[0].platform == "cpu" and jax.__version_info__ < (0, 12, 1):
                code = thunks.ordered(code)
            return pickle.dumps((batch.signature, (code, *trees)))
        except Exception:
            # Such as a step with a host callback. Each host then compiles its own.
            return b""

    def adopt(self, exported: bytes, step: int) -> bool:
        """Readies the step from what `export` gave, and says whether that would load.

        Every host must load the step, the one that compiled it too, or else every host compile
        it: on a CPU a mix of the two can deadlock.
        """
        if not exported or (jax.process_count() == 1 and self._compiled):
            batch = self.batch(step)
            self._ready = {batch.signature: self._compile(batch)}
            return True
        try:
            signature, (code, in_tree, out_tree) = pickle.loads(exported)
            devices = list(self.mesh.devices.flat)
            loaded = serialize_executable.deserialize_and_load(
                code, in_tree, out_tree, execution_devices=devices
            )
        except Exception:
            return False
        self._ready = {signature: loaded}
        self._compiled.clear()
        return True

    def first_state(self) -> list[jax.Array]:
        form, functions = self._form, self._functions
        if functions.load is None:
            with jax.set_mesh(self.mesh):
                init = jax.jit(
                    lambda: form.unwrap(functions.init(), "init"), out_shardings=self.shardings
                )
                return list(init())
        loaded = form.unwrap(functions.load(form.placed(self.shardings)), "load")
        leaves = [_placed(x, like) for x, like in zip(loaded, self.like, strict=True)]
        # The step donates each leaf, so no two may be one array.
        first = {id(leaf): at for at, leaf in enumerate(leaves)}
        return [leaf if first[id(leaf)] == at else leaf.copy() for at, leaf in enumerate(leaves)]


def _placed(leaf: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    if isinstance(leaf, jax.Array) and isinstance(leaf.sharding, NamedSharding):
        if leaf.sharding.is_equivalent_to(like.sharding, leaf.ndim):
            return leaf
        if not leaf.is_fully_addressable:
            return jax.jit(lambda x: x, out_shardings=like.sharding)(leaf)
    whole = np.asarray(leaf, like.dtype)
    return jax.make_array_from_callback(whole.shape, like.sharding, whole.__getitem__)


def _on_mesh(leaf: Any, mesh: Mesh) -> jax.Array:
    if isinstance(leaf, jax.Array):
        if getattr(leaf.sharding, "mesh", None) == mesh:
            return leaf
        if not leaf.is_fully_addressable:
            raise InputError(f"batch gave an array that is not on mesh {mesh_text(mesh.shape)}.")
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            like = jax.ShapeDtypeStruct(
                (), np.uint32, sharding=NamedSharding(mesh, PartitionSpec())
            )
            data = _placed(jax.random.key_data(leaf), like)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    whole = np.asarray(leaf)
    rows, axes = whole.shape[0] if whole.ndim else 0, []
    for axis in ("data", "fsdp"):
        if rows and axis in mesh.shape and rows % mesh.shape[axis] == 0:
            rows //= mesh.shape[axis]
            axes.append(axis)
    sharding = NamedSharding(mesh, PartitionSpec(tuple(axes)) if axes else PartitionSpec())
    return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)


def _metrics(given: Any) -> dict[str, Any]:
    metrics = dict(given) if isinstance(given, Mapping) else {"loss": given}
    if "loss" not in metrics:
        raise InputError(f"step gave the metrics {list(metrics)}, and none is 'loss'.")
    if wide := [name for name, value in metrics.items() if np.ndim(value)]:
        raise InputError(f"step must give scalars, and these are not: {', '.join(wide)}.")
    return metrics
