"""What a folder can do, whether it is on a disk or in a bucket."""

import abc
import re
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, TypeVar

from meshift.errors import InputError

PATIENCE, BRIEF_PATIENCE = 300.0, 5.0
"""Seconds to wait for a store that is away: in a job, and in a command that a user waits for."""

_T = TypeVar("_T")
_U = TypeVar("_U")


class Storage(abc.ABC):
    """A folder. Names within it may hold slashes.

    A method makes one attempt, and raises OSError. That is a ConnectionError if a bucket's store
    is away, and a later attempt may do better.

    Attributes:
        can_append: Whether a file can grow and be locked, at the path `str(self)`.
        has_private_files: Whether a file can be kept from others who may read the folder.
        may_be_away: Whether a store answers over the network, and may not for some minutes.
        endpoint: The host and port of that store, if the user named one.
        advice: What a user can do if no run can be kept here.
    """

    can_append: bool
    has_private_files: bool
    may_be_away: bool
    endpoint: tuple[str, int] | None = None
    advice: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Storage) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __repr__(self) -> str:
        return f"open_storage({str(self)!r})"

    @abc.abstractmethod
    def __truediv__(self, name: str) -> "Storage": ...

    def patient(self, seconds: float = PATIENCE) -> "Storage":
        """The same folder, whose methods try again for so long while its store is away."""
        return self

    def resolved(self) -> "Storage":
        """The same folder, by a name that goes through no link."""
        return self

    def warnings(self) -> list[str]:
        """What to tell a user who keeps a run here."""
        return []

    @abc.abstractmethod
    def check(self) -> None:
        """Raises InputError if no run can be kept here, and OSError if that cannot be told now."""

    @abc.abstractmethod
    def read(self, name: str) -> bytes | None:
        """A file's content, or None if there is no such file."""

    @abc.abstractmethod
    def open(self, name: str) -> IO[bytes]:
        """A file to read from."""

    @abc.abstractmethod
    def write(self, name: str, data: bytes, *, private: bool = False) -> None:
        """Replaces a file, which is never seen in part."""

    @abc.abstractmethod
    def create(self, name: str, data: bytes, *, private: bool = False) -> bool:
        """Writes a file if there is none. Of all who try, exactly one gets True.

        An attempt that raised may have won, and the same call then gives True.
        """

    def write_new(self, name: str, data: bytes) -> bool:
        """As `create`, but it also works on a disk that cannot decide between two who race."""
        return self.create(name, data)

    @abc.abstractmethod
    def open_output(self, name: str) -> IO[bytes]:
        """A file for a process to print to. What it prints reaches `name` within seconds."""

    @abc.abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """The files and folders directly in a folder, sorted."""

    @abc.abstractmethod
    def sizes(self, names: Iterable[str] | None = None) -> dict[str, int]:
        """The size of each file at any depth, or at least of those among `names` that exist."""

    def files(self, after: str = "") -> list[str]:
        """The files at any depth whose names sort after `after`."""
        return [name for name in self.sizes() if name > after]

    def holds(self, name: str) -> bool:
        """Whether a file or a folder has this name."""
        return name in self.names()

    @abc.abstractmethod
    def has_file(self, name: str) -> bool: ...

    def is_public(self, name: str) -> bool:
        """Whether everyone who may read the folder may read this file."""
        return True

    @abc.abstractmethod
    def delete(self, name: str) -> None:
        """Removes a file or a link, if it is there."""

    def delete_all(self, names: Iterable[str]) -> None:
        for name in names:
            self.delete(name)

    @abc.abstractmethod
    def clear(self, names: Collection[str] | None = None) -> None:
        """Removes the folder and all that is in it, or only these files and folders in it."""

    @abc.abstractmethod
    def rename(self, name: str, to: str, *, first: str) -> None:
        """Renames a folder. If that takes several steps, its file `first` moves first."""

    # In a bucket every name is a folder, so these four have nothing to do there.

    def is_folder(self) -> bool:
        return True

    def make_folder(self) -> Sequence["Storage"]:
        """Returns the folders that had to be made, this one first."""
        return []

    def remove_if_empty(self) -> None:
        return None

    def sync(self) -> None:
        """Makes the names in the folder outlast a loss of power."""
        return None

    def uncache(self, done: set[str]) -> None:
        """Frees the memory that caches the folder's files, but for those in `done`, which grows."""
        return None

    # The rest serves libraries that have their own way to reach files.

    @abc.abstractmethod
    def kvstore(self) -> dict[str, Any]:
        """TensorStore's spec of this folder."""

    @abc.abstractmethod
    def working_folder(self) -> Path:
        """A path on this machine for files that belong here. `upload_from` brings them here."""

    def upload_from(self, working_folder: Path) -> None:
        return None

    @abc.abstractmethod
    def staged(self, last: Collection[str]) -> AbstractContextManager[Path]:
        """A path at which to write this folder anew. The files in `last` arrive after the rest."""

    @abc.abstractmethod
    def wait_for_staged(self, last: str) -> bool:
        """Whether the folder was written. Another host may still be uploading it."""

    @staticmethod
    def _visible(names: Iterable[str]) -> list[str]:
        return sorted(name for name in names if not re.fullmatch(r"\..*\.partial", name))


def patiently(attempt: Callable[[], _T], deadline: float) -> _T:
    """Tries again while the store is away, until `deadline` on the monotonic clock."""
    pause = 0.1
    while True:
        try:
            return attempt()
        except ConnectionError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 2.0)


def at_once(call: Callable[[_U], _T], items: Iterable[_U], threads: int = 32) -> list[_T]:
    """Makes requests side by side, since each spends its time waiting."""
    with ThreadPoolExecutor(threads, thread_name_prefix="meshift-storage") as pool:
        return list(pool.map(call, items))


def unwritable(storage: Storage, cause: str | None) -> InputError:
    return InputError(f"Cannot keep a run in {storage}: {cause}. {storage.advice}")
