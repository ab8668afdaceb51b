import copy
import dataclasses
from typing import Any

import fiddle as fdl
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from typer.testing import CliRunner

from meshift import MeshiftError, Plan
from meshift.cli import build
from meshift.fiddler import generate, sharding_fiddler, strip_sharding


@dataclasses.dataclass
class Layer:
    width: int = 1
    spec: Any = None
    split_dims: Any = None
    extra: Any = None


@dataclasses.dataclass
class Model:
    first: Any = None
    second: Any = None
    layers: Any = ()


class Tuned(fdl.Tag):
    """Marks an argument."""


def layer(**arguments):
    return fdl.Config(Layer, **arguments)


def applied(source, config, name="shard_model_config"):
    namespace, config = {}, copy.deepcopy(config)
    exec(source, namespace)
    assert namespace[name](config) is None
    return config


def body(source):
    return [line.strip() for line in source.splitlines() if line.startswith(" ")]


def stack(*layers, spec=None):
    return layers, spec


def test_positional_arguments_are_stripped_and_restored():
    config = fdl.Config(stack, P("a"), layer(spec=P("b")), spec=P("c"))
    bare = strip_sharding(config)
    assert fdl.build(bare) == ((None, Layer()), None)
    assert fdl.build(applied(sharding_fiddler(config), bare)) == fdl.build(config)


def test_one_assignment_for_each_change_and_no_variable():
    spec, shared = P("fsdp", ("a", "b")), layer(width=2, extra=(1, 2))
    shared.spec = spec
    config = fdl.Config(Model, shared, shared, (layer(spec=spec), layer(spec=P(P.UNCONSTRAINED))))
    source = sharding_fiddler(config)
    assert body(source) == [
        "cfg.first.spec = P('fsdp', ('a', 'b'))",
        "cfg.layers[0].spec = P('fsdp', ('a', 'b'))",
        "cfg.layers[1].spec = P(P.UNCONSTRAINED)",
    ]
    bare = strip_sharding(config)
    assert bare.first is bare.second and bare.first == layer(width=2, extra=(1, 2))
    assert config.first.spec is spec
    restored = applied(source, bare)
    assert restored == config and restored.first is restored.second


def test_named_fields_are_stripped_and_misspelt_ones_refused():
    config = fdl.Config(Model, layer(split_dims=["data", None], spec={"w": P("a")}))
    bare = strip_sharding(config, fields=["split_dims"])
    assert bare == fdl.Config(Model, layer())
    assert applied(sharding_fiddler(config, fields="split_dims", name="f"), bare, "f") == config
    with pytest.raises(MeshiftError, match="Did you mean 'split_dims'"):
        strip_sharding(config, fields=["split_dim"])


def test_a_spec_among_other_items_of_a_tuple_is_put_back():
    inner = layer(spec=P("b"))
    config = fdl.Config(Model, ("name", P("a")), inner, (inner, P("c"), [P("d"), 1]))
    bare = strip_sharding(config)
    assert bare.first == ("name", None) and bare.layers[1:] == (None, [None, 1])
    restored = applied(sharding_fiddler(config), bare)
    assert restored == config and restored.layers[0] is restored.second


def test_a_swap_gets_the_variables_that_it_needs():
    old = fdl.Config(Model, layer(width=1, extra="one"), layer(width=2, extra="two"))
    new = fdl.Config(Model, old.second, old.first)
    source = generate(old, new)
    assert len(body(source)) == 4 and applied(source, old) == new


def test_new_shared_values_are_defined_before_they_are_used():
    old = fdl.Config(Model, layer(width=5))
    inner = fdl.Config(Model, old.first)
    outer = layer(extra=inner, spec=inner)
    new = fdl.Config(Model, outer, outer)
    result = applied(generate(old, new), old)
    assert result == new and result.first.extra is result.second.spec


def test_tags_callables_and_special_values_survive():
    old = fdl.Config(Model, layer(spec=P("a"), extra=1), layer())
    new = copy.deepcopy(old)
    new.first.spec, new.first.extra = P("a", unreduced={"b"}), True
    fdl.add_tag(new.first, "width", Tuned)
    fdl.update_callable(new.second, Model)
    new.layers = (float("-inf"), jnp.bfloat16, np.dtype("int8"), fdl.Partial(Layer, spec=P()))
    result = applied(generate(old, new), old)
    assert result == new and result.first.extra is True
    assert fdl.get_tags(result.first, "width") == {Tuned}


def test_what_cannot_be_written_is_fine_until_it_changes():
    config = fdl.Config(Model, np.arange(3), lambda: 0, layer(spec=P("a")))
    assert body(generate(copy.deepcopy(config), config)) == ["pass"]
    assert body(sharding_fiddler(config)) == ["cfg.layers.spec = P('a')"]
    with pytest.raises(MeshiftError, match=r"Cannot write cfg\.second"):
        generate(fdl.Config(Model, np.arange(3)), config)
    with pytest.raises(MeshiftError, match="cannot name the function"):
        generate(config, config, name="f(): pass\ndef g")
    with pytest.raises(MeshiftError, match="same kind"):
        generate(config, fdl.Partial(Model))


texts = st.sampled_from(["a", "P", "'); raise SystemExit #", '"""', "\\", "\n", "é\0", "None"])
entries = st.one_of(st.none(), st.just(P.UNCONSTRAINED), texts, st.tuples(texts, texts))
specs = st.lists(entries, max_size=3).map(lambda items: P(*items))
values = st.recursive(
    st.one_of(specs, texts, st.none(), st.integers(0, 2)),
    lambda inner: st.one_of(
        st.lists(inner, max_size=2),
        st.lists(inner, max_size=2).map(tuple),
        st.dictionaries(texts, inner, max_size=2),
        st.builds(layer, spec=inner, extra=inner),
    ),
    max_leaves=6,
)
configs = st.builds(
    lambda a, b, tie: fdl.Config(Model, a, a if tie else b, b), values, values, st.booleans()
)


@settings(max_examples=60)
@given(old=configs, new=configs)
def test_generated_code_turns_any_config_into_any_other(old, new):
    assert fdl.build(applied(generate(old, new), old)) == fdl.build(new)
    bare = strip_sharding(new)
    assert not any(isinstance(value, P) for value, _ in fdl.daglish.iterate(bare))
    assert fdl.build(applied(sharding_fiddler(new), bare)) == fdl.build(new)


def test_plan_diff_turns_one_plan_file_into_the_other(tmp_path):
    heads = ["fsdp", {"axes": "tensor", "unit": 64}]
    old = Plan({"w": P("fsdp"), "gone": P("fsdp"), "q": heads, "same": heads})
    new = Plan(
        {"w": P(None, "fsdp"), "it's": {"x": "fsdp"}, "q": P("fsdp"), "same": heads},
        axes=["fsdp", "tensor"],
        indivisible="replicate",
    )
    paths = [tmp_path / "old.toml", tmp_path / "new.toml"]
    for path, plan in zip(paths, (old, new), strict=True):
        path.write_text(plan.dumps())
    source = CliRunner().invoke(build(), ["plan", "diff", *map(str, paths)]).stdout
    config = fdl.Config(Plan, rules=old.rules, axes=old.axes, indivisible=old.indivisible)
    assert fdl.build(applied(source, config)) == new and len(body(source)) == 6
