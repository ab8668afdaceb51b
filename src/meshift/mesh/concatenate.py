"""Joins meshes along one axis, and their arrays with them."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from meshift import jax_private
from meshift.errors import InputError, LayoutError, listing
from meshift.mesh import parts
from meshift.mesh.named import is_field
from meshift.mesh.parts import Flat
from meshift.mesh.replicas import differing, spread_first
from meshift.notation import counted, leaf_text, mesh_text, spec_axes

Pieces = tuple[Any, ...]  # One leaf's array in each part.


class _Way(NamedTuple):
    dim: int  # The dimension that grows; -1 for a leaf replicated on the axis.
    sharding: NamedSharding


def concatenate_by_mesh_axis(
    array_trees: Sequence[Any],
    mesh_axis: str,
    *,
    donate: bool = False,
    replicas: Literal["check", "trust", "first"] = "check",
) -> Any:
    """Joins the meshes of several trees along an axis: the inverse of `split_by_mesh_axis`.

    Shards stay where they are. A leaf sharded on the axis grows, and one replicated on it keeps
    its shape. Unless `replicas` is "trust", every process on the joined mesh must make the call.

    Args:
        array_trees: Trees of one structure, each on a mesh of its own. The meshes differ only in
            their devices and in the size of `mesh_axis`.
        mesh_axis: The name of the axis.
        donate: Hands the buffers to the result and deletes the inputs. Otherwise they share the
            buffers: donating or deleting the result later ends the inputs too, and the other
            way round.
        replicas: For leaves replicated on the axis. "check" compares checksums of their bits,
            "trust" does no work, and "first" copies the first part's values over the others'.

    Raises:
        LayoutError: The trees do not fit together, or replicas differ. The inputs are intact.
    """
    if replicas not in ("check", "trust", "first"):
        raise InputError(f'replicas is "check", "trust" or "first", not {replicas!r}.')
    if not isinstance(array_trees, Sequence):
        raise LayoutError(f"Give a list of trees to join, not a {type(array_trees).__name__}.")
    if not array_trees:
        return array_trees
    flats = [parts.flatten(tree, f" of part {n}") for n, tree in enumerate(array_trees)]
    first = flats[0]
    _check_structure(flats, replicas == "check")
    if first.mesh is None:
        return first.treedef.unflatten(first.nodes)
    meshes: list[Any] = [flat.mesh for flat in flats]
    mesh = _joined_mesh(meshes, mesh_axis)
    given = list(zip(*(flat.arrays for flat in flats), strict=True))
    _check_leaves(given, first, mesh, mesh_axis)
    axes = _joined_coordinates(flats, mesh_axis) if first.has_fields else []

    # A tied weight is joined, and donated, once.
    names = list(zip(*(map(id, flat.arrays) for flat in flats), strict=True))
    distinct = dict(zip(names, given, strict=True))
    columns, impls = zip(*map(parts.bare, zip(*distinct.values(), strict=True)), strict=True)
    leaves = list(zip(*columns, strict=True))
    ways = _ways(leaves, mesh, mesh_axis)
    stops = list(itertools.accumulate(part.shape[mesh_axis] for part in meshes))
    copied = [at for at, way in enumerate(ways) if way.dim < 0 and len(flats) > 1]
    if replicas == "check" and copied:
        views = _join([leaves[at] for at in copied], [ways[at] for at in copied], mesh_axis, stops)
        unequal = differing(views, mesh, mesh_axis)
        if unequal.any():
            order = list(distinct)
            found = dict(zip([order[at] for at in copied], unequal.T, strict=True))
            raise _replicas_differ(first, [found.get(name) for name in names], stops, mesh_axis)
    joined = _join(leaves, ways, mesh_axis, stops, donate)
    if replicas == "first":
        for at in copied:
            joined[at] = spread_first(joined[at], mesh_axis, stops[0])
    results = dict(zip(distinct, parts.keyed(joined, impls[0]), strict=True))
    nodes = first.with_arrays([results[name] for name in names])
    if first.has_fields:
        from meshift.mesh import coordinates

        nodes = coordinates.rebuild(first.nodes, nodes, axes)
    return first.treedef.unflatten(nodes)


def _check_structure(flats: Sequence[Flat], compare: bool) -> None:
    first = flats[0]
    for number, flat in enumerate(flats[1:], 1):
        same = flat.treedef == first.treedef and flat.places == first.places
        if same and (first.has_fields or flat.has_fields):
            same = list(map(is_field, first.nodes)) == list(map(is_field, flat.nodes))
        if not same:
            ours, theirs = (_kinds_by_path(each) for each in (first, flat))
            rows = [
                (path, f"{ours.get(path, 'missing')} in part 0,", f"{theirs.get(path, 'missing')}")
                for path in {**ours, **theirs}
                if ours.get(path) != theirs.get(path)
            ]
            headline = f"Part {number} has another structure than part 0"
            raise LayoutError(listing(headline, rows, "Give trees of the same structure."))
        if compare and len(first.places) < len(first.values):
            pairs = zip(first.paths(), first.values, flat.values, strict=True)
            rows = [
                (path, f"{a!r} in part 0,", f"{b!r} in part {number}")
                for path, a, b in pairs
                if not hasattr(a, "shape") and a is not b and a != b
            ]
            if rows:
                mend = 'Make them equal, or pass replicas="first".'
                raise LayoutError(listing("Leaves that are no arrays differ", rows, mend))


def _kinds_by_path(flat: Flat) -> dict[str, str]:
    nodes = [node for node in flat.nodes for _ in jax.tree.leaves(node)]
    kinds = ("array" if isinstance(node, jax.Array) else type(node).__name__ for node in nodes)
    return dict(zip(flat.paths(), kinds, strict=True))


def _joined_mesh(meshes: Sequence[Mesh], axis: str) -> Mesh:
    at = parts.axis_index(meshes[0], axis)
    forms = [(m.axis_names, m.axis_types, {**m.shape, axis: 0}) for m in meshes]
    if any(form != forms[0] for form in forms):
        rows = [
            (f"part {n}", mesh_text(m.shape), ", ".join(kind.name for kind in m.axis_types))
            for n, m in enumerate(meshes)
        ]
        mend = f"Give meshes with the same axes, which differ only in the size of {axis!r}."
        raise LayoutError(listing("The meshes do not join", rows, mend))
    devices = np.concatenate([mesh.devices for mesh in meshes], axis=at)
    if twice := [(repr(d), f"in {n} parts") for d, n in Counter(devices.flat).items() if n > 1]:
        mend = "Move one part to other devices with meshift.reshard."
        raise LayoutError(listing("The meshes overlap", twice, mend))
    return Mesh(devices, meshes[0].axis_names, axis_types=meshes[0].axis_types)


def _lead(shardings: Sequence[Any], axis: str) -> NamedSharding:
    """The first that names the axis: a jitted step may drop an axis of size 1 from a spec."""
    return next((s for s in shardings if parts.sharded_dim(s, axis) >= 0), shardings[0])


def _misfit(pieces: Pieces, axis: str) -> str:
    lead = _lead([piece.sharding for piece in pieces], axis)
    for piece in pieces:
        sizes = piece.sharding.mesh.shape
        specs = (spec_axes(sharding.spec, piece.ndim) for sharding in (lead, piece.sharding))
        ours, theirs = ([[a for a in axes if sizes[a] > 1] for axes in spec] for spec in specs)
        if piece.dtype != pieces[0].dtype:
            return "dtypes differ"
        if piece.ndim == pieces[0].ndim and ours != theirs:
            return "specs differ"
        if piece.sharding.memory_kind != lead.memory_kind:
            return "memory kinds differ"
    shapes = {piece.sharding.shard_shape(piece.shape) for piece in pieces}
    return "shards differ in shape" if len(shapes) > 1 else ""


def _check_leaves(given: Sequence[Pieces], first: Flat, mesh: Mesh, axis: str) -> None:
    columns = ([(x.shape, x.dtype, x.sharding) for x in part] for part in zip(*given, strict=True))
    kinds = dict(zip(zip(*columns, strict=True), given, strict=True))
    if not any(_misfit(pieces, axis) for pieces in kinds.values()):
        return
    paths = first.paths()
    rows = [
        (paths[at], flaw + ":", " and ".join(dict.fromkeys(map(_text, pieces))))
        for at, pieces in zip(first.places, given, strict=True)
        if (flaw := _misfit(pieces, axis))
    ]
    raise LayoutError(
        listing(
            f"{counted(len(rows), 'leaf', 'leaves')} cannot be joined on {mesh_text(mesh.shape)}",
            rows,
            "Give each leaf the same dtype, spec and shard shape in every part.",
        )
    )


def _text(array: Any) -> str:
    return leaf_text(array.shape, array.dtype, array.sharding.spec)


def _joined_coordinates(flats: Sequence[Flat], axis: str) -> list[Any]:
    from meshift.mesh import coordinates

    axes, rows, at = [], [], 0
    for nodes in zip(*(flat.nodes for flat in flats), strict=True):
        try:
            axes.append(coordinates.join(nodes, axis) if is_field(nodes[0]) else None)
        except LayoutError as error:
            rows.append((flats[0].paths()[at], str(error)))
        at += len(jax.tree.leaves(nodes[0]))
    if rows:
        mend = "Tag the parts with matching coordinates."
        raise LayoutError(listing(f"{counted(len(rows), 'Field')} cannot be joined", rows, mend))
    return axes


def _ways(leaves: Sequence[Pieces], mesh: Mesh, axis: str) -> list[_Way]:
    columns = ([x.sharding for x in part] for part in zip(*leaves, strict=True))
    kinds = list(zip(*columns, strict=True))
    leads = {kind: _lead(kind, axis) for kind in set(kinds)}
    ways = {k: _Way(parts.sharded_dim(s, axis), parts.on_mesh(s, mesh)) for k, s in leads.items()}
    return [ways[kind] for kind in kinds]


def _join(
    leaves: Sequence[Pieces],
    ways: Sequence[_Way],
    axis: str,
    stops: list[int],
    donate: bool = False,
) -> list[jax.Array]:
    dims, shardings = zip(*ways, strict=True)
    mesh = shardings[0].mesh
    if parts.is_local(mesh) and jax_private.can_regroup():
        at = mesh.axis_names.index(axis)
        return jax_private.concatenate_natively(
            leaves, dims, mesh.axis_sizes, at, stops, shardings, donate=donate
        )
    joined = []
    for pieces, (dim, sharding) in zip(leaves, ways, strict=True):
        shards = dict(pair for x in pieces for pair in jax_private.local_shards(x).items())
        joined.append(parts.regroup(pieces[0], dim, sharding, axis, shards))
    for arrays in zip(*leaves, strict=True) if donate else ():
        jax_private.disown(arrays)
    return joined


def _replicas_differ(first: Flat, unequal: Sequence[Any], stops: list[int], axis: str) -> Exception:
    paths, rows = first.paths(), []
    for at, indices in zip(first.places, unequal, strict=True):
        if indices is not None and indices.any():
            numbers = sorted(set(np.searchsorted(stops, np.flatnonzero(indices), side="right")))
            which = ", ".join(map(str, numbers))
            rows.append(
                (paths[at], _text(first.values[at]), f"differs from part 0 in part {which}")
            )
    return LayoutError(
        listing(
            f"{counted(len(rows), 'leaf is', 'leaves are')} replicated on {axis!r} but unequal",
            rows,
            f'Pass replicas="first" to keep those of part 0. To keep all, shard a dimension on'
            f" {axis!r}; a jitted step may drop an axis of size 1 unless given out_shardings.",
        )
    )
