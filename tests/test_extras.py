"""Each part runs in an environment that holds its own extra and nothing else."""

import functools
import os
import subprocess
import sysconfig
import textwrap
import tomllib
import venv
from importlib import metadata
from pathlib import Path
from sys import executable

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.worlds import ROOT, kill_group

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
owners = functools.cache(metadata.packages_distributions)


@functools.cache
def requirements(name, extra):
    if name == "meshift":
        return [Requirement(line) for line in (EXTRAS[extra] if extra else PROJECT["dependencies"])]
    found = map(Requirement, metadata.requires(name) or ())
    return [one for one in found if not one.marker or one.marker.evaluate({"extra": extra})]


def distributions(extra):
    """What installing `meshift[extra]` brings."""
    seen, queue = set(), [("meshift", ""), ("meshift", extra)]
    while queue:
        if (item := queue.pop()) not in seen:
            seen.add(item)
            for one in requirements(*item):
                queue += [(canonicalize_name(one.name), part) for part in ("", *one.extras)]
    return {name for name, _ in seen} - {"meshift"}


def environment(folder, extra):
    """A virtual environment of links to those distributions; returns its Python."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (packages / "meshift.pth").write_text(str(ROOT / "src"))
    try:
        wanted = [metadata.distribution(name) for name in distributions(extra)]
    except metadata.PackageNotFoundError as error:
        pytest.skip(f"{error.name} is not installed")
    for one in wanted:
        tops = {line.split(",")[0].split("/")[0] for line in one.read_text("RECORD").splitlines()}
        for top in tops - {"..", "__pycache__"} - set(os.listdir(packages)):
            (packages / top).symlink_to(one.locate_file(top))
    return folder / "bin" / "python"


def run(python, script, folder):
    settings = {"JAX_NUM_CPU_DEVICES": "2", "MESHIFT_CACHE": str(folder / "cache")}
    with subprocess.Popen(
        [python, "-c", textwrap.dedent(script)],
        cwd=folder,
        env=os.environ | settings | {"PYTHONPATH": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as child:
        try:
            output, errors = child.communicate(timeout=300)
        finally:
            kill_group(child.pid)
    assert child.returncode == 0, errors
    return output


@pytest.mark.parametrize(
    ("before", "statement", "allowed"),
    [
        ("", "import meshift", set),
        ("", "import meshift.cli; meshift.cli.build()", lambda: distributions("cli") - {"jax"}),
        (
            "import jax",
            "from meshift import *; import meshift.attention, meshift.data",
            lambda: distributions(""),
        ),
    ],
    ids=["import", "help", "core"],
)
def test_no_other_extra_is_loaded_even_where_all_are_installed(
    tmp_path, before, statement, allowed
):
    lines = ["import sys", before, "old = set(sys.modules)", statement]
    script = "\n".join([*lines, "print(*set(sys.modules) - old)"])
    modules = {name.split(".")[0] for name in run(executable, script, tmp_path).split()}
    assert "meshift" in modules
    loaded = {canonicalize_name(name) for module in modules for name in owners().get(module, ())}
    assert loaded - {"meshift"} <= allowed()


_CORPUS = """
    import json, meshift.data as data
    model = {"type": "WordLevel", "vocab": {"<|endoftext|>": 0, "a": 1}, "unk_token": "a"}
    json.dump({"version": "1.0", "model": model}, open("tokenizer.json", "w"))
    open("a.txt", "w").write("a")
"""
_LACKS = """
    import meshift
    def lacks(call):
        try:
            call()
        except ImportError as error:
            assert isinstance(error, meshift.MeshiftError), repr(error)
            return str(error).split()[-1].rstrip(".")
