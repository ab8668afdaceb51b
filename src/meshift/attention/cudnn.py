"""NVIDIA's fused attention, for the calls on which it gives the same result."""

from dataclasses import dataclass

import jax
from jax import Array

from meshift.attention.kernel import Operands
from meshift.attention.masks import Band
from meshift.attention.tiles import Scoring


@dataclass(frozen=True)
class Cudnn:
    """Unlike a Kernel it brings its own derivative, and cannot join a ring."""

    scoring: Scoring

    def attend(self, band: Band, x: Operands) -> Array:
        return jax.nn.dot_product_attention(
            x.q,
            x.k,
            x.v,
            scale=self.scoring.scale,
            is_causal=band.high == 0,
            local_window_size=None if band.low is None else (-band.low, 0),
            implementation="cudnn",
        )

    def obstacles(self, band: Band, x: Operands, ring: bool) -> list[str]:
        """What in this call cuDNN cannot take."""
        masked = band != Band()
        found = {
            f"{x.q.dtype} inputs": x.q.dtype.itemsize != 2,
            "a bias": x.bias is not None,
            "segment_ids": x.query_segments is not None,
            "soft_cap": self.scoring.soft_cap is not None,
            "a window that is not causal": masked and band.high != 0,
            "a mask with unequal lengths": masked and x.lengths[0] != x.lengths[1],
            "a single token": 1 in x.lengths,
            "values of another head size": x.v.shape[3] != x.q.shape[3],
            f"head size {x.q.shape[3]}": x.q.shape[3] % 8 != 0 or x.q.shape[3] > 128,
            "a sharded sequence": ring,
        }
        if obstacles := [name for name, present in found.items() if present]:
            return obstacles
        try:
            # JAX checks the library and the card while it traces.
            plain = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), x)
            jax.eval_shape(lambda x: self.attend(band, x), plain)
        except (RuntimeError, ValueError) as error:
            return [f"this machine ({error})"]
        return []
