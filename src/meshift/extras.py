"""Imports of optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from meshift.errors import MissingExtraError


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Wraps import statements, so that a missing package names the extra that holds it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name} is not installed. Install meshift with its '{extra}' extra,"
            f" meshift[{extra}]."
        ) from error
