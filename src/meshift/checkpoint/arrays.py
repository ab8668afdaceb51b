"""Writes shards into a checkpoint, and reads any boxes out of one."""

import contextlib
import errno
import functools
import os
import uuid
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from meshift import boxes
from meshift.boxes import Box
from meshift.checkpoint import chunks, database, old_formats
from meshift.checkpoint.chunks import StoredLeaf
from meshift.checkpoint.manifest import (
    Damaged,
    Manifest,
    StoredArray,
    check_files,
    check_sizes,
    frozen_beside,
    read_manifest,
)
from meshift.errors import InputError, LayoutError
from meshift.notation import leaf_path, leaf_text
from meshift.storage import Storage, open_storage

__all__ = [
    "Damaged",
    "StoredLeaf",
    "Written",
    "read_boxes",
    "stored_contents",
    "stored_leaves",
    "write_shards",
]

_WAVE_BYTES = 2**25
_WRITERS, _READERS = 4, 8
_T = TypeVar("_T")


class Written(msgspec.Struct, frozen=True):
    """What one keeper wrote.

    Attributes:
        part: Its subfolder.
        sizes: The size of each of its files, by the path from the checkpoint's folder.
        checksums: The leaf, the number and the CRC-32 of each chunk.
        finite: Whether its floating leaves hold no NaN and no infinity.
    """

    part: str
    sizes: dict[str, int]
    checksums: tuple[tuple[int, int, int], ...]
    finite: bool


class _Chunk(NamedTuple):
    leaf: int
    number: int
    box: Box
    bits: np.ndarray


def write_shards(
    location: str, leaves: Sequence[StoredLeaf], shards: Mapping[tuple[int, int], np.ndarray]
) -> Written:
    """Writes shards durably, while other processes write the others.

    Args:
        location: What `Checkpoints.begin` gave.
        shards: By leaf and shard number, the true box as unsigned integers of the dtype's width.

    Raises:
        OSError: With the system's errno.
    """
    folder, part = _folder(location), f"ocdbt.process_{uuid.uuid4().hex[:16]}"
    if not folder.is_folder():
        reason = "This host does not see the run's folder, which all hosts must share"
        raise FileNotFoundError(errno.ENOENT, reason, location)
    shapes = {at: chunks.chunk_shape(leaves[at]) for at in {at for at, _ in shards}}
    waves = list(_waves(_cut(leaves, shapes, shards)))
    keys, uncached = chunks.orbax_keys(leaves), set[str]()

    def write(wave: list[_Chunk]) -> tuple[list[tuple[int, int, int]], bool]:
        writes, checksums, finite = database.transaction(), [], True
        for at, number, box, bits in wave:
            bits = np.asarray(bits, order="C")
            checksums.append((at, number, zlib.crc32(bits.data)))
            finite = finite and _is_finite(bits, leaves[at].dtype)
            target = arrays[at].with_transaction(writes)[_index(box)]
            target.write(bits, can_reference_source_data_indefinitely=True).result()
        writes.commit_sync()
        # A checkpoint is seldom read, and new pages for its cache can cost more than the rest.
        (folder / part / database.DATA).uncache(uncached)
        return checksums, finite

    with database.writing(folder):
        new = database.NewDatabase(folder / part)
        arrays = {
            at: database.open_bits(
                new.opened, chunks.key_prefix(keys[at]), leaves[at].shape, leaves[at].dtype, shape
            )
            for at, shape in shapes.items()
        }
        done = _in_threads([functools.partial(write, wave) for wave in waves], _WRITERS)
    if waves:
        (folder / part).write(database.ROOT, new.root())
        (folder / part).sync()
    return Written(
        part=part,
        sizes={f"{part}/{name}": size for name, size in (folder / part).sizes().items()},
        checksums=tuple(one for checksums, _ in done for one in checksums),
        finite=all(finite for _, finite in done),
    )


def _folder(location: str) -> Storage:
    return open_storage(location).patient()


def _cut(
    leaves: Sequence[StoredLeaf],
    shapes: Mapping[int, tuple[int, ...]],
    shards: Mapping[tuple[int, int], np.ndarray],
) -> Iterator[_Chunk]:
    for (at, shard), array in shards.items():
        leaf, held = leaves[at], chunks.shard_box(leaves[at], shard)
        bits = _as_bits(array, leaf, held)
        for number, box in chunks.chunks_in(held, leaf.shape, shapes[at]):
            yield _Chunk(at, number, box, bits[boxes.index(box, held)])


