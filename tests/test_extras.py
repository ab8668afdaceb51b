"""Imports load no extra that they do not need. tests/installs.py tries each extra alone."""

import ast
import functools
import subprocess
import tomllib
from importlib import metadata
from sys import executable, stdlib_module_names

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.worlds import ROOT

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
def test_no_other_extra_is_loaded_even_where_all_are_installed(before, statement, allowed):
    lines = ["import sys", before, "old = set(sys.modules)", statement]
    script = "\n".join([*lines, "print(*set(sys.modules) - old)"])
    printed = subprocess.check_output([executable, "-c", script], text=True, timeout=300)
    modules = {name.split(".")[0] for name in printed.split()}
    assert "meshift" in modules
    loaded = {canonicalize_name(name) for module in modules for name in owners().get(module, ())}
    assert loaded - {"meshift"} <= allowed()


def test_every_imported_package_is_asked_for_by_name():
    """One that merely comes with another, as SciPy did with JAX, can vanish in its next release."""
    named = {
        canonicalize_name(one.name) for x in ("", *EXTRAS) for one in requirements("meshift", x)
    }
    imported = set()
    for file in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.split(".")[0])
    outside = imported - stdlib_module_names - {"meshift", "jaxlib"}
    assert "jax" in outside
    homes = {module: set(map(canonicalize_name, owners().get(module, ()))) for module in outside}
    assert [module for module, names in homes.items() if not names & named] == []