"""
_SLOW = ("elastic", "train")
PARTS = {
    "": (
        _LACKS
        + _CORPUS
        + """
    import jax, meshift.cli
    mesh = meshift.make_mesh("x=2")
    tree = {"w": jax.numpy.arange(4)}
    tree = meshift.reshard(tree, meshift.Plan({"w": jax.P("x")}).shardings(tree, mesh))
    print(meshift.split_by_mesh_axis(tree, "x")[1]["w"])
    q = jax.numpy.ones((1, 8, 1, 4))
    print(meshift.attention.flash_attention(q, q, q).mean())
    print(lacks(meshift.cli.build))
    print(lacks(lambda: data.Batches([1], 1)), lacks(lambda: data.tokenize("a.txt", ".")))
    print(lacks(lambda: meshift.fiddler.generate), lacks(lambda: meshift.fields.split_field_axis))
    """,
        "[2 3] 1.0 meshift[cli] meshift[data] meshift[data] meshift[fiddle] meshift[fields]",
    ),
    "cli": (
        """
    import json, sys, meshift.cli
    from typer.testing import CliRunner
    json.dump({"event": "step", "time": 1, "step": 0, "loss": 2}, open("events.jsonl", "w"))
    print(CliRunner().invoke(meshift.cli.build(), ["report", "."], catch_exceptions=False).output)
    import meshift.doctor.host
    """,
        "Wrote report.html",
    ),
    "data": (
        _LACKS
        + _CORPUS
        + """
    rows = data.select_fields("inputs")(data.PackedRows(data.tokenize("a.txt", "."), 1))
    print(data.Batches(rows, 1).at(0, meshift.make_mesh("x=2")).rows["inputs"].tolist())
    open("a.parquet", "w").close()
    print(lacks(lambda: data.tokenize("a.parquet", ".")))
    """,
        "[[1], [0]] meshift[parquet]",
    ),
    "parquet": (
        _CORPUS
        + """
    import pyarrow, pyarrow.parquet
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", "a"]}), "a.parquet")
    print(data.tokenize("a.parquet", ".").ids)
    """,
        "[1 0 1 0]",
    ),
    "fiddle": (
        """
    import fiddle, jax, meshift.fiddler
    old, new = fiddle.Config(dict, spec=None), fiddle.Config(dict, spec=jax.P("x"))
    exec(meshift.fiddler.generate(old, new))
    shard_model_config(old)
    print(*old.spec)
    """,
        "x",
    ),
    "fields": (
        """
    import coordax, jax, meshift.fields
    field = coordax.field(jax.numpy.ones(3), "x")
    print(meshift.fields.ensure_positional_axis_idx(field, 0).shape)
    """,
        "(1, 3)",
    ),
    "elastic": (
        """
    import jax, meshift.elastic
    result = meshift.elastic.run(
        lambda: jax.numpy.zeros(2),
        lambda state, mesh: jax.P("fsdp"),
        lambda state, batch: (state + batch, state.sum()),
        lambda step, mesh: jax.numpy.ones(2),
        steps=2,
        out="run",
    )
    print(result.losses)
    """,
        "{0: 0.0, 1: 2.0}",
    ),
    "train": (
        """
    import pathlib, meshift.cli, meshift.train.demo as demo
    from typer.testing import CliRunner
    demo.write_model(pathlib.Path("model"))
    open("a.txt", "w").write("some text " * 20)
    def train(flags):
        flags = f"train --model model --data a.txt --steps 1 --batch 2 --seq 4 {flags}"
        return CliRunner().invoke(meshift.cli.build(), flags).exception
    print(str(train("--out board --tensorboard")).split()[-1])
    print(train("--out run"), pathlib.Path("run/model/config.json").exists())
    """,
        "meshift[tensorboard]. None True",
    ),
}


@pytest.mark.parametrize(
    "extra",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in _SLOW)) for name in PARTS],
    ids=[name or "core" for name in PARTS],
)
def test_part_works_with_only_its_extra_and_names_any_other(tmp_path, extra):
    script, expected = PARTS[extra]
    assert run(environment(tmp_path / "venv", extra), script, tmp_path).split() == expected.split()
