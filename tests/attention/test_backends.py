import contextlib
import functools
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh
from jax.sharding import PartitionSpec as P

from meshift import make_mesh
from meshift.attention import backends, flash_attention, gpu, tpu
from meshift.errors import InputError
from tests.attention.dense import arrays, check, documents, with_gradients
from tests.worlds import run_world

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")

CARDS = {"tpu": "TPU v5 lite", "gpu": "NVIDIA H100 80GB HBM3"}
KERNEL = {
    "tpu": "@tpu_custom_call",
    "gpu": "@__gpu$xla.gpu.triton" if backends.has_triton() else "@mosaic_gpu",
}


@contextlib.contextmanager
def pretending(platform, ring=1):
    device = AbstractDevice(CARDS[platform], 1, platform)
    with use_abstract_mesh(
        AbstractMesh((ring,), ("seq",), (AxisType.Auto,), abstract_device=device)
    ):
        yield


def lowered(platform, inputs, ring=1, **options):
    with pretending(platform, ring):
        traced = jax.jit(with_gradients(**options)).trace(*inputs)
        return traced.lower(lowering_platforms=(platform.replace("gpu", "cuda"),)).as_text()


def calls_pallas(platform, dtype=np.float32, **options):
    with pretending(platform):
        traced = jax.make_jaxpr(functools.partial(flash_attention, **options))
        return bool(re.search("pallas_call|mpmd_map", str(traced(*arrays(dtype=dtype)[:3]))))


@pytest.fixture
def tpu_tiles_of_128(monkeypatch):
    monkeypatch.setattr(tpu, "Tpu", functools.partial(tpu.Tpu, tile=128))


