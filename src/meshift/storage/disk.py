"""A folder on a disk, which other machines may share."""

import contextlib
import errno
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from meshift.errors import InputError
from meshift.storage.base import Storage, unwritable

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


class Disk(Storage):
    can_append, has_private_files, may_be_away = True, True, False
    advice = "Name a folder that you can write to, on a disk with room."

    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "Disk":
        return Disk(self.path / name)

    def resolved(self) -> "Disk":
        return Disk(Path(os.path.realpath(self.path)))

    def check(self) -> None:
        if re.search("[\ud800-\udfff]", str(self)):
            raise InputError(
                f"Cannot keep a run in {str(self)!a}: its name is not UTF-8. Rename it."
            )
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        if nearest == self.path and not nearest.is_dir():
            raise InputError(f"{self} is a file. Name a folder for the run.")
        if not nearest.is_dir():
            raise unwritable(self, "Not a directory")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise unwritable(self, f"{nearest} cannot be written to")

    def read(self, name: str) -> bytes | None:
        try:
            return (self.path / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def open(self, name: str) -> IO[bytes]:
        return (self.path / name).open("rb")

    def write(self, name: str, data: bytes, *, private: bool = False) -> None:
        with self._partial(name, data, private) as partial:
            partial.replace(self.path / name)

    def create(self, name: str, data: bytes, *, private: bool = False) -> bool:
        with self._partial(name, data, private) as partial:
            try:
                os.link(partial, self.path / name)
            except OSError as error:
                # NFS may make the link and lose its answer. The count of links tells.
                if partial.stat().st_nlink == 1:
                    if isinstance(error, FileExistsError):
                        return False
                    raise
            with contextlib.suppress(OSError):
                Disk(partial.parent).sync()
        return True

    def write_new(self, name: str, data: bytes) -> bool:
        try:
            return self.create(name, data)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
        if is_free := not self.has_file(name):
            self.write(name, data)
        return is_free

    def open_output(self, name: str) -> IO[bytes]:
        return (self.path / name).open("a+b")

    def names(self, folder: str = "") -> list[str]:
        try:
            names = os.listdir(self.path / folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return self._visible(names)

    def sizes(self, names: Iterable[str] | None = None) -> dict[str, int]:
        if names is None:
            files = (file for file in self.path.rglob("*") if file.is_file())
            names = (str(file.relative_to(self.path)) for file in files)
        # By name, since NFS lists what another machine wrote only after a while.
        sizes = {}
        for name in names:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                sizes[name] = (self.path / name).stat().st_size
        return sizes

    def has_file(self, name: str) -> bool:
        return os.path.isfile(self.path / name)

    def is_public(self, name: str) -> bool:
        return bool((self.path / name).stat().st_mode & 0o004)

    def delete(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def clear(self, names: Collection[str] | None = None) -> None:
        if names is None:
            return shutil.rmtree(self.path, ignore_errors=True)
        for path in [*(self.path / name for name in names), *self.path.glob(".*.partial")]:
            with contextlib.suppress(OSError):
                path.unlink()
            shutil.rmtree(path, ignore_errors=True)

    def rename(self, name: str, to: str, *, first: str) -> None:
        (self.path / name).rename(self.path / to)

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def make_folder(self) -> list["Disk"]:
        absent = [Disk(path) for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        return absent

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def sync(self) -> None:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def uncache(self, done: set[str]) -> None:
        for name in {*self.names()} - done if hasattr(os, "posix_fadvise") else ():
            done.add(name)
            with contextlib.suppress(OSError), open(self.path / name, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def kvstore(self) -> dict[str, Any]:
        return {"driver": "file", "path": f"{self}/"}

    def working_folder(self) -> Path:
        return self.path

    def staged(self, last: Collection[str]) -> contextlib.nullcontext[Path]:
        return contextlib.nullcontext(self.path)

    def wait_for_staged(self, last: str) -> bool:
        return self.is_folder()

    @contextlib.contextmanager
    def _partial(self, name: str, data: bytes, private: bool) -> Iterator[Path]:
        partial = (self.path / name).with_name(f".{uuid.uuid4().hex}.partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666
        try:
            with open(os.open(partial, flags, mode), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            yield partial
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
