"""The token cache: a corpus is tokenized once, into flat files that are then mapped."""

import contextlib
import fcntl
import functools
import hashlib
import json
import operator
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from meshift.data.documents import Files, find_files, kind, read_documents
from meshift.data.encoder import load_encoder, tokenizer_json
from meshift.data.seams import encode_documents
from meshift.errors import InputError

VERSION = 1
_FLUSH_TOKENS = 2**16
_ABANDONED_S = 3600


@dataclass(frozen=True)
class _Recipe:
    """All that it takes to build a cache entry, on this host or another."""

    paths: tuple[Path, ...]
    tokenizer: bytes
    end_of_text: int | str
    text_field: str

    def key(self) -> str:
        parts: list[object] = [hashlib.sha256(self.tokenizer).hexdigest(), self.end_of_text]
        for path in self.paths:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            parts.append([digest, kind(path), None if kind(path) == "text" else self.text_field])
        return hashlib.sha256(json.dumps([VERSION, *parts]).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Tokens:
    """A tokenized corpus, as `tokenize` returns it. `len` is its number of tokens.

    It pickles without its tokens. On a host that lacks the cache entry, the first read builds it
    from the same files, and refuses if they differ there.

    Attributes:
        folder: The cache entry.
        fingerprint: A digest of the tokens and where documents start. Compare it on resuming.
        vocab_size: One more than the tokenizer's largest id.
        documents: The number of documents.
    """

    folder: Path
    fingerprint: str
    vocab_size: int
    documents: int
    _count: int = field(repr=False)
    _recipe: _Recipe = field(repr=False, compare=False)

    def __len__(self) -> int:
        return self._count

    def __getstate__(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self)}

    @functools.cached_property
    def ids(self) -> np.ndarray:
        """Every token, document after document; read-only and memory-mapped."""
        return self._map("tokens.bin", _token_dtype(self.vocab_size))

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """Where each document starts in `ids`, and then `len(ids)`."""
        return self._map("starts.bin", "<i8")

    def _map(self, name: str, dtype: str) -> np.ndarray:
        if not self.folder.exists():
            find_files(self._recipe.paths)
            if self._recipe.key() == self.folder.name:
                _build(self._recipe, self.folder)
        if not self.folder.exists() or _open(self._recipe, self.folder) != self:
            raise InputError(
                f"The data on this host ({self._recipe.paths[0]} and any files after it) does not"
                " give the tokens that the job started with. Put the same files, and the same"
                " version of tokenizers, on every host."
            )
        return np.asarray(np.memmap(self.folder / name, dtype, mode="r"))


def tokenize(
    files: Files,
    tokenizer: Any,
    *,
    end_of_text: int | str = "<|endoftext|>",
    text_field: str = "text",
    cache: str | os.PathLike[str] | None = None,
) -> Tokens:
    """Tokenizes files in bounded memory, or finds the result of an earlier call.

    A text file is one document; a JSON Lines or Parquet file has one in each record. Any number
    of processes and hosts may call this at once.

    Args:
        files: A path or a glob, or several. Documents keep this order; a glob's files are sorted.
        tokenizer: The path of a `tokenizer.json` or its folder, or a loaded Hugging Face tokenizer.
            Its truncation, padding and template of special tokens are not applied.
        end_of_text: The token, or its id, that is put after every document.
        text_field: The field of a record that holds the text.
        cache: The cache's folder; by default `$MESHIFT_CACHE`, or else `~/.cache/meshift`.
    """
    if not isinstance(end_of_text, str):
        end_of_text = operator.index(end_of_text)
    recipe = _Recipe(find_files(files), tokenizer_json(tokenizer), end_of_text, text_field)
    if text_field != "text" and all(kind(path) == "text" for path in recipe.paths):
        raise InputError(
            f"{recipe.paths[0]} would be read as plain text, which has no field {text_field!r}."
            " If it is JSON Lines, end its name in .jsonl; otherwise drop --text-field."
        )
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "meshift")
    root = Path(cache or os.environ.get("MESHIFT_CACHE") or home).expanduser().absolute()
    folder = root / "tokens" / recipe.key()
    if not folder.exists():
        _build(recipe, folder)
    return _open(recipe, folder)


