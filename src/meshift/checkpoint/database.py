"""The calls to TensorStore. A checkpoint is one OCDBT database of Zarr arrays, as Orbax's are.

Each keeper writes a database of its own, in a few large files. Merging those copies keys, not data.
"""

import contextlib
import errno
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from meshift.checkpoint.chunks import numpy_dtype
from meshift.extras import needs
from meshift.storage import Storage

ROOT, DATA = "manifest.ocdbt", "d"
_INDEX_CACHE_BYTES = 2**26
_STORE_FAILED = "http_response_code|curl_code|CURL|retry|redentials"


def _tensorstore() -> Any:
    with needs("elastic"):
        import tensorstore

    return tensorstore


def open_database(folder: Storage, context: Any = None, **options: Any) -> Any:
    spec = {
        "driver": "ocdbt",
        "base": folder.kvstore(),
        "cache_pool": {"total_bytes_limit": _INDEX_CACHE_BYTES},
    }
    return _tensorstore().KvStore.open(spec | options, context=context).result()


class NewDatabase:
    """A database whose files go to `within` in a folder, but for its root, which is in memory.

    TensorStore rewrites the root at each commit, and a bucket may take one write a second for one
    file. With the root kept back, every file is written once and under a new name.
    """

    def __init__(self, folder: Storage, within: str = "") -> None:
        self.context = _tensorstore().Context()
        kinds = ("value", "btree_node", "version_tree_node")
        prefixes = {f"{kind}_data_prefix": f"{within}{DATA}/" for kind in kinds}
        options = {"manifest": "memory://", "config": {"manifest_kind": "single"}, **prefixes}
        self.opened = open_database(folder, self.context, **options)

    def root(self) -> bytes:
        """The content of the file ROOT."""
        memory = _tensorstore().KvStore.open("memory://", context=self.context).result()
        return bytes(memory.read(ROOT).result().value)


def transaction() -> Any:
    """Writes that go into one file."""
    return _tensorstore().Transaction(atomic=True)


def zarr_metadata(shape: Sequence[int], dtype: str, chunk: Sequence[int]) -> dict[str, Any]:
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": dtype,
        "fill_value": False if dtype == "bool" else [0, 0] if dtype.startswith("complex") else 0,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunk)}},
        # With dots, no key of one array can be a key of another whose name holds a slash.
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }


def bits_dtype(dtype: str) -> np.dtype:
    """A dtype of the same width that TensorStore knows, and copies without looking."""
    width = numpy_dtype(dtype).itemsize
    return np.dtype("complex128" if width == 16 else f"u{width}")


def open_bits(
    database: Any, prefix: str, shape: Sequence[int], dtype: str, chunk: Sequence[int]
) -> Any:
    """An array as `bits_dtype`. Opening it touches no file."""
    metadata = zarr_metadata(shape, bits_dtype(dtype).name, chunk)
    spec = {"driver": "zarr3", "metadata": metadata, "store_data_equal_to_fill_value": True}
    return open_array(spec, database, prefix, assume_metadata=True)


def open_array(spec: dict[str, Any], database: Any, prefix: str, **options: bool) -> Any:
    within = database.copy()
    within.path = prefix
    spec = spec | {"fill_missing_data_reads": False, "recheck_cached_data": False}
    return _tensorstore().open(spec, kvstore=within, open=True, **options).result()


def merge(
    folder: Storage, within: str, parts: Iterable[str], metadata: Mapping[str, dict[str, Any]]
) -> bytes:
    """Makes one database of those in the subfolders `parts`, with each array's Zarr metadata.

    Returns its root, which is still to be written.
    """
    new, writes = NewDatabase(folder, within), transaction()
    whole = new.opened.with_transaction(writes)
    sources = [open_database(folder / part, new.context) for part in parts]
    copies = [source.experimental_copy_range_to(whole) for source in sources]
    for copy in copies:
        copy.result()
    for prefix, fields in metadata.items():
        whole.write(f"{prefix}zarr.json", json.dumps(fields)).result()
    writes.commit_sync()
    return new.root()


def os_error(error: ValueError, folder: Storage) -> OSError | None:
    """The system's error behind one of TensorStore's, which tells of it only in text."""
    text = str(error)
    if found := re.search(r"\[os_error_code='(\d+)'\]", text):
        return OSError(int(found[1]), os.strerror(int(found[1])), str(folder))
    # A store that fails says nothing about the files in it.
    sound = not text.startswith(("NOT_FOUND", "DATA_LOSS", "OUT_OF_RANGE"))
    if folder.may_be_away and sound and re.search(_STORE_FAILED, text):
        return OSError(errno.EIO, text.partition(" [")[0], str(folder))
    return None


@contextlib.contextmanager
def writing(folder: Storage) -> Iterator[None]:
    """Turns TensorStore's errors into OSError."""
    try:
        yield
    except ValueError as error:
        summary = str(error).partition(" [")[0]
        raise os_error(error, folder) or OSError(errno.EIO, summary, str(folder)) from error
