"""The Pallas back end for GPUs, through Triton: a program for each tile, with a loop inside."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jax.typing import DTypeLike

from meshift.attention.kernel import (
    DIMENSIONS,
    Attended,
    Cotangent,
    Gradients,
    Operands,
    attended_shapes,
    gradient_shapes,
    pad,
    trimmed,
)
from meshift.attention.masks import Band
from meshift.attention.sweeps import Place, Sums, Sweep, Swept, Tiles

_LAUNCH = pltriton.CompilerParams(num_warps=4, num_stages=2)


@dataclass(frozen=True)
class Gpu(Swept):
    @staticmethod
    def tile_for(x: Operands) -> int:
        """Keeps a tile of keys within 16 KiB, so that every stage fits in shared memory."""
        row = _width(max(x.q.shape[3], x.v.shape[3])) * x.q.dtype.itemsize
        return min(64, 16384 // row)

    def tile_size(self, lengths: tuple[int, int]) -> tuple[int, int]:
        return min(self.tile, _width(lengths[0])), min(self.tile, _width(lengths[1]))

    def forward(self, x: Operands, band: Band, dtype: DTypeLike) -> Attended:
        return trimmed(super().forward(_widened(x), band, dtype), attended_shapes(x))

    def backward(
        self, x: Operands, band: Band, cotangent: Cotangent, dtype: DTypeLike, of_bias: bool
    ) -> Gradients:
        cotangent = cotangent._replace(d_out=_wide(cotangent.d_out))
        gradients = super().backward(_widened(x), band, cotangent, dtype, of_bias)
        return trimmed(gradients, gradient_shapes(x))

    def run(self, sweep: Sweep) -> Sequence[Array]:
        return pl.pallas_call(
            functools.partial(_kernel, sweep),
            out_shape=list(sweep.outputs.values()),
            # CUDA's first axis is the fastest and the only long one: tiles of a head go together.
            grid=sweep.grid[::-1],
            compiler_params=None if self.interpret else _LAUNCH,
            interpret=self.interpreter,
            name=sweep.name,
        )(sweep.table, *sweep.inputs.values())


def _kernel(sweep: Sweep, table: Any, *refs: Any) -> None:
    inputs = dict(zip(sweep.inputs, refs, strict=False))
    point = [pl.program_id(axis) for axis in reversed(range(len(sweep.grid)))]
    first = sweep.place(table, point, np.int32(0))
    fixed = [name for name in inputs if set(DIMENSIONS[name]) <= set(sweep.fixed)]

    def load(names: list[str], at: Place) -> Tiles:
        loaded = {}
        for name in names:
            tile = inputs[name][_index(sweep, name, inputs[name].shape, at)]
            if tile.ndim == 1:
                tile = tile[:, None] if "Q" in DIMENSIONS[name] else tile[None, :]
            loaded[name] = tile
        return loaded

    resident = load(fixed, first)

    def step(n: Array, sums: Sums) -> Sums:
        at = sweep.place(table, point, n)
        return sweep.fold(
            table, at, resident | load([a for a in inputs if a not in fixed], at), sums
        )

    results = sweep.finish(
        lax.fori_loop(np.int32(0), sweep.steps(table, point), step, sweep.start())
    )
    for name, ref, tile in zip(sweep.outputs, refs[len(inputs) :], results, strict=True):
        # Triton squeezes a column only by reducing it.
        value = tile.max(axis=1) if DIMENSIONS[name] == "bhQ" else tile
        ref[_index(sweep, name, ref.shape, first)] = value.astype(ref.dtype)


def _index(sweep: Sweep, name: str, shape: tuple[int, ...], at: Place) -> tuple[Any, ...]:
    tile = dict(zip("QK", sweep.size, strict=True))

    def along(letter: str, length: int) -> Any:
        if letter in "bhg":
            return getattr(at, letter) if length > 1 else 0
        if letter == "d" or length == 1:
            return slice(None)
        return pl.ds(pl.multiple_of(getattr(at, letter) * tile[letter], tile[letter]), tile[letter])

    return tuple(map(along, DIMENSIONS[name], shape))


def _width(length: int) -> int:
    """Triton's arrays are powers of two, and its products at least 16 wide."""
    return max(16, pl.next_power_of_2(length))


def _wide(x: Array) -> Array:
    return pad(x, 3, _width(x.shape[3]))


def _widened(x: Operands) -> Operands:
    return x._replace(q=_wide(x.q), k=_wide(x.k), v=_wide(x.v))
