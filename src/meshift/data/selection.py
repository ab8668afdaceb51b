"""Keeps or drops fields of a dataset's records."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from meshift.errors import InputError, suggestion
from meshift.extras import needs


def select_fields(fields: str | Iterable[str]) -> Callable[[Any], Any]:
    """A function from a dataset of dicts to one with only `fields`, which each must have.

    It takes a Grain `MapDataset` or `IterDataset`, or a sequence, which becomes a `MapDataset`.
    """
    return partial(_map, partial(_select, _names(fields)))


def remove_fields(fields: str | Iterable[str]) -> Callable[[Any], Any]:
    """As `select_fields`, but drops `fields` from the records that have them."""
    return partial(_map, partial(_remove, _names(fields)))


def _names(fields: str | Iterable[str]) -> tuple[str, ...]:
    return (fields,) if isinstance(fields, str) else tuple(fields)


def _map(function: Callable[[Any], Any], dataset: Any) -> Any:
    with needs("data"):
        import grain

    if not isinstance(dataset, grain.MapDataset | grain.IterDataset):
        dataset = grain.MapDataset.source(dataset)
    return dataset.map(function)


def _select(names: tuple[str, ...], record: Any) -> dict[str, Any]:
    _check(record)
    if missing := [name for name in names if name not in record]:
        raise InputError(
            f"Cannot select {', '.join(map(repr, missing))} from a record with fields"
            f" {', '.join(map(repr, record))}.{suggestion(str(missing[0]), map(str, record))}"
        )
    return {name: record[name] for name in names}


def _remove(names: tuple[str, ...], record: Any) -> dict[str, Any]:
    _check(record)
    return {name: value for name, value in record.items() if name not in names}


def _check(record: Any) -> None:
    if not isinstance(record, Mapping):
        raise InputError(
            f"A record of type {type(record).__name__} has no fields. Map it to a dict first."
        )
