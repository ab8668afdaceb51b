"""Fitted leaves, and groups of them short enough to read."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax.sharding import PartitionSpec

from meshift import pictures
from meshift.notation import bytes_text, leaf_text, spec_axes


@dataclass(frozen=True)
class FittedLeaf:
    path: str
    shape: tuple[int, ...]
    dtype: Any
    spec: PartitionSpec
    rule: str | None
    optimizer: bool
    follows: str | None
    bytes_per_device: int
    # What the rule asked for; where that did not divide, why not, and the extra bytes a device.
    wanted: PartitionSpec
    fallback: str
    cost: int


@dataclass(frozen=True)
class Group:
    """Leaves that differ only in a layer's number, with the optimizer state that follows them."""

    leaves: Sequence[FittedLeaf]
    state: Sequence[FittedLeaf]

    @property
    def path(self) -> str:
        return pictures.family([leaf.path for leaf in self.leaves])

    @property
    def text(self) -> str:
        first = self.leaves[0]
        return leaf_text(first.shape, first.dtype, first.spec)


def groups_of(leaves: Sequence[FittedLeaf]) -> list[Group]:
    alike, state = defaultdict(list), defaultdict(list)
    for leaf in leaves:
        if leaf.follows:
            state[leaf.follows].append(leaf)
        else:
            axes = spec_axes(leaf.spec, len(leaf.shape))
            key = pictures.unnumbered(leaf.path), leaf.shape, leaf.dtype, axes, leaf.rule
            alike[key].append(leaf)
    return [Group(same, [s for leaf in same for s in state[leaf.path]]) for same in alike.values()]


def table(groups: Sequence[Group]) -> pictures.Table:
    rows = [
        (
            group.path + (f" (x{len(group.leaves)})" if len(group.leaves) > 1 else ""),
            group.text + ("  !" if group.leaves[0].fallback else ""),
            *(
                bytes_text(sum(leaf.bytes_per_device for leaf in leaves)) if leaves else "-"
                for leaves in (group.leaves, group.state)
            ),
        )
        for group in groups
    ]
    marked = any(group.leaves[0].fallback for group in groups)
    heading = "sharding (! = less than its rule asks)" if marked else "sharding"
    return pictures.Table(("leaves", heading, "a device", "+ optimizer"), rows, figures=2)
