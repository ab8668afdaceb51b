import collections
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

from meshift import make_mesh
from meshift.attention import flash_attention, tiles
from meshift.attention.cpu import Blockwise
from meshift.attention.masks import Band
from meshift.attention.ring import Ring
from tests.attention.dense import arrays, calls, check, compiled, mask_of
from tests.attention.test_masks import live_tiles


@settings(max_examples=3)
@given(calls(longest=70), st.sampled_from([3, 2, 4]))
def test_any_call_equals_the_dense_result(small_tiles, call, size):
    inputs, options = call
    check(inputs, **options, mesh=make_mesh(f"seq={size}"), spec=P(None, "seq"))


@settings(max_examples=100)
@given(
    st.integers(2, 6),
    st.tuples(*[st.integers(1, 30)] * 2),
    st.tuples(*[st.none() | st.integers(0, 100)] * 2),
)
def test_window_is_measured_in_true_positions(size, lengths, window):
    kernel = Blockwise(tiles.Scoring(1.0), 4)
    band = Band(None if window[0] is None else -window[0], window[1])
    ring = Ring.fastest(kernel, ("seq",), size, lengths, band)
    mask = mask_of(size * lengths[0], size * lengths[1], window=window)[0, 0]
    work, met = ring.work(band), {hop % size for hop in ring.hops}
    assert len(met) == len(ring.hops)
    for device, source in np.ndindex(size, size):
        rows, columns = (
            slice(d, None, size) if ring.striped else slice(d * n, (d + 1) * n)
            for d, n in zip((device, source), lengths, strict=True)
        )
        live = live_tiles(mask[rows, columns], kernel.tile_size(lengths)).sum()
        assert live <= work[device, source]
        assert not live or (device - source) % size in met


@pytest.mark.parametrize("size", [2, 3, 4, 8])
@pytest.mark.parametrize("tokens", [1024, 4092, 16384])
def test_causal_ring_is_balanced_at_real_lengths(tokens, size):
    shard, band = -(-tokens // size), Band(high=0).padded(tokens, size)
    ring = Ring.fastest(Blockwise(tiles.Scoring(1.0)), ("seq",), size, (shard, shard), band)
    work = ring.work(band).sum(axis=1)
    assert work.max() <= 1.1 * work.mean()


def test_devices_compute_equally_few_tiles(monkeypatch):
    counts, absorb = collections.Counter(), tiles.absorb

    def counting(*arguments):
        jax.debug.callback(lambda device: counts.update([int(device)]), jax.lax.axis_index("seq"))
        return absorb(*arguments)

    @dataclass(frozen=True)
    class NeverTracedBefore(Blockwise):
        pass

    monkeypatch.setattr(tiles, "absorb", counting)
    monkeypatch.setattr(Blockwise, "tuned", lambda scoring, *_: NeverTracedBefore(scoring, 8))
    inputs, mesh = arrays(1, (256, 256), (1, 1))[:3], make_mesh("seq=4")
    step = compiled(
        lambda *x: flash_attention(*x, causal=True, mesh=mesh, spec=P(None, "seq")), *inputs
    )
    step(*inputs).block_until_ready()
    jax.effects_barrier()
    # Of its 256 tiles, the last of four contiguous shards would compute 228.
    assert counts == dict.fromkeys(range(4), 144)
