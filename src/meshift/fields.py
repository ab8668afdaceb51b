"""Named axes: operations on coordax Fields that work under jit and on sharded data."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from meshift.errors import LayoutError, listing, suggestion
from meshift.extras import needs
from meshift.notation import counted, leaf_path, spec_axes

with needs("fields"):
    import coordax as cx

__all__ = ["concatenate_field_axis", "ensure_positional_axis_idx", "split_field_axis"]


def split_field_axis(field: cx.Field, axis: str | cx.Coordinate, split_axes: Any) -> Any:
    """Cuts one axis of a Field into consecutive pieces. The other axes keep their sharding.

    Args:
        field: The Field to cut.
        axis: The name of one of its dimensions, or that dimension's coordinate.
        split_axes: A pytree of coordinates, whose sizes add up to that of `axis`. Each takes the
            next piece in flattening order, which for a dict is the order of its sorted keys.
            `cx.Scalar()` takes one element and drops the axis; a coordinate of several
            dimensions reshapes its piece in place.

    Returns:
        `split_axes` with a Field in place of each coordinate.

    Raises:
        LayoutError: The Field lacks the axis, the sizes do not add up, or a name is taken.
    """
    if not cx.is_field(field):
        raise LayoutError(f"Give a coordax Field to split, not a {type(field).__name__}.")
    name = _name(axis)
    if name not in field.named_dims:
        near = suggestion(name, field.named_dims)
        raise LayoutError(f"A Field with dimensions {field.dims} has no axis {name!r}.{near}")
    dim = field.dims.index(name)
    if not isinstance(axis, str) and not _has(field, axis):
        own = field.coordinate.axes[dim]
        raise LayoutError(f"The Field's axis is {own}, not {axis}. Give that, or just its name.")
    paths, coordinates, treedef = _coordinates(split_axes)
    sizes = [math.prod(coordinate.shape) for coordinate in coordinates]
    if sum(sizes) != field.shape[dim]:
        raise LayoutError(
            listing(
                f"The pieces add up to {sum(sizes)}, but axis {name!r} has size {field.shape[dim]}",
                list(zip(paths, map(str, sizes), strict=True)),
                "Give coordinates whose sizes add up to that of the axis.",
            )
        )
    axes = field.coordinate.axes
    others = set(field.named_dims) - {name}
    _refuse(
        "cannot be named",
        [
            (path, f"the Field has another axis called {taken!r}")
            for path, coordinate in zip(paths, coordinates, strict=True)
            for taken in sorted(others.intersection(coordinate.dims))
        ],
        "Give the pieces' dimensions names of their own.",
    )
    data = jax.tree.map(lambda x: _unsharded(x, [dim]), field.data)
    pieces, start = [], 0
    for coordinate, size in zip(coordinates, sizes, strict=True):
        piece = _piece(data, dim, slice(start, start + size), coordinate.shape)
        pieces.append(_field(piece, [*axes[:dim], *coordinate.axes, *axes[dim + 1 :]]))
        start += size
    return treedef.unflatten(pieces)


def concatenate_field_axis(
    fields: Any, axis: str | cx.Coordinate, split_axes: Any, *, position: int | None = None
) -> cx.Field:
    """Joins a pytree of Fields along a new axis: the inverse of `split_field_axis`.

    Args:
        fields: The pieces, in a pytree like `split_axes`.
        axis: The name or the coordinate of the new axis.
        split_axes: For each piece, the coordinate that is flattened into the new axis.
        position: Of the new axis in the result. By default it stands where the first piece with
            dimensions has them, and first if every coordinate is `cx.Scalar()`.

    Raises:
        LayoutError: A piece lacks its coordinate, or the pieces differ in their other axes.
    """
    name = _name(axis)
    paths, coordinates, treedef = _coordinates(split_axes)
    pieces, structure = jax.tree.flatten(fields, is_leaf=cx.is_field)
    if structure != treedef or not pieces or not all(map(cx.is_field, pieces)):
        raise LayoutError(f"Give one Field for each of split_axes, as {treedef}, not {structure}.")
    _refuse(
        "cannot be joined",
        [
            (path, f"its dimensions {piece.dims} lack {part}")
            for path, piece, coordinate in zip(paths, pieces, coordinates, strict=True)
            for part in coordinate.axes
            if not _has(piece, part)
        ],
        "Give the named coordinates that the pieces carry.",
    )
    own = [[p.dims.index(d) for d in c.dims] for p, c in zip(pieces, coordinates, strict=True)]
    rests = [_other_axes(piece, dims) for piece, dims in zip(pieces, own, strict=True)]
    common = {key: coordinate for key, (_, coordinate) in rests[0].items()}
    _refuse(
        "cannot be joined",
        [
            (path, f"its other axes {[c for _, c in rest.values()]} are not those of {paths[0]}")
            for path, rest in zip(paths, rests, strict=True)
            if {key: coordinate for key, (_, coordinate) in rest.items()} != common
        ],
        "Give pieces that differ only in their own coordinates.",
    )
    size = sum(math.prod(coordinate.shape) for coordinate in coordinates)
    new = cx.DummyAxis(name, size) if isinstance(axis, str) else axis
    if new.shape != (size,):
        raise LayoutError(f"The pieces add up to {size}, but {name!r} has size {new.shape[0]}.")
    if name in common:
        raise LayoutError(f"The pieces have another axis called {name!r}. Choose another name.")
    if position is None:
        position = next((min(dims) for dims in own if dims), 0)
    if not -len(common) - 1 <= position <= len(common):
        raise LayoutError(f"The result has no position {position}: its rank is {len(common) + 1}.")
    dim = position % (len(common) + 1)
    data = [
        _flattened(piece.data, dims, [rest[key][0] for key in common], dim)
        for piece, dims, rest in zip(pieces, own, rests, strict=True)
    ]
    axes = list(common.values())
    joined = jax.tree.map(lambda *arrays: _concatenate(arrays, dim), *data)
    return _field(joined, [*axes[:dim], new, *axes[dim:]])


def ensure_positional_axis_idx(pytree: Any, idx: int) -> Any:
    """Returns the tree with exactly one positional axis in every Field, at `idx`.

    A fully named Field gets one of size 1. Leaves that are no Fields are left as they are.

    Args:
        pytree: Any tree.
        idx: The index in the resulting Field; a negative one counts from its end.

    Raises:
        LayoutError: A ValueError that names each Field with several positional axes, or with one
            elsewhere.
    """
    leaves, treedef = jax.tree_util.tree_flatten_with_path(pytree, is_leaf=cx.is_field)
    flaws = [(keys, leaf, _misplaced(leaf, idx)) for keys, leaf in leaves if cx.is_field(leaf)]
    _refuse(
        f"cannot have one positional axis at index {idx}",
        [(leaf_path(keys), f"dims={leaf.dims}", flaw) for keys, leaf, flaw in flaws if flaw],
        "Name the extra axes with tag, or move them with order_as.",
    )

    def ensure(leaf: Any) -> Any:
        if not cx.is_field(leaf) or leaf.positional_shape:
            return leaf
        dim = idx % (leaf.ndim + 1)
        data = jax.tree.map(lambda x: _expanded(x, dim), leaf.data)
        return cx.Field(data, (*leaf.dims[:dim], None, *leaf.dims[dim:]), leaf.axes)

    return jax.tree.unflatten(treedef, [ensure(leaf) for _, leaf in leaves])


def _misplaced(field: cx.Field, idx: int) -> str:
    count = len(field.positional_shape)
    ndim = field.ndim + (count == 0)
    if count > 1:
        return f"has {count} positional axes"
    if not -ndim <= idx < ndim:
        return f"would have only {counted(ndim, 'axis', 'axes')}"
    if count and field.dims[idx] is not None:
        return f"has its positional axis at index {field.dims.index(None)}"
    return ""


def _refuse(problem: str, rows: Sequence[Sequence[str]], mend: str) -> None:
    if rows:
        count = len({row[0] for row in rows})
        raise LayoutError(listing(f"{counted(count, 'Field')} {problem}", rows, mend))


def _name(axis: Any) -> str:
    name = axis.dims[0] if cx.is_coord(axis) and axis.ndim == 1 else axis
    if not isinstance(name, str):
        raise LayoutError(f"axis is a name or a coordinate with one named dimension, not {axis!r}.")
    return name


def _has(field: cx.Field, axis: cx.Coordinate) -> bool:
    if isinstance(axis, cx.DummyAxis):
        return field.named_shape.get(axis.dims[0]) == axis.shape[0]
    return axis in field.coordinate.axes


def _coordinates(split_axes: Any) -> tuple[list[str], list[cx.Coordinate], Any]:
    leaves, treedef = jax.tree_util.tree_flatten_with_path(split_axes, is_leaf=cx.is_coord)
    if rows := [(leaf_path(keys), repr(leaf)) for keys, leaf in leaves if not cx.is_coord(leaf)]:
        mend = "Give coordinates, such as cx.SizedAxis('level', 4) or cx.Scalar()."
        raise LayoutError(listing("split_axes holds values that are no coordinates", rows, mend))
    return [leaf_path(keys) for keys, _ in leaves], [leaf for _, leaf in leaves], treedef


def _other_axes(field: cx.Field, own: Sequence[int]) -> dict[str | int, tuple[int, cx.Coordinate]]:
    """The index and coordinate of each, by name; a positional one by its number among those."""
    return {
        field.dims[:dim].count(None) if name is None else name: (dim, axis)
        for dim, (name, axis) in enumerate(zip(field.dims, field.coordinate.axes, strict=True))
        if dim not in own
    }


def _field(data: Any, axes: Sequence[cx.Coordinate]) -> cx.Field:
    named = {axis.dims[0]: axis for axis in axes if not isinstance(axis, cx.DummyAxis)}
    return cx.Field(data, tuple(axis.dims[0] for axis in axes), named)


def _layout(x: Any) -> tuple[Any, list[Any]]:
    """The mesh and the axes of each dimension, as far as known: under jit, only Explicit ones."""
    if isinstance(x, jax.ShapeDtypeStruct):
        raise LayoutError(
            f"A Field holds the shape {x.shape} but no values. Call this inside jax.eval_shape."
        )
    sharding = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else None
    sharding = sharding or getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return None, [()] * x.ndim
    return sharding.mesh, list(spec_axes(sharding.spec, x.ndim))


def _sharded(x: Any, mesh: Any, axes: Sequence[Any]) -> Any:
    if mesh is None or _layout(x)[1] == list(axes):
        return x
    sharding = NamedSharding(mesh, PartitionSpec(*(names or None for names in axes)))
    if isinstance(x, jax.core.Tracer):
        return jax.sharding.reshard(x, sharding)
    return jax.device_put(x, sharding)


def _unsharded(x: Any, dims: Sequence[int]) -> Any:
    """Pieces need not divide by the mesh, so the axis being cut or joined is gathered."""
    mesh, axes = _layout(x)
    return _sharded(x, mesh, [() if dim in dims else names for dim, names in enumerate(axes)])


def _reshaped(x: Any, start: int, stop: int, sizes: Sequence[int], like: Any = None) -> Any:
    """With `sizes` in place of the unsharded dimensions from `start` to `stop`."""
    mesh, axes = _layout(x if like is None else like)
    shape = (*x.shape[:start], *sizes, *x.shape[stop:])
    axes[start:stop] = [()] * len(sizes)
    if mesh is not None and mesh.are_all_axes_explicit:
        sharding = NamedSharding(mesh, PartitionSpec(*(names or None for names in axes)))
        return jnp.reshape(x, shape, out_sharding=sharding)
    return _sharded(x.reshape(shape), mesh, axes)


def _piece(data: Any, dim: int, span: slice, sizes: Sequence[int]) -> Any:
    index = (*[slice(None)] * dim, span)
    return jax.tree.map(lambda x: _reshaped(x[index], dim, dim + 1, sizes, like=x), data)


def _expanded(x: Any, dim: int) -> Any:
    return _reshaped(x, dim, dim, [1])


def _flattened(data: Any, own: list[int], others: list[int], dim: int) -> Any:
    """With the dimensions `own` made one, at index `dim` among the `others`."""

    def flatten(x: Any) -> Any:
        size = math.prod(x.shape[at] for at in own)
        x = _unsharded(x, own).transpose([*others[:dim], *own, *others[dim:]])
        return _reshaped(x, dim, dim + len(own), [size])

    return jax.tree.map(flatten, data)


def _concatenate(arrays: Sequence[Any], dim: int) -> Any:
    if all(isinstance(x, np.ndarray) for x in arrays):
        return np.concatenate(arrays, dim)
    mesh, axes = max(map(_layout, arrays), key=lambda layout: sum(map(len, layout[1])))
    return _sharded(jnp.concatenate([_sharded(x, mesh, axes) for x in arrays], dim), mesh, axes)
