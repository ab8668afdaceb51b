import dataclasses
import runpy

import coordax as cx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from meshift import (
    LayoutError,
    MeshiftError,
    concatenate_by_mesh_axis,
    jax_private,
    make_mesh,
    reshard,
    split_by_mesh_axis,
)
from tests.worlds import ROOT

SPECS = [P(), P("a"), P("b"), P(None, "b"), P("b", "a"), P(("a", "b")), P(None, ("b", "a"))]


@pytest.fixture(params=["native", "shards", "public"])
def way(request, monkeypatch):
    """jaxlib's own regrouping, the way of a multi-process mesh, and that without private calls."""
    if request.param == "shards":
        monkeypatch.setattr("meshift.mesh.parts.is_local", lambda mesh: False)
    if request.param == "public":
        monkeypatch.setattr(jax_private, "AVAILABLE", False)
    return request.param


def put(value, spec, mesh="a=2,b=4", first=0, explicit=False):
    mesh = make_mesh(mesh, jax.devices()[first:], explicit=explicit)
    return jax.device_put(value, NamedSharding(mesh, spec))


def halves(one, two, spec=None, other_spec=None):
    spec = spec or P()
    return [put(one, spec, "a=1,b=4"), put(two, other_spec or spec, "a=1,b=4", 4)]


def pointers(*arrays):
    shards = (shard for array in arrays for shard in array.addressable_shards)
    return {shard.device: shard.data.unsafe_buffer_pointer() for shard in shards}


def test_shards_stay_put_and_the_round_trip_is_exact(way):
    x = put(np.arange(8), P(("a", "b")))
    parts = split_by_mesh_axis(x, "b", 2)
    assert [part.tolist() for part in parts] == [[0, 1, 4, 5], [2, 3, 6, 7]]
    back = concatenate_by_mesh_axis(parts, "b")
    assert back.tolist() == list(range(8)) and back.sharding == x.sharding
    assert pointers(*parts) == pointers(back) == pointers(x)


@given(
    spec=st.sampled_from(SPECS),
    sections=st.sampled_from([None, 1, 2, 4, [], [1], (3,), [1, 3], [1, 2, 3]]),
    native=st.booleans(),
)
def test_results_equal_those_of_pathwaysutils(spec, sections, native):
    split = pytest.importorskip("pathwaysutils.experimental.split_by_mesh_axis")
    join = pytest.importorskip("pathwaysutils.experimental.concatenate_by_mesh_axis")
    value = np.arange(64, dtype=np.float32).reshape(8, 8)
    theirs = split.split_by_mesh_axis({"x": put(value, spec)}, "b", sections)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax_private, "REGROUPS", native)
        ours = split_by_mesh_axis({"x": put(value, spec)}, "b", sections)
        ours.append(concatenate_by_mesh_axis(ours[::-1][:3], "b", replicas="trust"))
    again = split.split_by_mesh_axis({"x": put(value, spec)}, "b", sections)
    theirs.append(join.concatenate_by_mesh_axis(again[::-1][:3], "b"))
    for a, b in zip(ours, theirs, strict=True):
        assert a["x"].sharding == b["x"].sharding
        np.testing.assert_array_equal(a["x"], b["x"])


def test_trees_that_never_were_one_expand_the_mesh(way):
    parts = [put(np.full((2, 4), n), P("a", "b"), "a=1,b=2", 2 * n) for n in (2, 0, 1)]
    joined = concatenate_by_mesh_axis(parts, "a")
    assert dict(joined.sharding.mesh.shape) == {"a": 3, "b": 2}
    assert np.asarray(joined)[:, 0].tolist() == [2, 2, 0, 0, 1, 1]


def test_explicit_axes_memory_kind_and_weak_type_are_kept(way):
    x = put(np.arange(8.0), P("b"), explicit=True)
    tree = {
        "x": x,
        "host": jax.device_put(x, x.sharding.with_memory_kind("pinned_host")),
        "weak": put(1.0, P(), explicit=True),
        "empty": put(np.zeros((0, 4)), P(None, "a"), explicit=True),
    }
    parts = split_by_mesh_axis(tree, "a")
    assert parts[1]["x"].sharding.mesh.are_all_axes_explicit
    assert parts[1]["empty"].shape == (0, 2)
    for replicas in ("check", "first"):
        back = concatenate_by_mesh_axis(parts, "a", replicas=replicas)
        for name, leaf in tree.items():
            assert back[name].sharding == leaf.sharding
            np.testing.assert_array_equal(back[name], leaf)
        assert back["weak"].weak_type or way == "public"


def test_parts_compute_under_their_own_mesh_and_join_under_another():
    x = put(np.arange(8.0), P("b"), explicit=True)
    tree = {"x": x, "key": put(jax.random.key(0), P(), explicit=True)}
    with jax.set_mesh(x.sharding.mesh):
        parts = split_by_mesh_axis(tree, "a")
    for part in parts:
        with jax.set_mesh(part["x"].sharding.mesh):
            part["x"] = part["x"] * 2
    with jax.set_mesh(parts[0]["x"].sharding.mesh):
        joined = concatenate_by_mesh_axis(parts, "a")
    np.testing.assert_array_equal(joined["x"], np.arange(8.0) * 2)


