import coordax as cx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from meshift import make_mesh
from meshift.fields import concatenate_field_axis, ensure_positional_axis_idx, split_field_axis
from meshift.notation import spec_axes

X = cx.LabeledAxis("x", np.arange(4) * 0.5)
C = cx.SizedAxis("c", 10)
GRID = cx.coords.compose(cx.SizedAxis("u", 2), cx.LabeledAxis("v", np.arange(3)))
PIECES = {"a": cx.SizedAxis("level", 3), "b": [cx.Scalar(), GRID]}
DATA = np.arange(4 * 10 * 2, dtype=np.float32).reshape(4, 10, 2)


def axes_of(field):
    return spec_axes(field.data.sharding.spec, field.ndim)


def test_pieces_are_consecutive_dropped_or_reshaped_in_place():
    field = cx.field(DATA, X, C, None)
    out = split_field_axis(field, C, PIECES)
    level, (scalar, grid) = out["a"], out["b"]
    assert level.dims == ("x", "level", None) and scalar.dims == ("x", None)
    assert grid.coordinate.axes[:3] == (X, *GRID.axes)
    np.testing.assert_array_equal(level.data, DATA[:, :3])
    np.testing.assert_array_equal(scalar.data, DATA[:, 3])
    np.testing.assert_array_equal(grid.data, DATA[:, 4:].reshape(4, 2, 3, 2))


@given(
    shapes=st.lists(st.lists(st.integers(0, 3), max_size=2), min_size=1, max_size=4),
    dim=st.integers(0, 2),
)
def test_split_agrees_with_numpy_and_concatenate_undoes_it(shapes, dim):
    coordinates = [
        cx.coords.compose(*(cx.SizedAxis(f"d{n}", size) for n, size in enumerate(shape)))
        for shape in shapes
    ]
    sizes = [int(np.prod(shape)) for shape in shapes]
    shape, names = [4, 2], [X, None]
    shape.insert(dim, sum(sizes))
    names.insert(dim, "c")
    data = np.arange(np.prod(shape)).reshape(shape)
    field = cx.field(data, *names)
    pieces = split_field_axis(field, "c", coordinates)
    expected = np.split(data, np.cumsum(sizes)[:-1], dim)
    for piece, own, values in zip(pieces, shapes, expected, strict=True):
        assert piece.shape == (*shape[:dim], *own, *shape[dim + 1 :])
        np.testing.assert_array_equal(np.ravel(piece.data), values.ravel())
    position = None if any(shapes) else dim
    back = concatenate_field_axis(pieces, "c", coordinates, position=position)
    assert back.coordinate == field.coordinate
    np.testing.assert_array_equal(back.data, data)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("cut", [None, "m"])
def test_other_axes_keep_their_sharding(explicit, wrap, cut):
    mesh = make_mesh("a=2,m=2,b=2", explicit=explicit)
    field = cx.field(jax.device_put(DATA, NamedSharding(mesh, P("a", cut, "b"))), X, C, "y")
    out = wrap(lambda f: split_field_axis(f, "c", PIECES))(field)
    for piece in jax.tree.leaves(out, is_leaf=cx.is_field):
        assert (axes_of(piece)[0], axes_of(piece)[-1]) == (("a",), ("b",))
    np.testing.assert_array_equal(out["b"][0].data, DATA[:, 3])
    back = wrap(lambda p: ensure_positional_axis_idx(concatenate_field_axis(p, C, PIECES), 1))(out)
    assert back.dims == ("x", None, "c", "y") and back.axes == field.axes
    assert (axes_of(back)[0], axes_of(back)[-1]) == (("a",), ("b",))
    np.testing.assert_array_equal(back.data, DATA[:, None])


def test_pieces_join_by_name_whatever_their_order():
    field = cx.field(DATA, X, C, "y")
    out = split_field_axis(field, "c", PIECES)
    out["b"][1] = out["b"][1].order_as("v", "y", "x", "u")
    np.testing.assert_array_equal(concatenate_field_axis(out, C, PIECES).data, DATA)


def test_gradients_flow_through_a_split():
    def loss(data):
        return split_field_axis(cx.field(data, "c"), "c", PIECES)["b"][0].data * 2

    assert jax.grad(loss)(jnp.ones(10)).tolist() == [0, 0, 0, 2, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("axis", "pieces", "message"),
    [
        ("c", [GRID, cx.Scalar()], "add up to 7, but axis 'c' has size 10"),
        ("cc", PIECES, "no axis 'cc'"),
        (cx.SizedAxis("x", 4), [cx.SizedAxis("z", 4)], "The Field's axis is"),
        (GRID, PIECES, "one named dimension"),
        ("c", {"p": cx.SizedAxis("x", 10)}, "p  the Field has another axis called 'x'"),
        ("c", {"p": 10}, "no coordinates"),
    ],
)
def test_bad_splits_are_value_errors(axis, pieces, message):
    with pytest.raises(ValueError, match=message):
        split_field_axis(cx.field(DATA, X, C, None), axis, pieces)


def test_bad_joins_are_value_errors():
    out = split_field_axis(cx.field(DATA, X, C, "y"), "c", PIECES)
    renamed = {**out, "a": out["a"].untag("y").tag("z")}
    for message, arguments in {
        "one Field for each": (out["b"], C, PIECES),
        "add up to 10": (out, cx.SizedAxis("c", 9), PIECES),
        "another axis called 'y'": (out, "y", PIECES),
        "a  its dimensions .* lack": (out, C, {**PIECES, "a": cx.SizedAxis("w", 3)}),
        "b/0  its other axes": (renamed, C, PIECES),
    }.items():
        with pytest.raises(ValueError, match=message):
            concatenate_field_axis(*arguments)


@pytest.mark.parametrize(("idx", "dim"), [(0, 0), (1, 1), (2, 2), (-1, 2), (-3, 0)])
def test_every_field_ends_with_one_positional_axis(idx, dim):
    named = cx.field(DATA[:, :, 0], X, C)
    dims = ["x", "c"]
    dims.insert(dim, None)
    ready = cx.field(np.ones((2, 2, 2)), *dims)
    out = ensure_positional_axis_idx({"named": named, "ready": ready, "plain": 3}, idx)
    assert out["named"].dims == tuple(dims) and out["named"].axes == named.axes
    np.testing.assert_array_equal(out["named"].data, np.expand_dims(DATA[:, :, 0], dim))
    assert out["ready"] is ready and out["plain"] == 3


def test_every_misplaced_field_is_named():
    tree = {
        "two": cx.field(DATA, None, "c", None),
        "inner": [cx.field(DATA, None, "c", "y")],
        "short": cx.field(1.0),
    }
    expected = r"(?s)inner/0 .* at index 0.*short .* only 1 axis.*two .* 2 positional"
    with pytest.raises(ValueError, match=expected):
        ensure_positional_axis_idx(tree, -2)


def test_field_of_shapes_alone_is_told_the_way_that_works():
    abstract = jax.eval_shape(lambda: cx.field(DATA[:, :, 0], X, C))
    with pytest.raises(ValueError, match=r"inside jax\.eval_shape"):
        ensure_positional_axis_idx(abstract, 0)
    result = jax.eval_shape(lambda field: ensure_positional_axis_idx(field, 0), abstract)
    assert result.dims == (None, "x", "c")
