"""Patterns over leaf paths, and which of two is the more specific."""

import functools
import glob
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

Path = tuple[str, ...]


@dataclass(frozen=True)
class Pattern:
    """Shell-style names joined by `/`. It matches the end of a path, unless it starts with `/`."""

    text: str

    @functools.cached_property
    def parts(self) -> Path:
        """What the whole path must match."""
        names = self.text.split("/")
        return tuple(names[1:] if self.text.startswith("/") else ["**", *names])

    @functools.cached_property
    def weight(self) -> tuple[int, int]:
        """How many names it spells in full, and how many in part."""
        full = sum(not glob.has_magic(part) for part in self.parts)
        return full, sum(bool(part.strip("*")) for part in self.parts) - full

    @functools.cached_property
    def last(self) -> str | None:
        """The name that a matching path ends in, if there is only one."""
        return None if glob.has_magic(self.parts[-1]) else self.parts[-1]

    def matches(self, path: Path) -> bool:
        # Right to left, over the set of lengths still unmatched: no backtracking.
        left = {len(path)}
        for part in reversed(self.parts):
            if part == "**":
                left = set(range(max(left) + 1))
            else:
                left = {at - 1 for at in left if at and fnmatchcase(path[at - 1], part)}
            if not left:
                return False
        return 0 in left

    def covers(self, other: "Pattern") -> bool:
        """Whether it matches whatever `other` does, tried with stand-ins for the wildcards."""
        return all(self.matches(other._example(depth)) for depth in (0, 1, len(self.parts)))

    def _example(self, depth: int) -> Path:
        names = [
            ["\0"] * depth if part == "**" else [re.sub(r"[*?]", "\0", part)] for part in self.parts
        ]
        return tuple(name for group in names for name in group) or ("\0",)


def tidy(text: str) -> str:
    """The one spelling of a pattern: `**/w` says no more than `w`."""
    return re.sub(r"^(/?\*\*/)+(?=[^/])", "", text)


@functools.lru_cache(maxsize=4096)
def most_specific(texts: tuple[str, ...]) -> tuple[str, ...]:
    """The winners among patterns that match one path. More than one is a tie."""
    patterns = list(map(Pattern, texts))
    best = max((pattern.weight for pattern in patterns), default=None)
    heavy = [pattern for pattern in patterns if pattern.weight == best]
    narrow = [
        a for a in heavy if not any(a != b and a.covers(b) and not b.covers(a) for b in heavy)
    ]
    return tuple(pattern.text for pattern in narrow or heavy)
