"""Cuts a mesh along one axis, and its arrays with it."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from meshift import jax_private
from meshift.errors import LayoutError
from meshift.mesh import parts


def split_by_mesh_axis(
    arrays: Any,
    mesh_axis: str,
    mesh_axis_indices_or_sections: int | Sequence[int] | None = None,
    *,
    donate: bool = False,
) -> list[Any]:
    """Cuts the mesh along an axis, and returns one tree for each sub-mesh.

    Shards stay where they are and nothing is copied. A leaf sharded on the axis shrinks, and one
    replicated on it keeps its shape. No process waits for another.

    Args:
        arrays: A tree of arrays, all on one mesh. Leaves that are no arrays go into every part.
        mesh_axis: The name of the axis.
        mesh_axis_indices_or_sections: A number of equal parts, or the inner boundaries, or None
            for one part an index.
        donate: Hands the buffers to the parts and deletes the inputs. Otherwise they share the
            buffers: donating or deleting a part later ends the input too, and the other way round.

    Raises:
        LayoutError: The axis or the sections do not fit, or a leaf is not on the mesh.
    """
    flat = parts.flatten(arrays)
    if flat.mesh is None:
        count = len(_stops(mesh_axis_indices_or_sections, None, mesh_axis))
        return [flat.treedef.unflatten(flat.nodes) for _ in range(count)]
    mesh, at = flat.mesh, parts.axis_index(flat.mesh, mesh_axis)
    stops = _stops(mesh_axis_indices_or_sections, mesh.shape[mesh_axis], mesh_axis)
    meshes = [
        Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types)
        for devices in np.split(mesh.devices, stops[:-1], axis=at)
    ]
    if flat.has_fields:
        from meshift.mesh import coordinates

        spans = itertools.pairwise([0, *stops])
        axes = [coordinates.cut(flat.nodes, mesh_axis, range(*span)) for span in spans]

    # A tied weight is split, and donated, once.
    given = flat.arrays
    distinct = {id(array): array for array in given}
    plain, impls = parts.bare(list(distinct.values()))
    pieces = _split(plain, mesh, mesh_axis, stops, meshes)
    if donate:
        jax_private.disown(plain)
    trees = []
    for number, part in enumerate(zip(*pieces, strict=True)):
        results = dict(zip(distinct, parts.keyed(part, impls), strict=True))
        nodes = flat.with_arrays([results[id(array)] for array in given])
        if flat.has_fields:
            nodes = coordinates.rebuild(flat.nodes, nodes, axes[number])
        trees.append(flat.treedef.unflatten(nodes))
    return trees


def _stops(sections: Any, size: int | None, axis: str) -> list[int]:
    """Where each part ends. A tree without arrays has no `size` to check against."""
    if sections is None:
        return list(range(1, (size or 1) + 1))
    try:
        bounds = [operator.index(bound) for bound in np.atleast_1d(sections).tolist()]
    except (TypeError, ValueError):
        raise LayoutError(
            f"Cannot split at {sections!r}. Give a number of parts or a list of boundaries."
        ) from None
    if np.ndim(sections) == 0:
        count = bounds[0]
        size = size or max(count, 1)
        if count < 1 or size % count:
            fits = ", ".join(str(n) for n in range(1, size + 1) if size % n == 0)
            raise LayoutError(
                f"Axis {axis}={size} does not split into {count} equal parts. Ask for one of"
                f" {fits}, or give a list of boundaries."
            )
        return [size // count * (part + 1) for part in range(count)]
    stops = [*bounds, size or max(bounds, default=0) + 1]
    if any(start >= stop for start, stop in itertools.pairwise([0, *stops])):
        raise LayoutError(
            f"Boundaries {bounds} leave a part of axis {axis}={stops[-1]} empty. Give rising"
            f" boundaries above 0 and below {stops[-1]}."
        )
    return stops


def _split(
    arrays: list[Any], mesh: Mesh, axis: str, stops: list[int], meshes: list[Mesh]
) -> list[list[jax.Array]]:
    """The parts of each array."""
    ways = {
        sharding: (parts.sharded_dim(sharding, axis), [parts.on_mesh(sharding, m) for m in meshes])
        for sharding in {array.sharding for array in arrays}
    }
    dims, shardings = zip(*[ways[array.sharding] for array in arrays], strict=True)
    if parts.is_local(mesh) and jax_private.can_regroup():
        cut = mesh.axis_sizes, mesh.axis_names.index(axis), stops
        return jax_private.split_natively(arrays, dims, *cut, shardings)
    pieces = []
    for array, dim, targets in zip(arrays, dims, shardings, strict=True):
        shards = jax_private.local_shards(array)
        pieces.append([parts.regroup(array, dim, target, axis, shards) for target in targets])
    return pieces
