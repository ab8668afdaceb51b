"""Turns a dataset's records into arrays, and checks that they can be stacked."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from meshift.errors import InputError, listing
from meshift.notation import leaf_path, leaf_text

_SAME = "Every record needs the same fields, shapes and kinds of number; map the dataset to them."


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


@dataclass(frozen=True)
class RecordType:
    """The structure that all records share, with each leaf's path, shape and dtype in JAX."""

    tree: Any
    paths: tuple[str, ...]
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, record: Any) -> "RecordType":
        _check_present(record, "The first record")
        pairs, tree = jax.tree.flatten_with_path(record, _is_list)
        paths = tuple(leaf_path(path) for path, _ in pairs)
        arrays = [_array(leaf) for _, leaf in pairs]
        odd = [
            (path, type(leaf).__name__)
            for path, (_, leaf), array in zip(paths, pairs, arrays, strict=True)
            if not (array.dtype == bool or jax.dtypes.issubdtype(array.dtype, np.number))
        ]
        if odd:
            mend = "Map them to numbers, or drop them with meshift.data.remove_fields."
            raise InputError(listing("Some fields of the records are not arrays", odd, mend))
        dtypes = (jax.dtypes.canonicalize_dtype(array.dtype) for array in arrays)
        return cls(tree, paths, tuple(map(jax.ShapeDtypeStruct, map(np.shape, arrays), dtypes)))

    def arrays(self, record: Any, name: str) -> list[np.ndarray]:
        """The leaves of a record, which errors call `name`."""
        _check_present(record, name)
        leaves, tree = jax.tree.flatten(record, _is_list)
        if tree != self.tree:
            raise InputError(f"{name} is a {tree}, but the first was a {self.tree}. {_SAME}")
        arrays = [_array(leaf) for leaf in leaves]
        faults = [
            (path, leaf_text(array.shape, array.dtype), cause)
            for path, array, wanted in zip(self.paths, arrays, self.leaves, strict=True)
            if (cause := _misfit(array, wanted))
        ]
        if faults:
            raise InputError(listing(f"{name} does not fit the batch", faults, _SAME))
        return arrays


def _array(leaf: Any) -> np.ndarray:
    try:
        return np.asarray(leaf)
    except ValueError:  # A ragged list.
        return np.asarray(None)


def _check_present(record: Any, name: str) -> None:
    if record is None:
        raise InputError(
            f"{name} is None, as Grain's filter leaves it. Finding a step in constant time needs"
            " a dataset without holes: filter the records before making a dataset of them."
        )


def _misfit(array: np.ndarray, wanted: jax.ShapeDtypeStruct) -> str:
    if array.shape == wanted.shape and array.dtype == wanted.dtype:
        return ""
    integers = array.dtype.kind in "iu" and wanted.dtype.kind in "iu"
    castable = integers or np.can_cast(array.dtype, wanted.dtype, "same_kind")
    if array.shape != wanted.shape or not castable:
        return f"the first record has {leaf_text(wanted.shape, wanted.dtype)}"
    if integers and (array.astype(wanted.dtype) != array).any():
        return f"has a value too large for {wanted.dtype} (see jax_enable_x64)"
    return ""
