"""Futures whose failure nobody may be left to ask for, as when a host dies."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


def ignore_errors(future: "asyncio.Future[T]") -> "asyncio.Future[T]":
    """Keeps asyncio from logging its failure."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future


def shielded(work: Awaitable[T]) -> "asyncio.Future[T]":
    """As `asyncio.shield`, which since Python 3.14 logs a failure that comes after a cancel."""
    inner = ignore_errors(asyncio.ensure_future(work))
    outer: asyncio.Future[T] = inner.get_loop().create_future()

    def pass_on(_: object) -> None:
        if outer.done() or inner.cancelled():
            outer.cancel()
        elif error := inner.exception():
            outer.set_exception(error)
        else:
            outer.set_result(inner.result())

    if inner.done():
        return inner
    inner.add_done_callback(pass_on)
    return outer
