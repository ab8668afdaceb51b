"""A worker's part in writing and reading checkpoints. Every process of the world takes part."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from meshift.extras import needs

with needs("elastic"):
    import orbax.checkpoint as ocp

_PATIENCE_SECONDS = 3600


def _nested(paths: Sequence[Sequence[str]], leaves: Sequence[Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, leaf in zip(paths, leaves, strict=True):
        if not leaf.size:
            continue  # Orbax refuses an empty array.
        branch = tree
        for part in path[:-1]:
            branch = branch.setdefault(part, {})
        branch[path[-1]] = leaf
    return tree


def _checkpointer(name: str) -> Any:
    # With the processes listed, Orbax waits at the coordinator and runs no collective, which
    # could cross with the step's.
    options = ocp.options.MultiprocessingOptions(
        active_processes=set(range(jax.process_count())), barrier_sync_key_prefix=name
    )
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=options)
    return ocp.AsyncCheckpointer(handler, _PATIENCE_SECONDS, multiprocessing_options=options)


def save(
    path: str, name: str, paths: Sequence[Sequence[str]], leaves: Sequence[jax.Array]
) -> Callable[[], None]:
    """Starts a checkpoint, after which the leaves may be donated. Returns the wait for its end."""
    checkpointer, savable = _checkpointer(name), [_savable(leaf) for leaf in leaves]
    checkpointer.save(path, args=ocp.args.StandardSave(_nested(paths, savable)))
    return checkpointer.close


def _savable(leaf: Any) -> Any:
    """Orbax refuses an array that one host of many holds alone, but has that host write NumPy's."""
    if jax.process_count() == 1 or any(d.process_index for d in leaf.sharding.device_set):
        return leaf
    return np.zeros(leaf.shape, leaf.dtype) if jax.process_index() else np.asarray(leaf)


def restore(
    path: str, paths: Sequence[Sequence[str]], like: Sequence[jax.ShapeDtypeStruct]
) -> list[jax.Array | None]:
    """The leaves of a checkpoint on any mesh, with None for those that are empty."""
    tree = _checkpointer("restore").restore(
        path, args=ocp.args.StandardRestore(_nested(paths, like))
    )

    def leaf(parts: Sequence[str]) -> Any:
        branch = tree
        for part in parts:
            branch = branch[part]
        return branch

    return [leaf(parts) if one.size else None for parts, one in zip(paths, like, strict=True)]