def test_typed_keys_split_like_any_other(way):
    keys = jax.random.split(jax.random.key(3, impl="rbg"), 8)
    tree = {"many": put(keys, P("b")), "one": put(jax.random.key(1), P())}
    parts = split_by_mesh_axis(tree, "b", [1], donate=True)
    assert parts[1]["many"].dtype == keys.dtype and parts[1]["many"].sharding.spec == P("b")
    np.testing.assert_array_equal(*map(jax.random.key_data, (parts[1]["many"], keys[2:])))
    back = concatenate_by_mesh_axis(parts, "b", donate=True)
    np.testing.assert_array_equal(*map(jax.random.key_data, (back["many"], keys)))
    assert jax.random.uniform(back["one"]) == jax.random.uniform(jax.random.key(1))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Grid(cx.Coordinate):
    dims = ("x", "y")
    shape = (8, 2)


@pytest.mark.parametrize(
    "axes",
    [
        ("x", "y"),
        (None, "y"),
        (cx.SizedAxis("x", 8), None),
        (cx.LabeledAxis("x", np.arange(8) * 10), cx.SizedAxis("y", 2)),
        (Grid(),),
    ],
)
def test_a_field_splits_with_its_coordinates(axes):
    field = cx.field(put(np.arange(16).reshape(8, 2), P(("a", "b"))), *axes)
    parts = split_by_mesh_axis({"f": field, "n": put(1, P())}, "b", 2)
    right = parts[1]["f"]
    assert right.dims == field.dims and np.asarray(right.data)[:, 0].tolist() == [4, 6, 12, 14]
    if isinstance(axes[0], cx.LabeledAxis):
        assert right.axes["x"].ticks.tolist() == [20, 30, 60, 70]
    parts[1] = concatenate_by_mesh_axis(split_by_mesh_axis(parts[1], "b"), "b")
    back = concatenate_by_mesh_axis(parts, "b")["f"]
    assert back.coordinate == field.coordinate
    np.testing.assert_array_equal(back.data, field.data)
    assert reshard(right, make_mesh("a=1,b=4")).coordinate == right.coordinate


def test_fields_with_other_coordinates_are_refused_intact():
    a, b = halves(np.ones(4), np.ones(4))
    parts = [
        {"f": cx.field(x, cx.LabeledAxis("x", np.arange(4) + n))} for n, x in enumerate((a, b))
    ]
    with pytest.raises(LayoutError, match="f  its coordinates differ"):
        concatenate_by_mesh_axis(parts, "a", donate=True)
    assert not a.is_deleted()


def test_trees_without_arrays_give_as_many_parts_as_asked():
    assert split_by_mesh_axis({}, "a", 3) == [{}, {}, {}]
    assert split_by_mesh_axis({"n": None}, "a", [2]) == [{"n": None}] * 2
    assert concatenate_by_mesh_axis([{}, {}], "a") == {}
    assert concatenate_by_mesh_axis([], "a") == []


def test_leaves_that_are_no_arrays_are_passed_on_and_compared():
    parts = split_by_mesh_axis({"f": jax.nn.relu, "p": 0.1, "x": put(1, P())}, "a")
    assert concatenate_by_mesh_axis(parts, "a")["f"] is jax.nn.relu
    parts[1]["p"] = 0.2
    with pytest.raises(LayoutError, match=r"p  0.1 in part 0,  0.2 in part 1"):
        concatenate_by_mesh_axis(parts, "a")
    assert concatenate_by_mesh_axis(parts, "a", replicas="first")["p"] == 0.1


def test_donation_ends_the_inputs_and_keeps_the_buffers_and_ties(way):
    x = put(np.arange(8.0), P("b"))
    before = pointers(x)
    parts = split_by_mesh_axis([x, x], "b", 2, donate=True)
    assert parts[0][0] is parts[0][1]
    parts[1][1] = parts[1][1] + 0  # Now tied in one part alone.
    back = concatenate_by_mesh_axis(parts, "b", donate=True)
    assert pointers(back[0]) == before
    assert back[0].tolist() == back[1].tolist() == list(range(8))
    assert way == "public" or all(a.is_deleted() for a in (x, *parts[0], *parts[1]))
    assert (x.shape, parts[0][0].sharding.mesh.size) == ((8,), 4)
    if way != "public":
        x.delete()
        assert back[0].sum() == 28


def test_a_step_that_donates_one_part_spares_the_others(way):
    x = put(np.arange(8.0), P("b")) + 0
    left, right = split_by_mesh_axis(x, "a")
    stepped = jax.jit(lambda v: v + 1, donate_argnums=0)(left)
    assert stepped.tolist() == list(range(1, 9)) and right.tolist() == list(range(8))
    with pytest.raises(LayoutError, match="was deleted or donated"):
        split_by_mesh_axis(x, "a")


