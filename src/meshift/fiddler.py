"""Sharding as generated Fiddle code."""

import ast
import graphlib
import keyword
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jax.sharding import PartitionSpec

from meshift.errors import InputError, listing, suggestion
from meshift.extras import needs
from meshift.plan import Plan

with needs("fiddle"):
    import fiddle as fdl
    import libcst as cst
    from fiddle import daglish, diffing
    from fiddle.codegen import codegen_diff, py_val_to_cst_converter

__all__ = ["generate", "sharding_fiddler", "strip_sharding"]

_NAME = "shard_model_config"


def generate(old: Any, new: Any, *, name: str = _NAME) -> str:
    """The source of a module whose one function turns config `old` into `new`, in place.

    Args:
        old: A Fiddle config. Neither it nor `new` is changed.
        new: A config of the same kind: both a `fdl.Config`, say.
        name: The name of the function.

    Raises:
        InputError: A changed value cannot be written as code, such as a lambda or an array.
    """
    return _generate(old, new, name, knowing_old=True)


def strip_sharding(config: Any, *, fields: Iterable[str] = ()) -> Any:
    """A copy of `config` without its sharding annotations. Shared sub-configs stay shared.

    An argument is unset if it holds only PartitionSpecs, or is named in `fields`. A PartitionSpec
    that shares a list, tuple or dict with other values becomes None.

    Raises:
        InputError: No part of the config takes an argument that `fields` names.
    """
    names = {fields} if isinstance(fields, str) else set(fields)
    known: set[str] = set()

    def strip(value: Any, state: daglish.State) -> Any:
        if isinstance(value, PartitionSpec):
            return None
        copy = state.map_children(value)
        if isinstance(value, fdl.Buildable):
            # `dir` would sort, and fail on the numbers of positional arguments.
            known.update(map(str, value.__dir__()))
            for key, argument in fdl.ordered_arguments(value).items():
                if isinstance(key, str) and (key in names or _only_specs(argument)):
                    delattr(copy, key)
        return copy

    stripped = daglish.MemoizedTraversal.run(strip, config)
    if rows := [(repr(name), suggestion(name, known).strip()) for name in sorted(names - known)]:
        raise InputError(listing("No part of the config takes these fields", rows))
    return stripped


def sharding_fiddler(config: Any, *, fields: Iterable[str] = (), name: str = _NAME) -> str:
    """The source of a function that puts back what `strip_sharding` takes from `config`."""
    return generate(strip_sharding(config, fields=fields), config, name=name)


def _plan_diff(old: Plan, new: Plan, name: str) -> str:
    """For `meshift plan diff`."""
    configs = (
        fdl.Config(Plan, rules=plan.rules, axes=plan.axes, indivisible=plan.indivisible)
        for plan in (old, new)
    )
    return generate(*configs, name=name)


def _only_specs(value: Any) -> bool:
    if isinstance(value, PartitionSpec):
        return True
    items = value.values() if isinstance(value, dict) else value
    return isinstance(value, dict | list | tuple) and bool(value) and all(map(_only_specs, items))


class _Atom(str):
    """Stands for a value that is replaced whole; equal values have equal text.

    Fiddle compares strings by value, and all else by identity. Left to itself it would assign
    into tuples, and make a variable of every spec that two layers happen to share.
    """

    value: Any
    path: str


def _atomised(configs: list[Any]) -> list[Any]:
    opaque: list[Any] = []

    def text(value: Any) -> str:
        if isinstance(value, PartitionSpec):
            return f"P({_entries(value)!r}, {sorted(value.unreduced)}, {sorted(value.reduced)})"
        if type(value) is tuple:
            return f"({', '.join(map(text, value))})"
        if not daglish.is_memoizable(value):
            return f"{type(value)} {value!r}"
        if not any(_same(value, other) for other in opaque):
            opaque.append(value)
        return str(next(at for at, other in enumerate(opaque) if _same(value, other)))

    def atomise(value: Any, state: daglish.State) -> Any:
        def whole(value: Any) -> bool:
            return (
                all(map(whole, value)) if type(value) is tuple else not state.is_traversable(value)
            )

        if not whole(value):
            return state.map_children(value)
        atom = _Atom(text(value))
        atom.value, atom.path = value, "cfg" + daglish.path_str(state.current_path[1:])
        return atom

    return daglish.MemoizedTraversal.run(atomise, configs)


def _entries(spec: PartitionSpec) -> tuple[Any, ...]:
    # Newer JAX refuses to iterate over a spec with unreduced axes.
    return tuple(getattr(spec, "partitions", spec))


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if hasattr(a, "__array__") and not isinstance(a, type):
        return a.dtype == b.dtype and np.array_equal(a, b)
    return bool(a == b)


