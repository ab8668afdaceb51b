"""The user's functions on a mesh, in this process."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from meshift import MeshiftError, Plan
from meshift.elastic.form import Form, abstract_mesh
from meshift.elastic.job import Functions
from meshift.elastic.program import Program
from tests.elastic import tiny

TINY = Functions(tiny.init, tiny.shardings, tiny.step, tiny.paced(0))


def program(mesh="fsdp=2", **changes):
    functions = dataclasses.replace(TINY, **changes)
    form = Form(functions.init, abstract_mesh(mesh, explicit=functions.explicit))
    return Program(functions, form, mesh)


def losses(on, steps=2):
    state, found = on.first_state(), []
    for step in range(steps):
        state, metrics = on(state, on.batch(step))
        found.append(float(metrics["loss"]))
    return found


def test_exported_step_runs_without_being_traced_again():
    def untraceable(state, batch):
        raise AssertionError

    fresh = program(step=untraceable)
    assert fresh.adopt(program().export(0), 0)
    assert losses(fresh) == pytest.approx(tiny.expected(2)[0], abs=1e-5)
    assert not fresh.adopt(b"from another machine", 0)


def test_step_with_a_callback_is_compiled_by_each_host():
    seen = []

    def step(state, batch):
        jax.debug.callback(lambda count: seen.append(int(count)), state["count"])
        return tiny.step(state, batch)

    fresh = program("fsdp=1", step=step)
    assert fresh.adopt(program("fsdp=1", step=step).export(0), 0)
    losses(fresh)
    jax.effects_barrier()
    assert seen == [0, 1]


@pytest.mark.parametrize("explicit", [False, True])
def test_batch_of_19_rows_on_4_devices_gives_their_mean(explicit):
    on = program(
        "data=2,fsdp=2",
        init=lambda: jnp.zeros(4),
        shardings=lambda state, mesh: P("fsdp"),
        step=lambda state, x: (state + 1, x["rows"].mean() + x["step"]),
        batch=lambda k, mesh: {"rows": np.arange(19.0 + k), "step": k, "key": jax.random.key(k)},
        explicit=explicit,
    )
    assert losses(on) == [9.0, 10.5]
    assert on.batch(1).leaves[1].sharding.spec == P(("data", "fsdp"))


def test_load_sees_shardings_and_may_give_tied_or_host_arrays():
    def load(like):
        tied = jax.device_put(np.ones(4, "f4"), like["a"].sharding)
        return {"a": tied, "b": tied, "c": np.full(4, 3.0)}

    on = program(
        init=lambda: dict.fromkeys("abc", jnp.zeros(4)),
        shardings=Plan({"*": P("fsdp")}),
        step=lambda state, x: (state, sum(leaf.sum() for leaf in state.values())),
        load=load,
    )
    assert losses(on) == [20.0, 20.0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"step": lambda s, x: s}, "two things"),
        ({"step": lambda s, x: (s, {"error": 1.0})}, "none is 'loss'"),
        ({"step": lambda s, x: (s, x)}, "scalars"),
        ({"step": lambda s, x: (s | {"count": 0.5}, 1.0)}, r"count +is f32\[\] +should be i32"),
        ({"step": lambda s, x: (s | {"odd": list(s["odd"])}, 1.0)}, "container type"),
        ({"shardings": lambda s, mesh: {"params": P()}}, "no prefix"),
        ({"shardings": lambda s, mesh: P("tensor")}, "the mesh has no axis 'tensor'"),
        ({"load": lambda like: {"count": 0}}, "params/up +is absent"),
        ({"init": dict}, "without any array"),
    ],
)
def test_function_that_breaks_its_contract_is_told_how(changes, cause):
    with pytest.raises(MeshiftError, match=cause):
        losses(program(**changes))


def test_key_whose_draws_follow_the_mesh_is_warned_of():
    keys = {"safe": "threefry2x32", "fast": "rbg"}
    mesh = abstract_mesh("fsdp=1", explicit=False)
    form = Form(lambda: {name: jax.random.key(0, impl=keys[name]) for name in keys}, mesh)
    assert [warning.split()[0] for warning in form.warnings()] == ["fast"]