def _as_bits(array: np.ndarray, leaf: StoredLeaf, box: Box) -> np.ndarray:
    """A view of an array that is to hold `box` of a leaf."""
    dtype = database.bits_dtype(leaf.dtype)
    inside = all(0 <= a <= b <= size for (a, b), size in zip(box, leaf.shape, strict=True))
    fits = array.shape == boxes.extents(box) or not (array.size or boxes.volume(box))
    if not inside or not fits or array.itemsize != dtype.itemsize:
        raise LayoutError(
            f"{leaf_text(array.shape, array.dtype)} cannot hold box {box} of"
            f" {leaf_path(leaf.path)}, which is {leaf_text(leaf.shape, leaf.dtype)}."
        )
    return array.view(dtype)


def _waves(pieces: Iterable[_Chunk]) -> Iterator[list[_Chunk]]:
    wave, size = [], 0
    for piece in pieces:
        wave.append(piece)
        if (size := size + piece.bits.nbytes) >= _WAVE_BYTES:
            yield wave
            wave, size = [], 0
    if wave:
        yield wave


def _is_finite(bits: np.ndarray, dtype: str) -> bool:
    if not dtype.startswith(("float", "bfloat", "complex")):
        return True
    if bits.itemsize == 2:  # isfinite takes these one at a time, many times slower than a disk.
        infinity = np.array(np.inf, chunks.numpy_dtype(dtype)).view(np.uint16)
        return bool((bits & 0x7FFF).max() < infinity)
    with np.errstate(invalid="ignore"):
        return bool(np.isfinite(bits.view(chunks.numpy_dtype(dtype))).all())


def stored_contents(location: str) -> dict[str, str]:
    """Each leaf's dtype and shape, by path.

    Raises:
        Damaged: The checkpoint's own description is changed, or a file is missing or cut short.
        InputError: A newer meshift wrote it.
    """
    manifest = read_manifest(folder := _folder(location))
    check_files(folder, manifest)
    if manifest.frozen is msgspec.UNSET:
        return manifest.leaves
    with _frozen_part(location, manifest.frozen) as frozen:
        return manifest.leaves | stored_contents(frozen)


def stored_leaves(location: str) -> list[StoredLeaf]:
    """Every leaf, for a reader that does not know the state. Raises as `stored_contents` does."""
    manifest = read_manifest(folder := _folder(location))
    check_files(folder, manifest)
    if manifest.version == 1:
        return old_formats.leaves_of_version_1(manifest.leaves)
    is_one_array = leaf_path(()) in manifest.leaves
    leaves = [
        StoredLeaf(
            () if is_one_array and one.path == ("state",) else one.path,
            one.shape,
            one.dtype,
            (1,) * len(one.shape),
        )
        for one in manifest.arrays
    ]
    if manifest.frozen is msgspec.UNSET:
        return leaves
    with _frozen_part(location, manifest.frozen) as frozen:
        return leaves + stored_leaves(frozen)


@contextlib.contextmanager
def _frozen_part(location: str, number: int) -> Iterator[str]:
    """Its damage is no reason to go back to an earlier checkpoint, which has the same part."""
    folder = frozen_beside(open_storage(os.path.dirname(str(open_storage(location))))) / str(number)
    try:
        yield str(folder)
    except (Damaged, FileNotFoundError) as error:
        raise InputError(
            f"The frozen leaves of {location} cannot be read. {error} Put back a sound copy of"
            f" {folder}."
        ) from error