@pytest.mark.parametrize("backend", CARDS)
def test_interpreted_kernels_take_every_option_on_192_tokens(backend, tpu_tiles_of_128):
    inputs = arrays(1, (192, 192), (2, 1), 24, bias=(0, 1, 1, 1))
    options = {"window": (70, 9), "segment_ids": documents(1, 192, count=2), "soft_cap": 3.0}
    check(inputs, causal=True, **options, backend=backend, interpret=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", CARDS)
def test_interpreted_kernels_take_bfloat16_and_queries_beyond_every_key(backend, tpu_tiles_of_128):
    inputs = arrays(1, (300, 70), (2, 2), (80, 96), bias=(0, 0, 0, 1), dtype=jnp.bfloat16)
    check(inputs, window=(20, 30), backend=backend, interpret=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", CARDS)
def test_interpreted_kernels_join_a_ring(backend, tpu_tiles_of_128):
    options = {"causal": True, "mesh": make_mesh("seq=2"), "spec": P(None, "seq")}
    check(arrays(1, (271, 271), (1, 1)), **options, backend=backend, interpret=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", CARDS)
def test_interpreted_kernels_take_wide_heads_and_a_bias_of_one_number_a_shard(backend):
    options = {"causal": True, "mesh": make_mesh("seq=2"), "spec": P(None, "seq")}
    inputs = arrays(1, (2, 2), (1, 1), 128, bias=(0, 0, 1, 1))
    check(inputs, **options, backend=backend, interpret=True)


def error_of_reading_one_tile_too_far():
    index = gpu.index
    gpu.index = lambda sweep, name, shape, at: index(sweep, name, shape, at._replace(K=at.K + 1))
    # With a bias, since for Mosaic's copies of keys a read past the end is legal, and gives zeros.
    *qkv, bias, _ = arrays(1, (3, 17), (1, 1), bias=(0, 0, 1, 1))
    with pytest.raises(Exception) as caught:
        flash_attention(*qkv, bias=bias, backend="gpu", interpret=True).tolist()
    return str(caught.value)


@pytest.mark.slow
def test_interpreter_catches_a_read_out_of_bounds():
    # In a process of its own, as a failed callback poisons those that follow.
    assert "Out-of-bounds read" in run_world(error_of_reading_one_tile_too_far, processes=1)[0]


@pytest.mark.parametrize("platform", CARDS)
@pytest.mark.parametrize(
    ("dim", "dtype", "bias", "ring"),
    [(80, jnp.bfloat16, (1, 1, 1, 1), 3), (128, np.float32, (1, 0, 0, 1), 1)],
)
def test_auto_lowers_to_four_pallas_kernels(platform, dim, dtype, bias, ring):
    inputs = arrays(2, (700, 700), (4, 2), dim, bias, dtype)
    options = {"window": (600, 0), "segment_ids": documents(2, 700), "soft_cap": 30.0}
    text = lowered(platform, inputs, ring, causal=True, **options)
    assert text.count(KERNEL[platform]) == 4
    assert ("collective_permute" in text) == (ring > 1)
    assert "stablehlo.dot_general" not in text


@pytest.mark.slow
@pytest.mark.parametrize("platform", CARDS)
@pytest.mark.parametrize(
    ("lengths", "dim", "bias", "dtype"),
    [
        ((1, 4092), 64, (0, 1, 1, 1), np.float32),
        ((300, 1), 96, (0, 0, 1, 0), np.float32),
        ((32, 32), 256, (0, 0, 0, 0), np.float32 if backends.has_triton() else jnp.bfloat16),
    ],
)
def test_odd_shapes_lower(platform, lengths, dim, bias, dtype):
    text = lowered(platform, arrays(1, lengths, (2, 1), dim, bias, dtype), backend=platform)
    # A bias that is the same for all keys has no gradient to compute.
    assert text.count(KERNEL[platform]) == 3 + bias[3]


@pytest.fixture
def cudnn_calls(monkeypatch):
    """Stands XLA's form of jax.nn's attention in for cuDNN, and lists the calls."""
    calls, real = [], jax.nn.dot_product_attention

    def stand_in(*arrays, implementation, **options):
        calls.append(implementation)
        return real(*arrays, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    return calls


def test_cudnn_gets_the_mask_and_the_scale(cudnn_calls):
    check(arrays(dtype=jnp.bfloat16), causal=True, window=(7, 3), scale=0.2, backend="cudnn")
    assert set(cudnn_calls) == {"cudnn"}


@pytest.mark.parametrize(
    ("platform", "dtype", "options", "expected"),
    [
        ("gpu", jnp.bfloat16, {"causal": True}, "cudnn"),
        ("gpu", jnp.bfloat16, {"window": (3, 3)}, "pallas"),
        ("gpu", np.float32, {}, "pallas"),
        ("tpu", jnp.bfloat16, {}, "pallas"),
        ("tpu", np.float16, {}, "plain"),
    ],
)
def test_auto_picks_the_fastest_that_supports_the_call(
    cudnn_calls, platform, dtype, options, expected
):
    pallas = calls_pallas(platform, dtype, **options)
    assert (pallas, bool(cudnn_calls)) == (expected == "pallas", expected == "cudnn")


def test_auto_passes_over_a_cudnn_that_is_not_installed():
    assert calls_pallas("gpu", jnp.bfloat16)


@pytest.mark.parametrize(
    ("card", "with_triton", "with_mosaic"),
    [("7.5", False, False), ("8.0", True, False), ("9.0", True, True), ("10.0", True, False)],
)
def test_auto_passes_over_a_kernel_that_the_card_cannot_run(
    monkeypatch, card, with_triton, with_mosaic
):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(compute_capability=card)])
    assert calls_pallas("gpu") == (with_triton if backends.has_triton() else with_mosaic)


@pytest.mark.parametrize(
    ("backend", "inputs", "options", "message"),
    [
        ("tpu", {}, {}, "cannot run on arrays that are on a CPU"),
        ("gpu", {}, {}, "interpret=True"),
        ("tpu", {"dtype": np.float16}, {}, "does not support float16"),
        ("gpu", {"dim": 320}, {}, "head size 320"),
        ("cudnn", {}, {"soft_cap": 1.0}, "float32 inputs, soft_cap"),
        ("cudnn", {"dtype": jnp.bfloat16}, {}, "this machine"),
    ],
)
def test_back_end_asked_for_by_name_never_falls_back(backend, inputs, options, message):
    with pytest.raises(InputError, match=message):
        flash_attention(*arrays(**inputs)[:3], backend=backend, **options)


@pytest.mark.parametrize("backend", CARDS)
def test_traced_back_end_never_falls_back_either(backend):
    with pytest.raises(ValueError, match="Only interpret mode is supported on CPU"):
        jax.jit(functools.partial(flash_attention, backend=backend))(*arrays()[:3])
