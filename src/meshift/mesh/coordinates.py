"""Keeps the coordinates of coordax Fields true when a mesh axis shrinks or grows under them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import coordax as cx
import jax
import numpy as np

from meshift.errors import LayoutError
from meshift.notation import spec_axes

Axes = dict[str, cx.Coordinate]


@jax.tree_util.register_static
@dataclass(frozen=True)
class AxisPart(cx.Coordinate):
    """Some positions of a coordinate of the user's own class, kept so that a join restores it."""

    whole: cx.Coordinate
    positions: tuple[int, ...]

    @property
    def dims(self) -> tuple[str | None, ...]:
        return self.whole.dims

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.positions),)

    @property
    def fields(self) -> dict[str, cx.Field]:
        return {
            name: cx.field(ticks.data[np.array(self.positions)], self)
            for name, ticks in self.whole.fields.items()
            if ticks.dims == self.dims
        }


def cut(nodes: Sequence[Any], mesh_axis: str, span: range) -> list[Axes | None]:
    """For each Field among `nodes`, its coordinates on those indices of the mesh axis."""
    return [_cut(node, mesh_axis, span) if cx.is_field(node) else None for node in nodes]


def join(fields: Sequence[cx.Field], mesh_axis: str) -> Axes:
    """The coordinates of the Field that these make; a LayoutError says why there is none."""
    lead = next((field for field in fields if _positions(field, mesh_axis)[0]), fields[0])
    name = _positions(lead, mesh_axis)[0]
    others = [{dim: axis for dim, axis in field.axes.items() if dim != name} for field in fields]
    if any(field.dims != lead.dims for field in fields):
        raise LayoutError("its dimensions have other names in another part")
    if any(axes != others[0] for axes in others):
        raise LayoutError("its coordinates differ where the axis does not shard it")
    axes = [field.axes.get(name) for field in fields]
    if name is None or all(axis is None for axis in axes):
        return others[0]
    outer = _positions(lead, mesh_axis)[1].shape[0]

    def interleaved(values: Sequence[Any]) -> np.ndarray:
        return np.concatenate([np.reshape(v, (outer, -1)) for v in values], axis=1).ravel()

    kinds = set(map(type, axes))
    if kinds == {cx.SizedAxis}:
        whole = cx.SizedAxis(name, sum(axis.size for axis in axes))
    elif kinds == {AxisPart} and all(axis.whole == axes[0].whole for axis in axes):
        whole = _part(axes[0].whole, interleaved([axis.positions for axis in axes]))
    elif all(axis is not None and name in axis.fields for axis in axes):
        whole = cx.LabeledAxis(name, interleaved([axis.fields[name].data for axis in axes]))
    elif len(axes) == 1:
        whole = axes[0]
    else:
        raise LayoutError(f"its coordinates for {name!r} are of kinds that do not join")
    return {**others[0], name: whole}


def rebuild(nodes: Sequence[Any], values: Sequence[Any], axes: Sequence[Axes | None]) -> list[Any]:
    """`nodes` with new `values` for their leaves, and new `axes` for the Fields among them."""
    rebuilt, left = [], iter(values)
    for node, own in zip(nodes, axes, strict=True):
        if own is None:
            rebuilt.append(next(left))
        else:
            data = jax.tree.map(lambda _: next(left), node.data)
            rebuilt.append(cx.Field(data, node.dims, own))
    return rebuilt


def _positions(field: cx.Field, mesh_axis: str) -> tuple[str | None, np.ndarray]:
    """The dimension that the axis shards, and its positions as [outer axes, the axis, the rest]."""
    sharding = jax.tree.leaves(field)[0].sharding
    for dim, axes in enumerate(spec_axes(sharding.spec, field.ndim)):
        if mesh_axis in axes:
            sizes = [sharding.mesh.shape[axis] for axis in axes[: axes.index(mesh_axis) + 1]]
            shape = (math.prod(sizes[:-1]), sizes[-1], field.shape[dim] // math.prod(sizes))
            return field.dims[dim], np.arange(field.shape[dim]).reshape(shape)
    return None, np.arange(0)


def _cut(field: cx.Field, mesh_axis: str, span: range) -> Axes:
    name, positions = _positions(field, mesh_axis)
    if name not in field.axes:
        return dict(field.axes)
    return {**field.axes, name: _part(field.axes[name], positions[:, span].ravel())}


def _part(axis: cx.Coordinate, positions: np.ndarray) -> cx.Coordinate:
    if np.array_equal(positions, np.arange(axis.shape[0])):
        return axis
    if type(axis) is cx.SizedAxis:
        return cx.SizedAxis(axis.name, len(positions))
    if type(axis) is cx.LabeledAxis:
        return cx.LabeledAxis(axis.name, axis.ticks[positions])
    if isinstance(axis, AxisPart):
        return _part(axis.whole, np.array(axis.positions)[positions])
    return AxisPart(axis, tuple(positions.tolist()))