def read_boxes(
    location: str, leaves: Sequence[StoredLeaf], wanted: Iterable[tuple[int, Box, np.ndarray]]
) -> None:
    """Fills each array, of unsigned integers, with a box of a leaf. No chunk is read twice.

    Raises:
        Damaged: What was read is not what was written. The arrays are then of no use.
        OSError: The files could not be read, and may be sound.
        InputError: The checkpoint holds other leaves, or a newer meshift wrote it.
    """
    folder = _folder(location)
    manifest = read_manifest(folder)
    if manifest.frozen is not msgspec.UNSET:
        here, wanted = {array.path for array in manifest.arrays}, list(wanted)
        lacking = {at for at, leaf in enumerate(leaves) if tuple(leaf.path) not in here}
        with _frozen_part(location, manifest.frozen) as frozen:
            read_boxes(frozen, *_among(lacking, leaves, wanted))
        leaves, wanted = _among(set(range(len(leaves))) - lacking, leaves, wanted)
    targets = defaultdict(list)
    for at, box, array in wanted:
        bits = _as_bits(array, leaves[at], box)
        if bits.size:
            targets[at].append((box, bits))
    stored, opened = _find(folder, manifest, leaves), database.open_database(folder)
    reads: list[Callable[[], None]] = []
    for at, fills in targets.items():
        reader = _LeafReader(folder, manifest, opened, leaves[at], stored[at])
        by_chunk = defaultdict(list)
        for fill in fills:
            for chunk in chunks.chunks_in(fill[0], leaves[at].shape, reader.chunk):
                by_chunk[chunk].append(fill)
        reads += [functools.partial(reader.fill, *chunk, one) for chunk, one in by_chunk.items()]
    _in_threads(reads, _READERS)


def _among(
    chosen: set[int], leaves: Sequence[StoredLeaf], wanted: Iterable[tuple[int, Box, np.ndarray]]
) -> tuple[list[StoredLeaf], list[tuple[int, Box, np.ndarray]]]:
    numbers = {at: number for number, at in enumerate(sorted(chosen))}
    kept = [(numbers[at], box, array) for at, box, array in wanted if at in numbers]
    return [leaves[at] for at in numbers], kept


def _find(
    folder: Storage, manifest: Manifest, leaves: Sequence[StoredLeaf]
) -> list[StoredArray | None]:
    """The manifest's entry for each leaf. Version 1 has none."""
    if manifest.version == 1:
        return [None] * len(leaves)
    by_path = defaultdict(list)
    for array in manifest.arrays:
        by_path[array.path or ("state",), array.shape, array.dtype].append(array)
    found: list[StoredArray | None] = []
    for leaf in leaves:
        if not (same := by_path[tuple(leaf.path) or ("state",), tuple(leaf.shape), leaf.dtype]):
            raise InputError(
                f"{folder} holds no {leaf_path(leaf.path)} that is"
                f" {leaf_text(leaf.shape, leaf.dtype)}. Resume with the state that it was made of."
            )
        found.append(same.pop(0))
    return found


class _LeafReader:
    def __init__(
        self,
        folder: Storage,
        manifest: Manifest,
        opened: Any,
        leaf: StoredLeaf,
        stored: StoredArray | None,
    ) -> None:
        self._folder, self._manifest, self._leaf, self._stored = folder, manifest, leaf, stored
        if stored:
            self.chunk = stored.chunk
            self._array = database.open_bits(
                opened, stored.prefix, leaf.shape, leaf.dtype, stored.chunk
            )
            return
        try:
            self._array, self.chunk = old_formats.open_version_1(opened, leaf)
        except ValueError as error:
            raise self._failure(error) from None

    def fill(self, number: int, box: Box, targets: list[tuple[Box, np.ndarray]]) -> None:
        try:
            values = self._array[_index(box)].read(order="C").result()
        except ValueError as error:
            raise self._failure(error) from None
        bits = values.view(database.bits_dtype(self._leaf.dtype))
        if self._stored and zlib.crc32(bits.data) != self._stored.checksum(number):
            raise self._damage()
        for wanted, target in targets:
            shared = boxes.intersect(box, wanted)
            target[boxes.index(shared, wanted)] = bits[boxes.index(shared, box)]

    def _failure(self, error: ValueError) -> Exception:
        cause = database.os_error(error, self._folder)
        return cause if cause and not isinstance(cause, FileNotFoundError) else self._damage()

    def _damage(self) -> Damaged:
        try:
            check_sizes(self._folder, self._manifest.sizes)
        except Damaged as named:
            return named
        return Damaged(f"{leaf_path(self._leaf.path)} in {self._folder} is not as it was written.")


def _index(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in box)


def _in_threads(calls: Sequence[Callable[[], _T]], threads: int) -> list[_T]:
    """The first failure cancels the calls that have not begun, and waits for the others."""
    with ThreadPoolExecutor(threads, thread_name_prefix="meshift-checkpoint") as pool:
        return list(pool.map(lambda call: call(), calls))
