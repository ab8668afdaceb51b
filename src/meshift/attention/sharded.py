"""Finds how a call is sharded, and runs it shard by shard."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshift.attention.kernel import Operands
from meshift.errors import LayoutError, suggestion

Axes = tuple[str, ...]

_TOKEN_AXES = ("seq", "sequence", "context")
_HEAD_AXES = ("tensor", "model", "heads")


@dataclass(frozen=True)
class Split:
    """The mesh axes that divide the batch, the tokens and the heads."""

    mesh: Mesh | AbstractMesh
    batch: Axes
    tokens: Axes
    heads: Axes
    guessed: bool = False

    def ways(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)


def find_mesh(x: Operands, mesh: Mesh | AbstractMesh | None) -> Mesh | AbstractMesh | None:
    """The mesh given, or that of the operands, or that of the context."""
    context = jax.sharding.get_abstract_mesh()
    if context.manual_axes:
        return context
    if mesh is not None:
        return mesh
    meshes = [_sharding(operand).mesh for operand in jax.tree.leaves(x)]
    return next((found for found in (*meshes, context) if not found.empty), None)


def find_split(x: Operands, mesh: Mesh | AbstractMesh | None, spec: P | None) -> Split | None:
    """How to divide the call; None if there is nothing to divide it over."""
    if mesh is None:
        if spec is not None and any(_entries(spec)):
            raise LayoutError(
                f"spec={spec} names mesh axes, but q, k and v are on no mesh."
                " Pass mesh= too, or call within jax.set_mesh."
            )
        return None
    if spec is not None:
        _check(spec, mesh)
    free = [axis for axis in mesh.axis_names if axis not in mesh.manual_axes]
    if all(mesh.shape[axis] == 1 for axis in free) and not mesh.explicit_axes:
        return None
    if spec is None:
        of_q, of_k = (_entries(_sharding(operand).spec) for operand in x[:2])
        taken = {axis for axes in of_q[:3] for axis in axes}
        wanted = [
            a or tuple(n for n in b if n not in taken) for a, b in zip(of_q, of_k, strict=True)
        ]
    else:
        wanted = _entries(spec)
    hidden: list[str] = []
    if spec is None and isinstance(x.q, jax.core.Tracer):
        used = {axis for axes in wanted for axis in axes}
        hidden = [a for a in mesh.auto_axes if mesh.shape[a] > 1 and a not in used]
    tokens = (*wanted[1], *(a for a in hidden if a in _TOKEN_AXES))
    others = [a for a in hidden if a not in _TOKEN_AXES]
    batch = _dividing(x.q.shape[0], [*wanted[0], *(a for a in others if a not in _HEAD_AXES)], mesh)
    heads = _dividing(x.q.shape[2], [*wanted[2], *(a for a in others if a not in batch)], mesh)
    return Split(mesh, batch, tokens, heads, guessed=bool(hidden) and not mesh.explicit_axes)


def run(split: Split, body: Callable[[Operands], Array], x: Operands, plain: bool) -> Array:
    """Maps `body`, which is `plain` JAX or a custom kernel, over shards.

    Tokens are padded to divide; the caller's band hides those keys.
    """
    mesh, queries, like_q = split.mesh, x.q.shape[1], jax.typeof(x.q).sharding.spec
    batch, tokens, heads = (axes or None for axes in (split.batch, split.tokens, split.heads))
    group = x.q.shape[2] // x.k.shape[2]
    whole_keys = x.k.shape[2] % split.ways(split.heads) != 0
    of_q, of_k = P(batch, tokens, heads), P(batch, tokens, None if whole_keys else heads)
    of_bias = of_segments = None
    if x.bias is not None:
        pairs = zip(x.bias.shape, (batch, heads, tokens), strict=False)
        of_bias = P(*(axes if size > 1 else None for size, axes in pairs))
    if x.query_segments is not None:
        of_segments = P(batch, tokens)
    specs: Any = (of_q, of_k, of_k, of_bias, of_segments, of_segments)
    specs = Operands(*specs)

    def shard(x: Operands) -> Array:
        if whole_keys:
            count = x.q.shape[2]
            firsts = np.arange(0, count, math.gcd(count, group), dtype=np.int32)
            own = (lax.axis_index(split.heads) * count + firsts) // group
            k, v = (jnp.take(a, own, 2, mode="clip") for a in (x.k, x.v))
            x = x._replace(k=k, v=v)
        return body(x)

    ways = split.ways(split.tokens)
    if uneven := any(length % ways for length in x.lengths):
        x = jax.tree.map(lambda a, spec: _paddable(a, spec, split), x, specs).padded((ways, ways))
    x = jax.tree.map(lambda a, spec: _typed(a, spec, mesh), x, specs)
    if plain and mesh.are_all_axes_explicit and not (batch or tokens or heads):
        # vmap may have taken every axis, and shard_map needs one.
        out = jax.sharding.auto_axes(body, out_sharding=NamedSharding(mesh, P()))(x)
    else:
        # None named means all that vmap has not taken.
        free = set(mesh.axis_names) - set(mesh.manual_axes) if mesh.manual_axes else set()
        # Checking spares sums over replicated axes, but only plain JAX takes part in it.
        out = jax.shard_map(
            shard, mesh=mesh, in_specs=(specs,), out_specs=of_q, axis_names=free, check_vma=plain
        )(x)
    if uneven and out.shape[1] != queries:
        out = _typed(out, P(batch, None, heads), mesh)[:, :queries]
    return _typed(out, P(*like_q[:3]), mesh) if any(like_q) else out


def _paddable(x: Array, spec: P, split: Split) -> Array:
    """Explicit axes refuse to pad a dimension that they shard."""
    ways = split.ways(split.tokens)
    entries = zip(x.shape, _entries(jax.typeof(x).sharding.spec), strict=False)
    kept = (
        None if size % ways and set(axes) & set(split.tokens) else axes or None
        for size, axes in entries
    )
    return _typed(x, P(*kept), split.mesh)


def _typed(x: Array, spec: P, mesh: Mesh | AbstractMesh) -> Array:
    """Gives `x` the Explicit part of a spec; Auto axes follow by themselves."""
    if not mesh.explicit_axes:
        return x
    entries = [tuple(a for a in axes if a in mesh.explicit_axes) or None for axes in _entries(spec)]
    return jax.sharding.reshard(x, NamedSharding(mesh, P(*entries[: x.ndim])))


def _sharding(x: Array) -> NamedSharding:
    if not isinstance(x, jax.core.Tracer) and isinstance(x.sharding, NamedSharding):
        return x.sharding
    return jax.typeof(x).sharding


def _entries(spec: P) -> list[Axes]:
    """The axes of each of four dimensions."""
    entries = [(e,) if isinstance(e, str) else e if isinstance(e, tuple) else () for e in spec]
    return entries + [()] * (4 - len(entries))


def _dividing(size: int, axes: list[str], mesh: Mesh | AbstractMesh) -> Axes:
    """Those of the axes, taken in order, that divide a dimension together."""
    kept = []
    for axis in axes:
        if size % mesh.shape[axis] == 0:
            size //= mesh.shape[axis]
            kept.append(axis)
    return tuple(kept)


def _check(spec: P, mesh: Mesh | AbstractMesh) -> None:
    entries = _entries(spec)
    named = [axis for axes in entries for axis in axes]
    faults = []
    if len(entries) > 4 or entries[3]:
        faults.append("It may shard only the first three of [batch, tokens, heads, dim].")
    for axis in dict.fromkeys(named):
        if axis not in mesh.axis_names:
            known = ", ".join(mesh.axis_names)
            faults.append(
                f"The mesh has {known}, but no {axis!r}.{suggestion(axis, mesh.axis_names)}"
            )
        elif axis in mesh.manual_axes:
            faults.append(f"An enclosing shard_map already splits {axis!r}: call outside it.")
        elif named.count(axis) > 1:
            faults.append(f"It names {axis!r} more than once.")
    if faults:
        raise LayoutError("\n  ".join([f"flash_attention cannot use spec={spec}.", *faults]))
