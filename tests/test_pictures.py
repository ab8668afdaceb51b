from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshift import Plan, make_mesh, schedule

NASTY = "<script>alert('&')</script>\x1b[2J"


def move(count, other, devices_per_host, name="w", side=1024):
    old, new = (AbstractMesh((n,), ("x",)) for n in (count, other))
    leaf = jax.ShapeDtypeStruct((side, side), np.float32, sharding=NamedSharding(old, P("x")))
    target = NamedSharding(new, P(None, "x"))
    return schedule({name: leaf}, target, devices_per_host=devices_per_host)


def parsed(shown):
    return ElementTree.fromstring(shown._repr_html_().replace("<br>", "<br/>"))


def test_a_schedule_prints_its_shards_and_traffic():
    text = str(move(4, 2, 2))
    assert text.startswith("Move of 1 leaf: 1.0 MiB kept, 3.0 MiB moved, 2.0 MiB between hosts")
    rows = [line.replace("|", " ").split() for line in text.splitlines() if "|" in line]
    assert rows == [["0", "->", "0", "1"], ["1"], ["2"], ["3"]]
    assert text.splitlines()[-1].split() == ["from", "1", "2.0", "MiB", "-"]


def test_the_picture_puts_each_device_where_its_shard_is():
    sharding = NamedSharding(make_mesh("a=2,b=4"), P("b", "a"))
    page = parsed(schedule(np.zeros((4, 2), np.float32), sharding))
    labels = [t for t in page.iter("text") if t.text and t.text.isdigit()]
    labels.sort(key=lambda t: (float(t.get("y")), float(t.get("x"))))
    places = sharding.devices_indices_map((4, 2))
    assert [int(t.text) for t in labels] == [d.id for d in sorted(places, key=places.get)]


def test_large_meshes_stay_small_on_the_screen():
    shown = move(128, 64, 2)
    lines = str(shown).splitlines()
    assert len(lines) < 60 and max(map(len, lines)) <= 100
    assert len(list(parsed(shown).iter("rect"))) < 1100
    assert "too many pieces" in str(move(4096, 2048, 8, side=4096))


def test_layers_are_grouped():
    tree = {"h2": [{"w": jax.ShapeDtypeStruct((8, 8), np.float32)}] * 12}
    text = str(Plan({"w": P("x")}).fit(tree, AbstractMesh((4,), ("x",))))
    assert text.splitlines()[2].split() == ["h2/*/w", "(x12)", "f32[8/x,", "8]", "768", "B"]


def grids(shown):
    """The rows and columns of each picture on the page."""
    return [
        tuple(len({rect.get(side) for rect in svg.iter("rect")}) for side in "yx")
        for svg in parsed(shown).iter("svg")
    ]


def test_a_plan_draws_each_way_of_cutting_once():
    plan = Plan(
        {"a": P("x", "y"), "b": P("x", "y", None), "c": P(None, "x"), "d": P("y"), "e": P()}
    )
    assert grids(plan) == [(2, 2), (1, 2), (2, 1), (1, 1)]
    assert "+   a, b\n" in str(plan) and "across: dimension 1 by x\n" in str(plan)
    many = Plan({f"w{n}": P(f"x{n}") for n in range(11)})
    assert len(grids(many)) == 8 and str(many).endswith("3 more cuts are not drawn.")


def test_a_fit_draws_the_shards_that_jax_makes():
    shapes = {"a": (64, 64), "b": (3, 64), "c": (4, 4)}
    tree = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    fit = Plan({"a": P("x", "y"), "b": P("x", "y")}, indivisible="replicate").fit(
        tree, make_mesh("x=2,y=4")
    )
    shards = [fit.shardings[name].shard_shape(shape) for name, shape in shapes.items()]
    assert grids(fit) == [tuple(n) for n in np.array(list(shapes.values())) // shards]
    assert "192 B a device; 4 shards, each on 2 devices" in str(fit)


def test_names_from_the_user_stay_text():
    plan = Plan({NASTY: ["x", {"axes": "y", "unit": 2}]})
    fit = plan.fit({"<b>": np.zeros(2)}, AbstractMesh((1,), ("x",)))
    assert "[x, y in units of 2]" in str(plan)
    for shown in (plan, fit, move(4, 2, 2, NASTY)):
        page = parsed(shown)
        assert not list(page.iter("script")) and "\x1b" not in str(shown)
        assert "<script>alert('&')</script>" in "".join(page.itertext())


def test_rich_shows_the_pictures_and_reads_no_name_as_markup():
    console = pytest.importorskip("rich.console").Console(width=200, color_system=None)
    for shown in (Plan({"[/b] :smile: [red]": P("x")}), move(4, 2, 2, "[/b]")):
        with console.capture() as capture:
            console.print(shown)
        assert capture.get() == f"{shown}\n"