@py_val_to_cst_converter.register_py_val_to_cst_converter(_Atom)
def _atom_code(atom: _Atom, convert: Callable[[Any], Any]) -> Any:
    def code(value: Any) -> Any:
        if value is PartitionSpec.UNCONSTRAINED:
            return cst.parse_expression("P.UNCONSTRAINED")
        if isinstance(value, PartitionSpec):
            sets = {"unreduced": sorted(value.unreduced), "reduced": sorted(value.reduced)}
            keywords = [
                py_val_to_cst_converter.kwarg_to_cst(
                    key, cst.Set([cst.Element(code(axis)) for axis in axes])
                )
                for key, axes in sets.items()
                if axes
            ]
            return cst.Call(
                cst.Name("P"), [*(cst.Arg(code(e)) for e in _entries(value)), *keywords]
            )
        if type(value) is tuple:
            return cst.Tuple([cst.Element(code(item)) for item in value])
        if type(value) is float and not math.isfinite(value):
            return cst.parse_expression(f"float('{value}')")
        if isinstance(value, np.dtype) and value.isbuiltin:
            return cst.Call(
                cst.Attribute(convert(np), cst.Name("dtype")), [cst.Arg(code(value.name))]
            )
        return convert(value)

    try:
        return code(atom.value)
    except (ValueError, cst.CSTValidationError):
        raise InputError(
            f"Cannot write {atom.path} = {atom.value!r} as code. Use a literal, a Fiddle config or"
            " something that can be imported."
        ) from None


def _diff(old: Any, new: Any) -> diffing.Diff:
    """Fiddle's own diff, except that a tuple whose items change is replaced."""
    found = diffing.align_heuristically(old, new).aligned_values()
    pairs = {id(pair.old_value): pair for pair in found}

    def stays(before: Any, after: Any) -> bool:
        if isinstance(before, _Atom):
            return isinstance(after, _Atom) and before == after
        if id(before) not in pairs or pairs[id(before)].new_value is not after:
            return False
        return not isinstance(before, tuple) or all(map(stays, before, after))

    alignment = diffing.DiffAlignment(old, new)
    for pair in found:
        if stays(pair.old_value, pair.new_value):
            alignment.align(pair.old_value, pair.new_value)
    return diffing.build_diff_from_alignment(alignment)


def _generate(old: Any, new: Any, name: str, knowing_old: bool) -> str:
    if not name.isidentifier() or keyword.iskeyword(name) or name == "P":
        raise InputError(f"{name!r} cannot name the function. Give a name such as {_NAME}.")
    if type(old) is not type(new) or not isinstance(old, fdl.Buildable | dict | list):
        raise InputError(
            f"A {type(old).__name__} cannot become a {type(new).__name__} in place. Give two"
            " Fiddle configs of the same kind."
        )
    before, after = _atomised([old, new])
    try:
        module = codegen_diff.fiddler_from_diff(
            _diff(before, after),
            old=before if knowing_old else None,
            func_name=name,
            variable_naming="short",
        )
    except InputError:
        raise
    except (ValueError, TypeError, cst.CSTValidationError) as error:
        raise InputError(
            f"Fiddle cannot write this change as code: {error} New sub-configs need callables"
            " that can be imported, and keyword arguments."
        ) from error
    *imports, function = module.body
    body = _in_order(module, list(function.body.body))
    function = function.with_changes(body=cst.IndentedBlock(body), leading_lines=[])
    source = module.code_for_node(function)
    lines = [module.code_for_node(line) for line in imports] + _own_imports(source, new)
    return "".join([*lines, "\n\n" if lines else "", source])


def _names(source: str, context: type) -> set[str]:
    nodes = ast.walk(ast.parse(source))
    return {node.id for node in nodes if isinstance(node, ast.Name) and type(node.ctx) is context}


def _in_order(module: cst.Module, body: list[Any]) -> list[Any]:
    """Fiddle defines its variables in the order of their names, though one may use another."""
    variables, uses = {}, {}
    for line in body:
        source = module.code_for_node(line)
        for variable in _names(source, ast.Store):
            variables[variable], uses[variable] = line, sorted(_names(source, ast.Load))
    order = graphlib.TopologicalSorter(uses).static_order()
    return [variables[name] for name in order if name in variables] + body[len(variables) :]


def _own_imports(source: str, config: Any) -> list[str]:
    """Fiddle imports neither the spec nor what the running script defines."""
    used = _names(source, ast.Load)
    values = [value for value, _ in daglish.iterate(config)]
    values += [fdl.get_callable(value) for value in values if isinstance(value, fdl.Buildable)]
    scripts = {
        getattr(value, "__qualname__", type(value).__qualname__).partition(".")[0]
        for value in values
        if getattr(value, "__module__", None) == "__main__"
    }
    lines = ["from jax.sharding import PartitionSpec as P\n"] if "P" in used else []
    return lines + [f"from __main__ import {name}\n" for name in sorted(scripts & used)]
