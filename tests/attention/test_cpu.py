import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshift.attention import cutter, flash_attention
from tests.attention.dense import (
    arrays,
    assert_matches,
    calls,
    check,
    compiled,
    dense,
    documents,
    with_gradients,
)


@settings(max_examples=8)
@given(calls(), st.booleans())
def test_any_call_equals_the_dense_result(small_tiles, monkeypatch, call, as_if_large):
    monkeypatch.setattr(cutter, "_LARGE", 1 if as_if_large else 99)
    inputs, options = call
    check(inputs, **options)


@pytest.mark.parametrize(
    ("tokens", "heads", "dim", "dtype"), [(4092, 1, 64, np.float32), (700, 3, 80, jnp.bfloat16)]
)
def test_length_that_fills_no_whole_tile_equals_the_dense_result(tokens, heads, dim, dtype):
    check(arrays(1, (tokens, tokens), (heads, 1), dim, dtype=dtype), causal=True)


def test_every_option_at_once_with_the_gradient_of_a_bias_for_each_row(small_tiles):
    inputs = arrays(3, (37, 37), (9, 3), 96, bias=(1, 1, 1, 1))
    check(inputs, causal=True, window=(20, 5), segment_ids=documents(3, 37), soft_cap=4, scale=0.1)


def test_unequal_lengths_align_as_in_jax_nn():
    q, k, v, _, _ = arrays(lengths=(5, 9), dim=128)
    ours = flash_attention(q, k, v, causal=True, window=2)
    theirs = jax.jit(
        lambda *x: jax.nn.dot_product_attention(*x, is_causal=True, local_window_size=2)
    )
    np.testing.assert_allclose(ours, theirs(q, k, v), atol=1e-5)


def test_query_with_every_key_masked_gives_zeros_and_finite_gradients(small_tiles):
    inputs = arrays(lengths=(30, 12), bias=(0, 0, 1, 1))
    inputs[3][..., 3, :] = -np.inf
    out, *gradients = check(inputs, window=(4, 0))
    assert not np.asarray(out)[:, [3, *range(16, 30)]].any()
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_row_that_a_finite_bias_swamps_has_the_gradient_of_a_mean(small_tiles):
    q, k, v, bias, d_out = arrays(1, (20, 20), (1, 1), bias=(0, 0, 1, 1))
    bias[:] = np.finfo(np.float32).min
    out, _, _, dv, _ = compiled(with_gradients(), q, k, v, bias, d_out)(q, k, v, bias, d_out)
    np.testing.assert_allclose(out, np.broadcast_to(v.mean(axis=1), out.shape), atol=1e-6)
    np.testing.assert_allclose(dv, np.broadcast_to(d_out.mean(axis=1), dv.shape), atol=1e-6)


def test_tiles_that_are_fully_masked_are_never_read(small_tiles):
    # A weight of zero would not stop a NaN.
    inputs = arrays(1, (64, 64))
    options = {"causal": True, "window": (16, 0), "segment_ids": np.arange(64)[None] // 32}
    expected = dense(*inputs, **options)
    for x in (inputs[2], inputs[4]):
        x[:, :8] = np.nan
    results = compiled(with_gradients(**options), *inputs)(*inputs)
    for got, want in zip(results, expected, strict=True):
        np.testing.assert_allclose(got[:, 24:], want[:, 24:], atol=1e-5)


def test_temporaries_are_small_and_linear_in_the_length():
    def temporaries(tokens):
        x = jax.ShapeDtypeStruct((1, tokens, 8, 64), np.float32)
        step = compiled(with_gradients(causal=True), x, x, x, None, x)
        return step.memory_analysis().temp_size_in_bytes

    assert temporaries(4096) < 32 * 2**20
    assert temporaries(32768) < 8 * 32 * 2**20


def test_vmap_over_rows_without_a_batch(small_tiles):
    ids = documents(2, 20)

    def mapped(q, k, v, bias, segment_ids, **options):
        def row(q, k, v, bias, ids):
            return flash_attention(q, k, v, bias=bias, segment_ids=ids, **options)

        return jax.vmap(row)(q, k, v, bias, segment_ids)

    check(arrays(lengths=(20, 20), bias=(1, 1, 0, 1)), mapped, causal=True, segment_ids=ids)


def test_scan_of_remat_with_a_traced_scale(small_tiles):
    def layers(q, k, v, bias, scale, **options):
        @jax.checkpoint
        def layer(total, scale):
            return total + flash_attention(q, k, v, bias=bias, scale=scale, **options) / 2, None

        return jax.lax.scan(layer, jnp.zeros_like(q), jnp.full(2, scale))[0]

    check(arrays(lengths=(20, 20), bias=(0, 1, 1, 1)), layers, causal=True, scale=0.5)


def test_float64_keeps_its_precision(small_tiles):
    inputs = arrays(lengths=(20, 20), bias=(0, 1, 1, 1), dtype=np.float64)
    options = {"causal": True, "segment_ids": documents(2, 20).astype(np.int64)}
    with jax.enable_x64(True):
        results = compiled(with_gradients(**options), *inputs)(*inputs)
    assert_matches(results, inputs, **options)


def test_no_keys_give_zeros_and_no_queries_nothing():
    assert flash_attention(*arrays(lengths=(0, 3))[:3]).shape == (2, 0, 4, 8)
    np.testing.assert_array_equal(
        flash_attention(*arrays(lengths=(3, 0))[:3]), np.zeros((2, 3, 4, 8))
    )
