import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshift import make_mesh
from meshift.attention import flash_attention
from tests.attention.dense import (
    arrays,
    assert_matches,
    compiled,
    dense,
    documents,
    with_gradients,
)
from tests.worlds import run_world

pytestmark = pytest.mark.usefixtures("small_tiles")

RING = {"collective-permute", "all-to-all"}


def placed(inputs, mesh, of_q, of_k=None, of_bias=None):
    of_k = of_q if of_k is None else of_k
    specs = (of_q, of_k, of_k, of_bias or P(), of_q)
    return [
        x
        if x is None
        else jax.make_array_from_callback(x.shape, NamedSharding(mesh, s), x.__getitem__)
        for x, s in zip(inputs, specs, strict=True)
    ]


def run(inputs, on_mesh, attention=flash_attention, **options):
    """Checks results and their shardings, and gives the kinds of collective that it took."""
    step = compiled(with_gradients(attention, **options), *on_mesh)
    results = step(*on_mesh)
    assert_matches(results, inputs, **options)
    assert results[0].sharding.is_equivalent_to(on_mesh[0].sharding, 4)
    kinds = r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return set(re.findall(kinds, step.as_text()))


@pytest.mark.parametrize(
    ("explicit", "names", "told"),
    [
        (True, "data fsdp tensor", False),
        (False, "data fsdp tensor", True),
        (False, "tensor x y", False),
    ],
)
def test_batch_and_heads_need_no_collective(explicit, names, told):
    a, b, c = names.split()
    mesh, spec = make_mesh(f"{a}=2,{b}=2,{c}=2", explicit=explicit), P((a, b), None, c)
    inputs = arrays(4, (20, 20))
    options = {"spec": spec} if told else {}
    assert run(inputs, placed(inputs, mesh, spec), causal=True, **options) == set()


def test_one_key_head_serves_sharded_query_heads_and_a_shared_bias_sums_its_gradient():
    mesh, inputs = (
        make_mesh("data=2,tensor=4", explicit=True),
        arrays(2, (12, 12), (12, 3), bias=(0, 1, 1, 1)),
    )
    on_mesh = placed(inputs, mesh, P("data", None, "tensor"), P("data"), P(None, "tensor"))
    with jax.set_mesh(mesh):
        assert run(inputs, on_mesh, causal=True) == {"all-reduce"}


@pytest.mark.parametrize(
    ("axes", "explicit"),
    [("data=1,fsdp=2,tensor=1,seq=3", False), ("data=1,fsdp=1,tensor=2,seq=3", True)],
)
def test_32_tokens_and_9_heads_fit_any_part_of_the_devices_within_scan_and_remat(axes, explicit):
    mesh, inputs = (
        make_mesh(axes, jax.devices()[2:], explicit=explicit),
        arrays(2, (32, 32), (9, 3)),
    )

    def layers(q, k, v, **options):
        layer = jax.checkpoint(lambda out, _: (out + flash_attention(q, k, v, **options) / 2, None))
        out = jax.lax.scan(layer, 0 * q, length=2)[0]
        return out if explicit else jax.lax.with_sharding_constraint(out, P(("data", "fsdp")))

    on_mesh, spec = placed(inputs, mesh, P(("data", "fsdp"))), P(("data", "fsdp"), "seq", "tensor")
    with jax.set_mesh(mesh):
        assert run(inputs, on_mesh, layers, causal=True, spec=spec) >= RING


def test_axis_named_seq_makes_a_ring_where_tracing_hides_the_sharding():
    inputs = arrays(1, (40, 40), (9, 3))
    on_mesh = placed(inputs, make_mesh("tensor=3,seq=2"), P(None, "seq", "tensor"))
    assert run(inputs, on_mesh, causal=True) == RING


def test_ring_of_two_axes_takes_every_option():
    devices = np.array(jax.devices()[:6]).reshape(2, 3)
    mesh = Mesh(devices, ("a", "b"), axis_types=(AxisType.Explicit,) * 2)
    inputs, spec = arrays(2, (66, 66), bias=(1, 1, 1, 1)), P(None, ("b", "a"))
    on_mesh = placed(inputs, mesh, spec, of_bias=P(None, None, ("b", "a")))
    options = {"window": (50, 0), "segment_ids": documents(2, 66, count=2), "soft_cap": 3.0}
    assert run(inputs, on_mesh, causal=True, **options) == RING


def test_short_window_only_visits_neighbours():
    inputs = arrays(1, (64, 64))
    on_mesh = placed(inputs, make_mesh("ring=4", explicit=True), P(None, "ring"))
    assert run(inputs, on_mesh, window=(5, 3)) == {"collective-permute"}


def test_eager_call_follows_the_sharding_of_its_inputs():
    inputs = arrays(2, (16, 16))
    q, k, v, _, _ = placed(inputs, make_mesh("x=2,y=2"), P("y", "x"))
    out = flash_attention(q, k, v, causal=True)
    assert out.sharding.is_equivalent_to(q.sharding, 4)
    np.testing.assert_allclose(out, dense(*inputs, causal=True)[0], atol=1e-5)


def test_call_within_shard_map_works_on_the_shard():
    mesh, inputs = make_mesh("data=2"), arrays(2, (20, 20), bias=(0, 1, 1, 1))

    def mapped(q, k, v, bias, **options):
        def shard(q, k, v, bias):
            return flash_attention(q, k, v, bias=bias, **options)

        specs = (*[P("data")] * 3, P())
        return jax.shard_map(shard, mesh=mesh, in_specs=specs, out_specs=P("data"))(q, k, v, bias)

    assert run(inputs, placed(inputs, mesh, P("data")), mapped, causal=True) == {"all-reduce"}


@pytest.mark.parametrize(
    ("axes", "spec"), [("data=2", P("data")), ("data=2,tensor=2", P("data", None, "tensor"))]
)
def test_vmap_over_an_explicit_axis_needs_no_collective(axes, spec):
    if "tensor" in axes and jax.__version_info__ < (0, 12):
        pytest.skip("older JAX cannot type a reshape under both vmap and shard_map")
    mesh, inputs = make_mesh(axes, explicit=True), arrays(2, (12, 12))

    def mapped(q, k, v, **options):
        return jax.vmap(lambda *x: flash_attention(*x, **options))(q, k, v)

    assert run(inputs, placed(inputs, mesh, spec), mapped, causal=True) == set()


def worst_error_of_a_ring():
    """Three of the four devices, with stripes, padding and a bias."""
    mesh, inputs = make_mesh("seq=3"), arrays(1, (200, 200), bias=(0, 1, 0, 1))
    options = {"causal": True, "segment_ids": documents(1, 200)}
    on_mesh = placed(inputs, mesh, P())
    results = compiled(with_gradients(**options, spec=P(None, "seq")), *on_mesh)(*on_mesh)
    pairs = zip(results, dense(*inputs, **options), strict=True)
    return max(
        float(np.abs(shard.data - want[shard.index]).max())
        for got, want in pairs
        for shard in got.addressable_shards
    )


@pytest.mark.slow
def test_ring_spans_processes():
    assert max(run_world(worst_error_of_a_ring, processes=2, devices=2)) < 1e-4