def _token_dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<u4"


def _open(recipe: _Recipe, folder: Path) -> Tokens:
    try:
        meta = json.loads((folder / "meta.json").read_bytes())
        newer = meta["version"] > VERSION
        if not newer:
            count, documents, vocab_size = meta["tokens"], meta["documents"], meta["vocab_size"]
            sizes = [(folder / name).stat().st_size for name in ("tokens.bin", "starts.bin")]
            if sizes != [count * np.dtype(_token_dtype(vocab_size)).itemsize, 8 * (documents + 1)]:
                raise ValueError("a file has the wrong length")
            return Tokens(folder, meta["fingerprint"], vocab_size, documents, count, recipe)
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"The token cache {folder} is damaged ({error}). Delete that folder and run again."
        ) from error
    raise InputError(
        f"The token cache {folder} has version {meta['version']}, and this meshift reads up to"
        f" {VERSION}. Upgrade meshift, or delete that folder."
    )


def _build(recipe: _Recipe, folder: Path) -> None:
    # The rename alone makes this safe. The lock only spares the others the same work.
    partial = folder.with_name(f"{folder.name}.{uuid.uuid4().hex}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _lock(folder.with_suffix(".lock")):
            if folder.exists():
                return
            _sweep(folder.parent)
            partial.mkdir()
            _write(recipe, partial)
            if recipe.key() != folder.name:
                raise InputError("The data changed while it was being tokenized. Run again.")
            partial.rename(folder)
    except OSError as error:
        if not folder.exists():
            raise InputError(
                f"Cannot build the token cache in {folder.parent}: {error}."
                " Set MESHIFT_CACHE to a folder that has room and can be written."
            ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        # Some network file systems have no locks.
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _sweep(root: Path) -> None:
    """Removes what killed builders left behind."""
    for tokens in root.glob("*.partial/tokens.bin"):
        with contextlib.suppress(OSError):
            if time.time() - tokens.stat().st_mtime > _ABANDONED_S:
                shutil.rmtree(tokens.parent)


def _write(recipe: _Recipe, folder: Path) -> None:
    encoder = load_encoder(recipe.tokenizer, recipe.end_of_text)
    runs = encode_documents(read_documents(recipe.paths, recipe.text_field), encoder.encode)
    dtypes = (_token_dtype(encoder.vocab_size), "<i8")
    digests = (hashlib.sha256(), hashlib.sha256())
    ids: list[int] = []
    starts = [0]
    count = documents = 0
    with (
        (folder / "tokens.bin").open("wb") as tokens_file,
        (folder / "starts.bin").open("wb") as starts_file,
        (folder / "meta.json").open("wb") as meta_file,
    ):

        def flush() -> None:
            outputs = zip((ids, starts), dtypes, (tokens_file, starts_file), digests, strict=True)
            for values, dtype, file, digest in outputs:
                block = np.array(values, dtype).tobytes()
                file.write(block)
                digest.update(block)
                values.clear()

        for run, last in runs:
            ids += run
            count += len(run) + last
            if last:
                ids.append(encoder.end_of_text)
                starts.append(count)
                documents += 1
            if len(ids) >= _FLUSH_TOKENS:
                flush()
        flush()
        if not documents:
            names = ", ".join(map(str, recipe.paths[:5]))
            raise InputError(f"There is no text in {names}. Give data that is not empty.")
        meta = {
            "version": VERSION,
            "tokens": count,
            "documents": documents,
            "vocab_size": encoder.vocab_size,
            "fingerprint": hashlib.sha256(b"".join(d.digest() for d in digests)).hexdigest()[:32],
        }
        meta_file.write(json.dumps(meta).encode())
        for file in (tokens_file, starts_file, meta_file):
            file.flush()
            os.fsync(file.fileno())
