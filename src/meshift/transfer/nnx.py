"""Keeps the sharding annotations of Flax NNX variables true after a move."""

import sys
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from meshift.notation import spec_axes


def annotate(old: Any, new: Any) -> None:
    """Rewrites the annotations in `new`, whose variables must be fresh copies of those in `old`.

    NNX shards a variable's optimizer state by its annotation, and raises if the mesh lacks an
    axis that it names.
    """
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return

    def variables(tree: Any) -> list[Any]:
        nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Variable))
        return [node for node in nodes if isinstance(node, nnx.Variable)]

    for before, after in zip(variables(old), variables(new), strict=True):
        source, target = (getattr(v.get_raw_value(), "sharding", None) for v in (before, after))
        if source == target or not isinstance(target, NamedSharding):
            continue
        metadata = after.get_metadata()
        if metadata.get("mesh") is not None:
            after.set_metadata("mesh", target.mesh)
        for name in ("out_sharding", "optimizer_sharding"):
            if metadata.get(name) is not None:
                ndim = after.get_raw_value().ndim
                after.set_metadata(name, _annotation(metadata[name], source, target, ndim, name))


def _annotation(old: Any, source: Any, target: NamedSharding, ndim: int, name: str) -> Any:
    if isinstance(old, NamedSharding):
        return target
    axes = spec_axes(old, ndim)
    named = {axis for names in axes for axis in names}
    if isinstance(source, NamedSharding) and not named <= set(source.mesh.axis_names):
        # Logical names: the user's rules map them to whatever the mesh is.
        return old
    chosen_apart = name == "optimizer_sharding" and named <= set(target.mesh.axis_names)
    if chosen_apart or axes == spec_axes(target.spec, ndim):
        return old
    entries = (*target.spec, *[None] * (ndim - len(target.spec)))
    return PartitionSpec(*entries) if isinstance(old, PartitionSpec) else entries
