import jax
import numpy as np
import pytest
from hypothesis import given

from meshift import LayoutError, assemble
from tests.transfer.arrays import check, noise, on, put, random_sharding, randoms
from tests.worlds import run_world

X = noise((24, 24))


def shards_of(array):
    return [shard.data for shard in array.addressable_shards]


@given(randoms)
def test_shards_in_any_order_end_in_the_shardings_order(rng):
    sharding = random_sharding(rng, 2)
    shards = shards_of(put(X, sharding))
    array = assemble(X.shape, sharding, rng.sample(shards, len(shards)))
    check(array, X, sharding)
    assert [shard.device for shard in array.addressable_shards] == list(sharding.mesh.devices.flat)
    pointers = [[s.unsafe_buffer_pointer() for s in some] for some in (shards, shards_of(array))]
    assert pointers[0] == pointers[1]


def test_typed_keys_assemble():
    keys = jax.device_put(jax.random.split(jax.random.key(0), 8), on("x=4", "x"))
    assert (assemble((8,), keys.sharding, shards_of(keys)[::-1]) == keys).all()


def test_every_offending_device_is_named():
    a, b, c, _ = shards_of(put(X, on("x=4", "x")))
    extra = jax.device_put(a, jax.devices()[7])
    with pytest.raises(LayoutError) as caught:
        assemble(X.shape, on("x=4", "x"), [a, a, b[:2], c.astype("int32"), extra])
    lines = str(caught.value).splitlines()
    flaws = {3: "missing", 7: "extra", 0: "repeated", 1: "f32[2, 24]", 2: "i32[6, 24]"}
    for at, flaw in flaws.items():
        assert any(repr(jax.devices()[at]) in line and flaw in line for line in lines)


@pytest.mark.parametrize(
    ("shape", "shards", "message"),
    [((24,), [], "dtype="), ((24,), [np.zeros(6)], "device_put"), ((5,), None, "does not fit")],
)
def test_bad_input_is_explained(shape, shards, message):
    sharding = on("x=4", "x")
    with pytest.raises(LayoutError, match=message):
        assemble(shape, sharding, shards_of(put(X, sharding)) if shards is None else shards)


def test_a_mesh_is_no_sharding():
    with pytest.raises(LayoutError, match="Give a NamedSharding"):
        assemble((24,), on("x=4", "x").mesh, [], dtype=X.dtype)


def assemble_across_processes():
    held = []
    for sharding in (on("x=4", "x", devices=[3, 0, 2, 1]), on("x=2", "x", explicit=True)):
        array = assemble(X.shape, sharding, shards_of(put(X, sharding))[::-1], dtype=X.dtype)
        check(array, X, sharding)
        held.append(len(array.addressable_shards))
    keys = assemble(
        (2,), on("x=2", "x", devices=[2, 3] if held[1] else [0, 1]), [], dtype=key_dtype()
    )
    return [*held, keys.dtype == key_dtype()]


def key_dtype():
    return jax.random.key(0).dtype


def test_process_without_a_shard_gets_a_valid_array():
    assert run_world(assemble_across_processes) == [[2, 2, True], [2, 0, True]]
