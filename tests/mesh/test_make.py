import jax
import pytest
from jax.sharding import AxisType

from meshift import LayoutError, make_mesh


def test_mesh_takes_the_first_devices_in_order():
    mesh = make_mesh(" fsdp = 2, tensor=3,")
    assert list(mesh.shape.items()) == [("fsdp", 2), ("tensor", 3)]
    assert list(mesh.devices.flat) == jax.devices()[:6]
    assert mesh.axis_types == (AxisType.Auto,) * 2


def test_given_devices_and_explicit_axes():
    mesh = make_mesh("x=2", jax.devices()[::-1], explicit=True)
    assert list(mesh.devices) == jax.devices()[:-3:-1]
    assert mesh.axis_types == (AxisType.Explicit,)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "such as"), ("x=0", "'x=0'"), ("x=2;y=2", "such as"), ("x=2,x=2", "twice"), ("x=9", "8")],
)
def test_bad_mesh_is_explained(text, message):
    with pytest.raises(LayoutError, match=message):
        make_mesh(text)


def test_a_dict_of_sizes_and_device_numbers_are_explained():
    with pytest.raises(LayoutError, match="written as text"):
        make_mesh({"x": 2})
    with pytest.raises(LayoutError, match=r"such as jax\.devices"):
        make_mesh("x=2", [0, 1])


def test_repeated_device_is_refused():
    with pytest.raises(LayoutError, match="repeat"):
        make_mesh("x=2", [jax.devices()[0]] * 2)
