import threading
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import grain
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshift import LayoutError, make_mesh
from meshift.data import Batches, PackedRows, tokenize
from meshift.errors import InputError
from tests.data.tokenizing import make_tokenizer, prose
from tests.worlds import run_world


class Watched:
    """`range(count)` that notes what is read."""

    def __init__(self, count):
        self.count, self.reads, self.changed = count, [], threading.Condition()

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        with self.changed:
            self.reads.append(index)
            self.changed.notify_all()
        return index


def values(array):
    return np.asarray(array).tolist()


@given(
    layout=st.sampled_from(
        [
            ("a=8", P("a")),
            ("a=3", P()),
            ("a=2,b=3", P(("b", "a"))),
            ("a=2,b=3", P("a", "b")),
            ("a=2,b=4", P(None, ("a", "b"))),
            ("a=2,b=2,c=2", P("c", "a", None)),
        ]
    ),
    explicit=st.booleans(),
    count=st.integers(1, 30),
    size=st.integers(1, 19),
    step=st.integers(0, 10**12),
    multiple=st.integers(1, 3),
)
def test_batch_is_grains_on_any_mesh(layout, explicit, count, size, step, multiple):
    records = [{"x": np.arange(7, dtype=np.int32) + 10 * i + 1, "y": i + 0.5} for i in range(count)]
    mesh = make_mesh(layout[0], jax.devices()[::-1], explicit=explicit)
    sharding = NamedSharding(mesh, layout[1])
    batches = Batches(records, size, seed=3, multiple=multiple)
    batch = batches.at(step, sharding)
    oracle = grain.MapDataset.source(records).shuffle(3).repeat()
    x, y = np.zeros(batch.rows["x"].shape), np.zeros(batch.rows["y"].shape)
    for row in range(size):
        x[row, :7], y[row] = oracle[step * size + row].values()
    assert (values(batch.rows["x"]), values(batch.rows["y"])) == (values(x), values(y))
    assert values(batch.weights) == [row < size for row in range(len(y))]
    assert batch.rows["x"].sharding.is_equivalent_to(sharding, 2)
    assert batch.weights.sharding.mesh == mesh
    own = batch.weights.addressable_shards[0].data.size
    assert own % multiple == 0
    assert (own - multiple) * (len(y) // own) < size
    described = jax.tree.map(lambda a: (a.shape, a.dtype, a.sharding), batches.shapes(sharding))
    assert described == jax.tree.map(lambda a: (a.shape, a.dtype, a.sharding), batch)


@pytest.mark.parametrize("explicit", [False, True])
def test_batch_of_19_on_4_devices_gives_the_mean_of_those_19(explicit):
    data = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
    mesh = make_mesh("data=4", explicit=explicit)
    with jax.set_mesh(mesh):
        rows, weights = Batches(data, 19, shuffle=False).at(1, mesh)
        loss = jax.jit(lambda x, w: (((x - 1) ** 2).sum(1) * w).sum() / w.sum())(rows, weights)
    assert rows.shape == (20, 3)
    assert loss == pytest.approx(((data[19:38] - 1) ** 2).sum(1).mean(), rel=1e-5)


def test_no_record_is_skipped_or_repeated_through_mesh_changes_and_rollbacks():
    batches, seen = Batches(range(60), 12, seed=1), {}
    plan = [(0, 8), (1, 8), (2, 6), (3, 6), (2, 5), (3, 5), *((k, 4) for k in range(4, 10))]
    for step, devices in plan:
        rows = values(batches.at(step, make_mesh(f"data={devices}")).rows)[:12]
        assert seen.setdefault(step, rows) == rows
    first, second = np.reshape(list(seen.values()), (2, 60)).tolist()
    assert sorted(first) == sorted(second) == list(range(60))
    assert list(range(60)) != first != second


def test_last_step_of_the_last_epoch_is_padded():
    batches, mesh = Batches(range(1, 8), 4, shuffle=False, epochs=1), make_mesh("data=2")
    assert (batches.steps, Batches(range(7), 4).steps) == (2, None)
    assert list(map(values, batches.at(1, mesh))) == [[5, 6, 7, 0], [1, 1, 1, 0]]
    with pytest.raises(InputError, match="no step 2: the last is 1"):
        batches.at(2, mesh)


def test_far_step_reads_only_its_own_records():
    data = Watched(10**9)
    Batches(data, 4, shuffle=False, prefetch=0).at(10**8, make_mesh("data=2"))
    assert data.reads == [0, *range(4 * 10**8, 4 * 10**8 + 4)]


def test_next_steps_are_read_ahead_and_once():
    data, mesh = Watched(100), make_mesh("data=2")
    batches = Batches(data, 2, shuffle=False, prefetch=3)
    for step in (0, 1):
        batches.at(step, mesh)
        with data.changed:
            assert data.changed.wait_for(lambda last=2 * step + 7: last in data.reads, 60)
    assert data.reads == [0, *range(10)]


def test_threads_may_ask_for_different_steps_and_meshes_at_once():
    batches = Batches(range(1000), 4, shuffle=False)
    meshes = [make_mesh("data=2"), make_mesh("data=4")]
    with ThreadPoolExecutor(4) as pool:
        rows = pool.map(lambda k: values(batches.at(k, meshes[k % 2]).rows), range(60))
    assert [n for row in rows for n in row] == list(range(240))


def test_donated_batch_can_be_asked_for_again():
    batches, mesh = Batches(np.arange(64.0).reshape(4, 16), 2, shuffle=False), make_mesh("a=2,b=2")
    sharding = NamedSharding(mesh, P("a"))
    for _ in range(2):
        doubled = jax.jit(lambda x: x * 2, donate_argnums=0)(batches.at(0, sharding).rows)
        for shard in doubled.addressable_shards:
            assert values(shard.data) == values(2 * np.arange(32).reshape(2, 16)[shard.index])


def test_bad_record_fails_its_own_step_and_not_an_earlier_one():
    records = [{"ids": [1, 2]}, {"ids": [3, 4]}, {"ids": [5]}]
    batches, mesh = Batches(records, 1, shuffle=False), make_mesh("data=1")
    assert [values(batches.at(k, mesh).rows["ids"]) for k in (0, 1)] == [[[1, 2]], [[3, 4]]]
    with pytest.raises(InputError, match=r"Row 0 of step 2.*\n +ids +i64\[1\] .* has i32\[2\]"):
        batches.at(2, mesh)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([1, 2.5], {}, "first record has i32"),
        ([1, 2**40], {}, "too large for int32"),
        ([{"a": 1}, {"b": 1}], {}, "same fields"),
        ([{"a": 1, "url": "x", "b": [[1], []]}], {}, r"(?s)b +list.*url +str.*remove_fields"),
        (grain.MapDataset.range(4).filter(lambda n: n != 1), {}, "Row 1 of step 0 is None"),
        (grain.MapDataset.range(4).repeat(), {"shuffle": True}, "repeats for ever"),
        (iter([1]), {}, "cannot be read by index"),
        ([], {}, "empty"),
        ([1], {"seed": -1}, "seed is -1"),
        ([1], {"seed": 2**32}, r"below 2\*\*32"),
        ([1], {"multiple": 1.5}, "multiple is 1.5"),
    ],
)
def test_what_cannot_be_batched_is_refused(dataset, options, message):
    with pytest.raises(InputError, match=message):
        Batches(dataset, 2, **{"shuffle": False} | options).at(0, make_mesh("data=2"))


