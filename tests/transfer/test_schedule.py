import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import meshift
from tests.transfer.arrays import check, noise, on, put, random_sharding, randoms

X = noise((24, 24))
ROWS8, ROWS6 = on("x=8", "x"), on("x=6", "x")


def described(sizes, *spec):
    return NamedSharding(AbstractMesh(tuple(sizes.values()), tuple(sizes)), P(*spec))


@given(randoms)
def test_bytes_moved_are_those_that_devices_lack(rng):
    source, target = random_sharding(rng, 2), random_sharding(rng, 2)
    lacking, held = 0, source.devices_indices_map(X.shape)
    for device, index in target.devices_indices_map(X.shape).items():
        mask = np.zeros(X.shape, bool)
        mask[index] = True
        mask[held.get(device, slice(0))] = False
        lacking += 4 * mask.sum()
    plan = meshift.schedule(jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=source), target)
    assert (plan.bytes_moved, plan.bytes_between_hosts) == (lacking, 0)


def test_described_meshes_need_no_devices():
    leaf = jax.ShapeDtypeStruct((24, 10), "f4", sharding=described({"x": 8}, "x"))
    plan = meshift.schedule([leaf, leaf], AbstractMesh((6,), ("x",)), devices_per_host=2)
    # Hosts hold rows 0-6, 6-12, 12-18 and 18-24, and want 0-8, 8-16 and 16-24.
    assert plan.traffic == {(1, 0): 2 * 80, (2, 1): 4 * 80, (3, 2): 6 * 80}
    assert plan.sent == {0: 0, 1: 160, 2: 320, 3: 480}
    assert plan.received == {0: 160, 1: 320, 2: 480, 3: 0}
    assert plan.bytes_between_hosts == 960
    assert (plan.bytes_kept, plan.bytes_moved) == (6 * 80, 18 * 80)


def test_thousands_of_devices_and_typed_keys():
    source = described({"x": 4096}, "x")
    keys = jax.ShapeDtypeStruct((12288,), jax.random.key(0).dtype, sharding=source)
    plan = meshift.schedule(keys, described({"x": 3072}, "x"), devices_per_host=8)
    assert plan.bytes_moved + plan.bytes_kept == 12288 * 8
    assert sum(plan.sent.values()) == plan.bytes_between_hosts == (12288 - 24 - 16 - 8) * 8


def test_tied_weights_count_once_and_are_not_kept_alive():
    tied = put(X, ROWS8)
    plan, alone = meshift.schedule([tied, tied], ROWS6), meshift.schedule(tied, ROWS6)
    assert plan.bytes_moved == alone.bytes_moved == 18 * 24 * 4
    reference = weakref.ref(tied)
    del tied
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("via", ["host", "device"])
def test_kept_schedule_casts_floats_alone_and_spares_earlier_results(via):
    def values(step):
        weights = np.random.default_rng(step).normal(size=(240, 240)).astype(np.float32)
        return weights, np.full(24, step, np.int32)

    trees = [[put(value, ROWS8) for value in values(step)] for step in range(3)]
    sync = meshift.schedule(trees[0], ROWS6, dtype=jnp.bfloat16)
    for step, (weights, counts) in enumerate([sync(tree, via=via) for tree in trees]):
        check(weights, values(step)[0].astype(jnp.bfloat16), ROWS6)
        check(counts, values(step)[1], ROWS6)


def test_kept_schedule_reuses_the_buffers_of_dropped_results(monkeypatch):
    source = put(noise((240, 240)), ROWS8)
    sync = meshift.schedule(source, ROWS6)
    sync(source)
    allocations, empty = [], np.empty
    monkeypatch.setattr(np, "empty", lambda size, *a: allocations.append(size) or empty(size, *a))
    kept = sync(source)
    assert allocations == []
    sync(source)
    assert len(allocations) == 1
    check(kept, noise((240, 240)), ROWS6)


def test_kept_schedule_refuses_another_layout():
    sync = meshift.schedule({"w": put(X, ROWS8)}, ROWS6)
    other = put(X, on("x=8", None, "x"))
    with pytest.raises(meshift.LayoutError, match=r"w  is f32\[24, 24/x\],  was f32\[24/x, 24\]"):
        sync({"w": other}, donate=True)
    assert not other.is_deleted()


def test_cast_must_be_to_a_float():
    with pytest.raises(ValueError, match="floating-point"):
        meshift.schedule(X, ROWS6, dtype=np.int8)
