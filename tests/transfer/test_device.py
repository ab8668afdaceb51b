"""What only the device path promises."""

import jax
import jax.monitoring
import pytest

import meshift
from meshift.transfer import device
from meshift.transfer.leaves import pair
from tests.transfer.arrays import check, noise, on, put


@pytest.mark.parametrize(
    "target", [on("x=6", "x"), on("x=8", None, "x"), on("x=8", "x", devices=range(7, -1, -1))]
)
def test_no_data_passes_through_the_host(target):
    value = noise((24, 40))
    source = put(value, on("x=8", "x"))
    # A CPU's guard does not see reads of device memory, but what was read would have to return.
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        with jax.transfer_guard_device_to_host("disallow_explicit"):
            moved = meshift.reshard(source, target, via="device")
        with pytest.raises(jax.errors.JaxRuntimeError, match="host-to-device"):
            meshift.reshard(source, target, via="host")
    check(moved, value, target)


def test_compilations_follow_layouts_and_not_leaves():
    compiled = []

    def listen(event, *_, **__):
        compiled.append(event.endswith("backend_compile_duration"))

    tree = [put(noise((24, width)), on("x=4", "x")) for width in (7, 9) for _ in range(20)]
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for _ in range(2):
            meshift.reshard(tree, on("x=3", "x"), via="device")
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    # One to move each layout. Earlier tests may have compiled its unpacking, and the first index.
    assert 2 <= sum(compiled) <= 2 * 2 + 1


def test_large_leaf_needs_little_working_memory():
    shape, window = (4800, 4800), 1 << 20
    leaf = jax.ShapeDtypeStruct(shape, "f4", sharding=on("x=2", "x"))
    route = pair(leaf, on("x=3", None, "x"), dry=True).leaves[0].route
    shard = jax.ShapeDtypeStruct((2400, 4800), "f4", sharding=device._union(route))
    memory = device._by_rounds(route, window).lower(shard).compile().memory_analysis()
    assert memory.output_size_in_bytes <= route.target_shard_bytes + 64
    assert memory.temp_size_in_bytes <= 4 * window