def test_unequal_replicas_are_named_and_nothing_is_donated():
    same, unequal = halves(np.ones(4), np.ones(4)), halves(np.ones(4), np.full(4, 2.0))
    parts = [{"same": a, "bias": b} for a, b in zip(same, unequal, strict=True)]
    with pytest.raises(LayoutError, match=r"bias  f32\[4\]  differs from part 0 in part 1") as e:
        concatenate_by_mesh_axis(parts, "a", donate=True)
    assert "same" not in str(e.value) and not any(x.is_deleted() for x in same + unequal)
    trusted = concatenate_by_mesh_axis(parts, "a", replicas="trust")["bias"]
    assert {float(s.data[0]) for s in trusted.addressable_shards} == {1, 2}
    first = concatenate_by_mesh_axis(parts, "a", replicas="first")["bias"]
    assert {float(s.data[0]) for s in first.addressable_shards} == {1}
    assert unequal[1].tolist() == [2] * 4


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int4, jnp.float8_e5m2, bool, np.complex64])
def test_the_check_sees_a_swap_in_any_dtype(dtype):
    value = np.array([0, 1, 0, 0, 1, 1, 0, 1]).astype(dtype)
    concatenate_by_mesh_axis(halves(value, value, P("b")), "a")
    with pytest.raises(LayoutError, match="unequal"):
        concatenate_by_mesh_axis(halves(value, value[[1, 0, *range(2, 8)]], P("b")), "a")


def test_the_check_compares_bits():
    nans, zeros = np.full(4, np.nan), np.zeros(4)
    assert np.isnan(concatenate_by_mesh_axis(halves(nans, nans), "a")).all()
    with pytest.raises(LayoutError, match="unequal"):
        concatenate_by_mesh_axis(halves(zeros, -zeros), "a")


@pytest.mark.parametrize("specs", [(P("a"), P("a", None)), (P(), P("a"))])
def test_specs_that_mean_the_same_are_accepted(specs, way):
    ones = np.ones((2, 2))
    parts = [put(ones * n, spec, "a=1,b=4", 4 * n) for n, spec in enumerate(specs)]
    assert np.asarray(concatenate_by_mesh_axis(parts, "a"))[:, 0].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("other", "spec", "message"),
    [
        (np.ones(4, np.int32), P("b"), r"w  dtypes differ:  f32\[4/b\] and i32\[4/b\]"),
        (np.ones(4), P(None), "specs differ"),
        (np.ones(8), P("b"), "shards differ in shape"),
        (np.ones((4, 1)), P("b"), "shards differ in shape"),
    ],
)
def test_leaves_that_do_not_join_are_refused_intact(other, spec, message):
    a, b = halves(np.ones(4), other, P("b"), spec)
    with pytest.raises(LayoutError, match=message):
        concatenate_by_mesh_axis([{"w": a}, {"w": b}], "a", donate=True)
    assert not a.is_deleted() and not b.is_deleted()


def test_bad_calls_say_what_is_wrong():
    x = put(np.ones(8), P("b"))
    left, right = split_by_mesh_axis(x, "a")
    split, join = split_by_mesh_axis, concatenate_by_mesh_axis
    for message, call in {
        "Mesh a=2,b=4 has no axis 'x'": lambda: split(x, "x"),
        "Mesh a=1,b=4 has no axis 'x'": lambda: join([left, right], "x"),
        "Ask for one of 1, 2, 4": lambda: split(x, "b", 3),
        "into 0 equal": lambda: split(x, "b", 0),
        r"\[2, 2\] leave a part": lambda: split(x, "b", [2, 2]),
        r"\[4\] leave a part": lambda: split(x, "b", [4]),
        "Cannot split at 1.5": lambda: split(x, "b", 1.5),
        r"(?s)count .* is on no mesh.*host .* is a ndarray.*left .* another mesh": lambda: split(
            {"count": jnp.ones(()), "host": np.ones(2), "left": left, "x": x}, "a", donate=True
        ),
        "outside jit": lambda: jax.jit(lambda v: split(v, "a"))(x),
        "overlap": lambda: join([left, left], "a"),
        "meshes do not join": lambda: join([left, put(np.ones(8), P("b"), "a=1,b=2", 4)], "a"),
        "v  missing in part 0": lambda: join([{"w": left}, {"v": right}], "a"),
        "replicas is": lambda: join([left, right], "a", replicas="last"),
    }.items():
        with pytest.raises(MeshiftError, match=message):
            call()
    assert x.tolist() == [1] * 8


@pytest.mark.slow
def test_the_diloco_example_learns_the_same_on_any_islands():
    train = runpy.run_path(str(ROOT / "examples" / "diloco.py"))["train"]
    wide, narrow = (list(train(make_mesh(f"island=2,fsdp={n}"))) for n in (2, 1))
    assert wide[-1] < wide[0] / 10
    np.testing.assert_allclose(wide[:3], narrow[:3], rtol=1e-3)