def test_shapes_need_no_devices_but_batches_do():
    sharding = NamedSharding(AbstractMesh((16, 3), ("data", "seq")), P("data", "seq"))
    batches = Batches(np.zeros((4, 32), jax.numpy.bfloat16), 12, multiple=(2, 4))
    assert [leaf.shape for leaf in batches.shapes(sharding)] == [(32, 36), (32,)]
    with pytest.raises(LayoutError, match="abstract mesh"):
        batches.at(0, sharding)


def test_used_batches_pickle_with_their_own_pipeline():
    dataset = grain.MapDataset.range(50).shuffle(7).map(lambda n: n * n).repeat()
    batches, mesh = Batches(dataset, 4, shuffle=False), make_mesh("data=4")
    batches.at(0, mesh)
    copy = cloudpickle.loads(cloudpickle.dumps(batches))
    assert values(copy.at(30, mesh).rows) == [dataset[index] for index in range(120, 124)]


def _own(array):
    return [[s.index[0].indices(len(array))[0], values(s.data)] for s in array.addressable_shards]


def _on_each_host(folder):
    data = Watched(96)
    batches = Batches(data, 12, shuffle=False, prefetch=0)
    result = {"first": _own(batches.at(0, make_mesh("data=4")).rows)}
    data.reads.clear()
    rows = batches.at(1, make_mesh("data=3", explicit=True)).rows
    result |= {"next": _own(rows), "type": [rows.shape, str(rows.dtype)], "reads": data.reads}
    tokens = tokenize(f"{folder}/a.txt", make_tokenizer(), cache=f"{folder}/shared")
    backwards = make_mesh("data=2,tensor=2", jax.devices()[::-1])
    batch = Batches(PackedRows(tokens, 8), 5).at(3, NamedSharding(backwards, P("data")))
    return result | {"packed": _own(batch.rows["inputs"])}


@pytest.mark.parametrize("dataset", ["corpus.txt", {"x": np.zeros(8)}])
def test_a_file_name_and_a_dict_of_columns_are_refused(dataset):
    with pytest.raises(InputError, match="is no dataset"):
        Batches(dataset, 4)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    (folder / "a.txt").write_text(prose(300), encoding="utf-8")
    return folder, run_world(_on_each_host, str(folder), processes=4, devices=1)


def test_four_hosts_become_three_and_the_next_batch_is_in_order(world):
    _, hosts = world
    assert [n for host in hosts for _, rows in host["first"] for n in rows] == list(range(12))
    assert [n for host in hosts for _, rows in host["next"] for n in rows] == list(range(12, 24))


def test_each_host_reads_only_its_rows_and_may_have_none(world):
    _, hosts = world
    assert [host["reads"] for host in hosts] == [[*range(n, n + 4)] for n in (12, 16, 20)] + [[]]
    assert hosts[3]["type"] == [[12], "int32"]


def test_hosts_that_tokenize_at_once_get_the_batch_of_one_process(world):
    folder, hosts = world
    rows = PackedRows(tokenize(folder / "a.txt", make_tokenizer()), 8)
    expected = [*values(Batches(rows, 5).at(3, make_mesh("data=1")).rows["inputs"]), [0] * 8]
    assert [host["packed"] for host in hosts] == [[[n, expected[n : n + 3]]] for n in (3, 3, 0, 0)]
