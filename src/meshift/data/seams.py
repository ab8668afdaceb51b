"""Tokenizes long documents piece by piece, with the result of tokenizing each whole.

A piece is encoded behind the end of the piece before it, its lead, whose tokens are then dropped.
So whatever a tokenizer does at the start of a text (SentencePiece adds a space) falls on the lead.
The lead's own tokens also prove each seam: they must open the new piece, and end the old one.
A seam that fails is closed, and the two pieces are encoded as one.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from meshift.data.documents import Text
from meshift.data.encoder import Encode
from meshift.errors import InputError

LEAD = 256
LONGEST_UNCUT = 2**22
_GROUP = 2**19
# Good places for a seam, best first. Each pattern finds the last one.
_SEAMS = (re.compile(r".*\w(?=\s)", re.DOTALL), re.compile(r".*\w(?=\W)", re.DOTALL))


class _Piece(NamedTuple):
    lead: str
    text: str
    last: bool
    path: Path


def encode_documents(
    texts: Iterable[Text], encode: Encode, *, lead: int = LEAD
) -> Iterator[tuple[list[int], bool]]:
    """Runs of tokens in order, each with whether it ends its document."""
    held, held_ids = None, list[int]()
    skip = encoded = 0
    for piece, lead_ids, ids in _encode_pieces(_cut(texts, lead), encode):
        if held and encoded == len(held.text) and _holds(held_ids, skip, lead_ids, ids):
            yield held_ids[skip:], False
            held = None
        if held is None:
            held, held_ids, skip, encoded = piece, ids, len(lead_ids), len(piece.text)
        else:
            held = held._replace(text=held.text + piece.text, last=piece.last)
            if len(held.text) > LONGEST_UNCUT:
                raise InputError(
                    f"{piece.path} has over {LONGEST_UNCUT:,} characters in a row that this"
                    f" tokenizer cannot take apart, near {piece.text[:20]!r}. Break them with"
                    " spaces or line ends."
                )
            # Waiting until the text has doubled keeps the total work linear.
            if held.last or len(held.text) >= 2 * encoded:
                (held_ids,), encoded = encode([held.lead + held.text]), len(held.text)
        if held.last:
            yield held_ids[skip:], True
            held = None


def _holds(before: list[int], skip: int, lead: list[int], after: list[int]) -> bool:
    # The lead starts anywhere, perhaps inside a word, so only its later tokens are the true ones.
    settled = lead[len(lead) // 2 :]
    return (
        0 < len(settled) <= len(before) - skip
        and before[-len(settled) :] == settled
        and after[: len(lead)] == lead
    )


def _cut(texts: Iterable[Text], reach: int) -> Iterator[_Piece]:
    lead = rest = ""
    for text, last, path in texts:
        rest += text
        if last:
            yield _Piece(lead, rest, True, path)
            lead = rest = ""
        elif len(rest) >= 4 * reach:
            start = max(len(rest) - 4 * reach, 2 * reach)
            seam = next(filter(None, (pattern.match(rest, start) for pattern in _SEAMS)), None)
            cut = seam.end() if seam else len(rest)
            yield _Piece(lead, rest[:cut], False, path)
            lead, rest = rest[cut - reach : cut], rest[cut:]


def _encode_pieces(
    pieces: Iterator[_Piece], encode: Encode
) -> Iterator[tuple[_Piece, list[int], list[int]]]:
    """Each piece with the tokens of its lead, and of its lead and text together."""
    while True:
        group, size = [], 0
        for piece in pieces:
            group.append(piece)
            # Even the shortest document costs an object or two.
            size += len(piece.text) + 64
            if size >= _GROUP:
                break
        if not group:
            return
        leads = iter(encode([piece.lead for piece in group if piece.lead]))
        for piece, ids in zip(group, encode([p.lead + p.text for p in group]), strict=True):
            yield piece, next(leads) if piece.lead else [], ids
