import coordax as cx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from meshift import LayoutError, Plan, concatenate_by_mesh_axis, make_mesh, split_by_mesh_axis
from meshift.fields import concatenate_field_axis, ensure_positional_axis_idx, split_field_axis
from tests.worlds import run_world

NANS = np.array([0x7FC1, 0xFFA5, 0x8000, 1], np.uint16)
WIND = np.arange(24, dtype=np.int32).reshape(6, 4)


def local(array):
    return [np.asarray(shard.data).tolist() for shard in array.addressable_shards]


def put(value, mesh, spec):
    sharding = NamedSharding(mesh, spec)
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__, value.dtype)


def member(explicit):
    mesh, seen = make_mesh("a=3,b=2", explicit=explicit), {}
    tree = {
        "rows": put(np.arange(12, dtype=np.int16), mesh, P(("a", "b"))),
        "copy": put(np.arange(4, dtype=np.float32), mesh, P("b")),
        "keys": jax.random.wrap_key_data(put(np.ones((3, 2), np.uint32), mesh, P("a"))),
        "field": cx.field(put(np.arange(3, dtype=np.int32), mesh, P("a")), cx.SizedAxis("x", 3)),
    }
    parts = split_by_mesh_axis(tree, "a", donate=True)
    seen["donated"] = tree["rows"].is_deleted()
    seen["parts"] = [[p["rows"].shape, str(p["rows"].dtype), local(p["rows"])] for p in parts]
    seen["some"] = local(concatenate_by_mesh_axis(parts[:0:-1], "a")["rows"])
    inner = split_by_mesh_axis(parts[0], "b")
    parts[0] = concatenate_by_mesh_axis(inner, "b")
    back = concatenate_by_mesh_axis(parts, "a", donate=True)
    seen["back"] = [local(back["rows"]), back["keys"].shape, back["field"].shape]
    seen["same mesh"] = back["rows"].sharding.mesh == mesh

    meshes = [part["rows"].sharding.mesh for part in parts]
    values = [np.roll(NANS, n // 2) for n in range(3)]
    parts = [
        {
            "nans": put(value.view(jnp.bfloat16), part, P("b")),
            "small": put((value % 3).astype(jnp.int4), part, P()),
            "flags": put(value > 1, part, P()),
            "complex": put((value * 1j).astype(np.complex64), part, P()),
        }
        for value, part in zip(values, meshes, strict=True)
    ]
    try:
        concatenate_by_mesh_axis(parts, "a", donate=True)
    except LayoutError as error:
        seen["error"] = str(error)
    first = concatenate_by_mesh_axis(parts, "a", replicas="first")
    data = {name: [np.asarray(s.data) for s in x.addressable_shards] for name, x in first.items()}
    seen["first"] = [
        np.concatenate(data["nans"]).view(np.uint16).tolist(),
        data["small"][0].astype(int).tolist(),
        data["flags"][0].tolist(),
        data["complex"][0].imag.tolist(),
    ]
    return seen


def fields(explicit):
    mesh = make_mesh("a=3,b=2", explicit=explicit)
    field = cx.field(WIND, "x", "channel")
    plan = Plan({"wind": {"x": "a", "channel": "b"}})
    (sharding,) = jax.tree.leaves(plan.shardings({"wind": field}, mesh))
    field = cx.field(put(WIND, mesh, sharding.spec), "x", "channel")
    layout = {"p": cx.Scalar(), "u": cx.SizedAxis("level", 3)}

    def work(field):
        pieces = split_field_axis(field, "channel", layout)
        joined = concatenate_field_axis(pieces, "channel", layout)
        return [*ensure_positional_axis_idx(pieces, 0).values(), joined]

    shards = [[local(f.data) for f in way(field)] for way in (work, jax.jit(work))]
    return {"planned": local(field.data), "fields": shards}


def both():
    return [member(explicit) | fields(explicit) for explicit in (False, True)]


@pytest.fixture(scope="module")
def world():
    return [(rank, seen) for rank, two in enumerate(run_world(both, processes=3)) for seen in two]


def test_part_without_local_shard_keeps_its_shape_and_dtype(world):
    for rank, seen in world:
        own = [[4 * rank, 4 * rank + 1], [4 * rank + 2, 4 * rank + 3]]
        assert seen["parts"] == [[[4], "int16", own if n == rank else []] for n in range(3)]
        assert seen["back"] == [own, [3], [3]] and seen["same mesh"] and seen["donated"]
        assert seen["some"] == (own if rank else [])


def test_every_process_gets_the_same_error_for_unequal_replicas(world):
    errors = {seen["error"] for _, seen in world}
    assert len(errors) == 1 and errors.pop().count("differs from part 0 in part 2") == 4


def test_fields_are_planned_cut_and_joined_with_each_process_keeping_its_rows(world):
    for rank, seen in world:
        rows = WIND[2 * rank : 2 * rank + 2]
        assert seen["planned"] == [rows[:, :2].tolist(), rows[:, 2:].tolist()]
        eager, jitted = seen["fields"]
        assert eager == [[x.tolist()] * 2 for x in (rows[None, :, 0], rows[None, :, 1:], rows)]
        assert jitted[:2] == eager[:2]


def test_the_first_part_wins_bit_for_bit_across_processes(world):
    expected = [NANS.tolist(), (NANS % 3).tolist(), (NANS > 1).tolist(), NANS.tolist()]
    assert all(seen["first"] == expected for _, seen in world)
