"""Reads documents from text, JSON Lines and Parquet files, a bounded amount at a time."""

import contextlib
import glob
import gzip
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from meshift.errors import InputError, listing, suggestion
from meshift.extras import needs
from meshift.notation import counted

LONGEST_LINE = 64 * 2**20
_BLOCK = 2**15
_MOST_FAULTS = 20
_KINDS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
_NOT_PROSE = {".csv", ".tsv", ".xlsx", ".arrow", ".pdf", ".zip", ".tar", ".zst", ".bz2", ".xz"}
# Bytes that are not UTF-8 are read as surrogates; UTF-16 and binary files are full of NULs.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Text(NamedTuple):
    """A stretch of a document; `last` ends the document."""

    text: str
    last: bool
    path: Path


class _Fault(NamedTuple):
    place: str
    cause: str


def find_files(files: Files) -> tuple[Path, ...]:
    """Absolute paths in the order given, with each glob replaced by its sorted matches."""
    names = [files] if isinstance(files, str | os.PathLike) else list(files)
    if not names:
        raise InputError("No data file was given. Name a text, JSON Lines or Parquet file.")
    found: list[Path] = []
    faults = []
    for name in map(os.path.expanduser, names):
        if os.path.isdir(name):
            faults.append((name, f"is a folder; name its files, as in '{Path(name, '*.txt')}'"))
        elif os.path.exists(name) and not os.path.isfile(name):
            faults.append((name, "is a pipe or device, which cannot be read twice"))
        else:
            matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
            paths = [Path(match).absolute() for match in matches if os.path.isfile(match)]
            found += paths
            if not paths:
                faults.append((name, "no such file"))
    for path in found:
        if _suffix(path) in _NOT_PROSE:
            faults.append((str(path), "is a table or an archive; convert or unpack it"))
        elif not os.access(path, os.R_OK):
            faults.append((str(path), "permission denied"))
    if faults:
        headline = f"Cannot read {counted(len(faults), 'data file')}"
        mend = "Give UTF-8 text, JSON Lines (.jsonl) or Parquet files, or a glob that matches some."
        raise InputError(listing(headline, faults, mend))
    return tuple(found)


def kind(path: Path) -> str:
    """`text`, `jsonl` or `parquet`, by the file's name."""
    return _KINDS.get(_suffix(path), "text")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_documents(paths: Sequence[Path], field: str) -> Iterator[Text]:
    """Every document that is not empty. At a bad record, lists it with those that follow."""
    items = ((path, item) for path in paths for item in _read(path, field))
    for path, item in items:
        if isinstance(item, Text):
            yield item
            continue
        rest = itertools.chain([(path, item)], items)
        faults = ((f"{at}{bad.place}", bad.cause) for at, bad in rest if isinstance(bad, _Fault))
        rows = list(itertools.islice(faults, _MOST_FAULTS + 1))
        count = counted(len(rows), "bad record")
        if len(rows) > _MOST_FAULTS:
            count = f"more than {_MOST_FAULTS} bad records, of which these are the first"
        raise InputError(
            listing(f"The data has {count}", rows[:_MOST_FAULTS], "Mend or remove them.")
        )


def _read(path: Path, field: str) -> Iterator[Text | _Fault]:
    if kind(path) == "parquet":
        yield from _read_parquet(path, field)
        return
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            if kind(path) == "jsonl":
                yield from _read_lines(file, path, field)
            else:
                yield from _read_text(file, path)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        yield _Fault("", f"is not a whole gzip file: {error}")


def _read_text(file: TextIO, path: Path) -> Iterator[Text | _Fault]:
    line, block = 1, file.read(_BLOCK)
    while block:
        if bad := _first_not_text(block):
            line += block.count("\n", 0, bad.start())
            yield _Fault(f":{line}", _not_text(bad[0]))
            return
        line += block.count("\n")
        following = file.read(_BLOCK)
        yield Text(block, not following, path)
        block = following


def _read_lines(file: TextIO, path: Path, field: str) -> Iterator[Text | _Fault]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
        place = f":{number}"
        if line.isspace():
            continue
        if bad := _first_not_text(line):
            yield _Fault(place, _not_text(bad[0]))
            return
        if number == 1 and line.strip() in ("[", "{"):
            yield _Fault(place, "starts one JSON value of many lines; write one object a line")
            return
        if len(line.removesuffix("\n")) > LONGEST_LINE:
            yield _Fault(place, f"is over {LONGEST_LINE:,} characters; save it as a text file")
            return
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            cause = error.msg.removesuffix(" at")
            yield _Fault(place, f"is not JSON: {cause} at column {error.pos + 1}")
        except (ValueError, RecursionError):
            yield _Fault(place, "is nested too deeply or holds too long a number")
        else:
            if not isinstance(record, dict):
                yield _Fault(place, f"is {_json_kind(record)}; write one JSON object a line")
            elif field not in record:
                yield _Fault(place, _lacks(field, list(record)))
            else:
                yield from _document(record[field], path, place, field)


def _read_parquet(path: Path, field: str) -> Iterator[Text | _Fault]:
    with needs("parquet"):
        import pyarrow
        import pyarrow.parquet

    try:
        # Unbuffered, pyarrow reads a whole row group, which can be the whole file.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            if field not in file.schema_arrow.names:
                yield _Fault("", _lacks(field, file.schema_arrow.names))
                return
            batches = file.iter_batches(batch_size=256, columns=[field], use_threads=False)
            values = (value for batch in batches for value in batch.column(0).to_pylist())
            for number, value in enumerate(values, 1):
                yield from _document(value, path, f" row {number}", field)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        yield _Fault("", f"is not readable Parquet: {error}")


def _document(value: object, path: Path, place: str, field: str) -> Iterator[Text | _Fault]:
    if not isinstance(value, str):
        yield _Fault(place, f"{field!r} is {_json_kind(value)}, not a string")
        return
    try:
        value.encode()
    except UnicodeEncodeError as error:
        yield _Fault(place, f"{field!r} holds half a character, {value[error.start]!a}")
        return
    for start in range(0, len(value), _BLOCK):
        yield Text(value[start : start + _BLOCK], start + _BLOCK >= len(value), path)


def _first_not_text(text: str) -> re.Match[str] | None:
    # Encoding finds surrogates many times faster than the pattern does.
    with contextlib.suppress(UnicodeEncodeError):
        if b"\0" not in text.encode():
            return None
    return _NOT_TEXT.search(text)


def _not_text(character: str) -> str:
    if character == "\0":
        return "is not UTF-8 text: it has a NUL, as UTF-16 and binary files do"
    return f"is not UTF-8 text (byte {ord(character) & 0xFF:#x}); save the file as UTF-8"


def _lacks(field: str, names: list[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:8]) or "none"
    near = [name for name in names if name.strip().lower() == field.lower()]
    hint = f" Did you mean {near[0]!r}?" if near else suggestion(field, names[:100])
    return f"has no field {field!r} (it has {shown}); choose one with --text-field.{hint}"


def _json_kind(value: object) -> str:
    kinds = {type(None): "null", list: "a list", dict: "an object", str: "a string"}
    numbers = {bool: "true or false", int: "a number", float: "a number"}
    return (kinds | numbers).get(type(value), type(value).__name__)
