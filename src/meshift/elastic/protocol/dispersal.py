"""Which hosts keep the pieces of a host's share, so that it outlives that host. Pure.

A share is cut into `needed` pieces, and coded into a few more. Any `needed` of them give it back.
Of n hosts, f may then die at the cost of (n - 1) / (n - f) shares, where whole copies would take f.
"""

import functools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from meshift.transfer.memory import aligned

# A host sends a piece to each other host of its group, and coding slows as the group grows.
_LARGEST_GROUP = 64
# When a domain dies, the other hosts hold all of its shares. A few cannot do that for very many.
_MOST_INSIDE_FOR_ONE_OUTSIDE = 3
# A stripe, or where nothing is coded a block, stays in the processor's cache until it is sent.
_CODED_BLOCK, _PLAIN_BLOCK = 1 << 16, 1 << 19
_CODER_HEADER_BYTES = 80
CHECKSUM_BYTES = 8


@dataclass(frozen=True)
class Share:
    """The bytes that one host disperses, as stripes of `needed` blocks.

    Each stripe is coded by itself, so a part of the share can be read without the rest. A holder's
    piece has one record for each stripe: a block, and its checksum.
    """

    size: int
    holders: tuple[int, ...]
    needed: int

    @property
    def is_coded(self) -> bool:
        return len(self.holders) > self.needed

    @cached_property
    def stripes(self) -> int:
        largest = _CODED_BLOCK if self.is_coded else _PLAIN_BLOCK
        return self.size and math.ceil(self.size / (self.needed * largest))

    @cached_property
    def block_bytes(self) -> int:
        return self.size and aligned(math.ceil(self.size / (self.needed * self.stripes)))

    @property
    def stripe_bytes(self) -> int:
        return self.needed * self.block_bytes

    @property
    def record_bytes(self) -> int:
        return self.is_coded * _CODER_HEADER_BYTES + self.block_bytes + CHECKSUM_BYTES

    @cached_property
    def piece_bytes(self) -> int:
        return self.stripes * self.record_bytes


@dataclass(frozen=True)
class Dispersal:
    """A way to outlive any `can_lose` hosts, or else any one failure domain.

    Attributes:
        domains: The number of each host's domain. Without any, hosts share one.
    """

    hosts: tuple[int, ...]
    can_lose: int = 0
    domains: tuple[int, ...] = ()

    @classmethod
    def over(cls, hosts: Sequence[int], copies: int | None, *names: Iterable[str]) -> "Dispersal":
        """For the option `snapshot_copies`. The first `names` that differ are the domains."""
        count = len(hosts)
        third = max(1, count // math.ceil(count / _LARGEST_GROUP) // 3)
        can_lose = min(third if copies is None else copies - 1, count - 1)
        for each in names:
            numbers: dict[str, int] = {}
            domains = tuple(numbers.setdefault(name, len(numbers)) for name in each)
            if len(numbers) > 1:
                return cls(tuple(hosts), can_lose, domains)
        return cls(tuple(hosts), can_lose)

    @cached_property
    def _domain_of(self) -> dict[int, int]:
        return dict(zip(self.hosts, self.domains or [0] * len(self.hosts), strict=True))

    @cached_property
    def _others(self) -> dict[int, tuple[tuple[int, ...], int]]:
        return _others(self)

    @property
    def outlives_a_domain(self) -> bool:
        return bool(self.can_lose) and all(outside for _, outside in self._others.values())

    def is_as_safe_as(self, other: "Dispersal") -> bool:
        return self.can_lose >= other.can_lose and self.outlives_a_domain >= other.outlives_a_domain

    def are_enough(self, replicas: Collection[int]) -> bool:
        """Whether a shard that all these hosts have on their devices needs no pieces."""
        if not self.can_lose or len(replicas) <= self.can_lose:
            return not self.can_lose
        is_spread = len({self._domain_of[host] for host in replicas}) > 1
        return is_spread or not any(self._others[host][1] for host in replicas)

    def share(self, owner: int, size: int) -> Share:
        if not size:
            return Share(0, (), 0)
        others, outside = self._others[owner]
        # The owner is one of the hosts that die.
        spare = self.can_lose - 1
        needed = min(len(others) - spare, outside or len(others))
        return Share(size, others[: needed + spare], needed)


@functools.lru_cache(8)
def _others(dispersal: Dispersal) -> dict[int, tuple[tuple[int, ...], int]]:
    """For each host, the rest of its group, and how many at the front are outside its domain.

    That number is 0 for a domain too large to outlive.
    """
    domain_of, found = dispersal._domain_of, {}
    largest = max(_LARGEST_GROUP, 2 * (dispersal.can_lose + 1))
    count = math.ceil(len(dispersal.hosts) / largest)
    by_domain = sorted(dispersal.hosts, key=domain_of.__getitem__)
    for group in (by_domain[first::count] for first in range(count)):
        for at, host in enumerate(group):
            # From the host onward, so that the holders of only some pieces take turns.
            ring = group[at + 1 :] + group[:at]
            outside = [other for other in ring if domain_of[other] != domain_of[host]]
            inside = [other for other in ring if domain_of[other] == domain_of[host]]
            is_covered = len(inside) < _MOST_INSIDE_FOR_ONE_OUTSIDE * len(outside)
            found[host] = (*outside, *inside), len(outside) * is_covered
    return found
